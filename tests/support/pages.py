"""Made-up objects of `report --json` and `compare --json`, for their pages."""

import random

BEGIN_NS = 1_790_000_000_000_000_001
MS = 1_000_000


def link(peer, speed, kind="HCCS", group="world"):
    moved = {"large_bytes": round(speed * MS), "large_ns": MS}
    return {"peer": peer, "link": kind, "group": group, "group_peer": peer} | moved


def capture(rank, links=(), **fields):
    step = {"compute_ns": (60 + rank % 4) * MS, "exposed_communication_ns": (30 - rank % 4) * MS, "idle_ns": 10 * MS}
    step["communication_ns"] = 35 * MS
    return {
        "capture": f"PROF_{rank}",
        "capture_id": f"c{rank:04x}",
        "node": f"node{rank // 8}",
        "job": "train",
        "rank": rank,
        "steps": 50,
        "time": {field: 50 * ns for field, ns in step.items()},
        "step": step | {"duration_ns": 100 * MS},
        "operators": [],
        "links": list(links),
    } | fields


def operator(name, count, total_ms, bound=None, shapes=()):
    total_ns = total_ms * MS
    rows = [{"shape": shape, "count": count // len(shapes), "total_ns": total_ns // len(shapes)} for shape in shapes]
    figures = {"count": count, "total_ns": total_ns, "share": total_ms / 2000}
    return {"op_type": name, "bound": bound, "shapes": rows} | figures


def mesh(rank, ranks):
    """The others on a node of eight, and the same place on the next node."""
    return [peer for peer in range(rank // 8 * 8, min(ranks, rank // 8 * 8 + 8)) if peer != rank] + (
        [(rank + 8) % ranks] if ranks > 8 else []
    )


def experts(rank, ranks):
    """The others on a node, and all-to-all among every 16th rank."""
    return sorted({*mesh(rank, ranks), *range(rank % 16, ranks, 16)} - {rank})


def report(ranks=4, peers=mesh, slow=(2, 1), **fields):
    """Links move about 20 GB/s in a node and 10 between nodes. The `slow` rank and peer get a quarter of that."""
    noise = random.Random(1)

    def measured(rank, peer):
        kind, speed = ("HCCS", 20) if rank // 8 == peer // 8 else ("ROCE", 10)
        return link(peer, speed * (0.25 if (rank, peer) == slow else 0.97 + 0.06 * noise.random()), kind)

    return {
        "headlines": ["A step takes 100 ms.", "MatMul takes the most time."],
        "notes": [],
        "findings": [],
        "captures": [capture(rank, [measured(rank, peer) for peer in peers(rank, ranks)]) for rank in range(ranks)],
        "operators": [
            operator("MatMul", 900, 1100, "cube", ["8,4096;4096,4096", "8,1024;1024,4096"]),
            operator("Add", 10_000, 880, "memory", ["8,4096;8,4096"]),
            operator("Softmax", 80, 20, "vector"),
        ],
        "collectives": [{"op_type": "allreduce", "count": 200, "total_ns": 7000 * MS}],
        "links": [{"link": "HCCS", "median_gb_per_s": 20}, {"link": "ROCE", "median_gb_per_s": 10}],
        "launches": [],
        "host_calls": [],
        "step_times": [
            {"job": "train", "time_ns": BEGIN_NS + at * 1001 * MS, "step": 10 * at}
            | {"median_ns": (100 + at) * MS, "shortest_ns": 95 * MS, "longest_ns": 120 * MS}
            for at in range(5)
        ],
    } | fields


def finding(summary, **fields):
    return {"id": "c0000-f1", "rule": "hang", "summary": summary, "advice": "Look.", "time_ns": BEGIN_NS} | fields


def change(label, before_ms, after_ms, kind="operator"):
    times = {"before_ns": before_ms * MS, "after_ns": after_ms * MS}
    return {"kind": kind, "label": label, "detail": ""} | times | ({"op_type": label} if kind == "operator" else {})


def comparison(**fields):
    return {
        "headlines": ["A step takes 10% longer."],
        "notes": [],
        "step_ns": {"before": 100 * MS, "after": 110 * MS},
        "per": "step",
        "changes": [change("MatMul", 40, 52), change("Idle time", 10, 5, "idle"), change("Cast", 0, 3)],
    } | fields
