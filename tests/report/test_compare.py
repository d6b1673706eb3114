"""What `compare` finds, and what it leaves out, in made-up summaries."""

import io
import random

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from cannstream import CollectiveTotals, LinkTotals, OperatorTotals, ShapeTotals, StepEvent, SummaryEvent
from cannstream.report.compare.ranks import MAX_SECONDS, gather
from cannstream.report.compare.result import build_comparison
from cannstream.report.compare.text import print_comparison

US, MS = 1000, 1_000_000


def model(rank, load):
    """A step's kernels: operator, rows, calls and microseconds."""
    fixed = [("Conv", 64, 20, 2000), ("Conv", 32, 20, 500), ("Norm", 64, 40, 50), ("Relu", 64, 40, 10)]
    varying = [("Attention", load, 8, 100 + load), ("Gather", None, 8, load / 10), ("Adam", 8, 1, 900)]
    return fixed + varying + [("Loss", 64, 2, 300)] * (rank == 3)


def changed(op_type, *, time=1, calls=1, ranks=range(8)):
    def kernels(rank, load):
        rows = [(*row[:2], round(row[2] * calls), row[3] * time) for row in model(rank, load)]
        return [
            new if old[0] == op_type and rank in ranks else old
            for old, new in zip(model(rank, load), rows, strict=True)
            if calls or old[0] != op_type
        ]

    return kernels


def table(kind, rows):
    return kind(**dict(zip(kind.__struct_fields__, zip(*rows, strict=True), strict=False)))


def job(seed, kernels=model, *, ranks=4, seconds=8, loads=(500, 3000), slow=None, late=None, link=1, wait=0, **drop):
    """Ranks that share their load and wait for each other, with three steps to a summary, and pauses."""
    chance, events = random.Random(seed), []
    speeds = [chance.uniform(0.99, 1.01) * (1.3 if rank == slow else 1) for rank in range(ranks)]
    for second in range(seconds):
        sums, durations, pauses = [{} for _ in speeds], [], []
        for _ in range(3):
            load, ends = chance.randrange(*loads), []
            pauses.append(chance.choices([0, 15 * MS, 900 * MS], [90, 7, 3])[0])
            for rank, speed in enumerate(speeds):
                ends.append(30 * MS * (rank == late))
                for op_type, rows, calls, us in kernels(rank, load):
                    ns = int(calls * us * US * speed * chance.gauss(1, 0.02 / calls**0.5))
                    so_far = sums[rank].get((op_type, rows), (0, 0))
                    sums[rank][op_type, rows] = (so_far[0] + calls, so_far[1] + ns)
                    ends[-1] += ns
            durations.append(max(ends) + (10 * link + wait + 1) * MS + pauses[-1])
        for rank, own in enumerate(sums):
            common = {"v": 1, "rev": 1, "node": "n", "capture": f"PROF_{rank}", "time_ns": second}
            operators = {}
            for (op_type, _), (calls, ns) in own.items():
                so_far = operators.get(op_type, (0, 0))
                operators[op_type] = (so_far[0] + calls, so_far[1] + ns)
            compute_ns = sum(ns for _, ns in own.values())
            idle_ns = 3 * MS + 90 * MS * (rank == late) + sum(pauses) * (rank == 0)
            fields = {
                "steps": 3,
                "steps_ns": sum(durations),
                "shortest_step_ns": min(durations),
                "longest_step_ns": max(durations),
                "operators": table(OperatorTotals, [(name, *each) for name, each in operators.items()]),
                "shapes": table(ShapeTotals, [(op, f"{n},7;{n}", *each) for (op, n), each in own.items() if n]),
                "collectives": table(CollectiveTotals, [("allreduce", "g", rank, ranks, 6, 30 * MS)]),
                "links": table(LinkTotals, [("HCCS", "g", 0, 6, 30 * MS * link, 600_000_000)]),
            }
            fields = {name: value for name, value in fields.items() if drop.get(name, True)}
            times = {"end_ns": second + 1, "rank": rank, "compute_ns": compute_ns, "idle_ns": idle_ns}
            events.append(SummaryEvent(type="summary", id=f"c{rank}-s{second}", **common, **times, **fields))
            for at, ns in enumerate(durations if "steps" in fields else (), 3 * second):
                step = {"source": "marks", "index": at, "duration_ns": ns}
                events.append(StepEvent(type="step", id=f"c{rank}-{at}", **common, **step))
    return events


def compared(before, after):
    return build_comparison(gather(before), gather(after))


def only(before, after):
    [change] = compared(before, after)["changes"]
    return change | {"ratio": change["after_ns"] / (change["before_ns"] or 1)}


@pytest.mark.parametrize("options", [{}, {"seconds": 2}, {"ranks": 1}, {"shapes": False}, {"steps": False}])
def test_healthy_runs_do_not_differ(options):
    for seed in range(8):
        comparison = compared(job(seed, **options), job(seed + 100, **options))
        assert (comparison["changes"], comparison["slowdown_percent"]) == ([], 0)


@pytest.mark.parametrize("op_type", ["Conv", "Relu", "Adam", "Loss", "Attention", "Gather"])
@pytest.mark.parametrize("time", [1.15, 0.8])
def test_an_operator_is_found_at_its_size_and_the_waiting_for_it_is_not(op_type, time):
    change = only(job(1), job(2, changed(op_type, time=time)))
    assert (change["op_type"], change["kind"]) == (op_type, "operator")
    assert change["ratio"] == pytest.approx(time, rel=0.02)


def test_times_are_for_one_step_of_a_rank_that_runs_it_however_many_ranks_and_steps():
    comparison = compared(job(1), job(2, changed("Loss", time=2), ranks=6, seconds=3))
    [change] = comparison["changes"]
    assert (change["before_ns"], change["after_ns"]) == pytest.approx((600 * US, 1200 * US), rel=0.03)
    assert any("4 ranks and the later 6" in note for note in comparison["notes"])


def test_the_largest_comes_first():
    def kernels(rank, load):
        return [(*row[:3], row[3] * {"Relu": 3, "Conv": 0.9, "Norm": 2}.get(row[0], 1)) for row in model(rank, load)]

    assert [each["op_type"] for each in compared(job(1), job(2, kernels))["changes"]] == ["Conv", "Norm", "Relu"]


def test_more_calls_and_larger_shapes_are_described_as_such():
    change = only(job(1), job(2, changed("Norm", calls=1.1)))
    assert (change["detail"], change["ratio"]) == ("44 calls a step in place of 40", pytest.approx(1.1, rel=0.02))
    first = compared(job(1, seconds=30), job(2, seconds=30, loads=(2000, 4000)))["changes"][0]
    assert first["op_type"] == "Attention"
    assert first["detail"].startswith("a mix of shapes")


def test_more_collectives_have_their_measured_time_without_pauses():
    def with_collectives(events, calls, ms):
        rows = [[("allreduce", "g", 0, 4, calls, (ms + 900 * (second == 0)) * MS)] for second in range(8)]
        return [
            replace(event, collectives=table(CollectiveTotals, rows[event.time_ns]))
            if event.type == "summary"
            else event
            for event in events
        ]

    change = only(with_collectives(job(1), 6, 30), with_collectives(job(2), 60, 45))
    assert (change["kind"], change["before_ns"], change["after_ns"]) == ("communication", 10 * MS, 15 * MS)
    assert change["detail"] == "20 calls a step in place of 2"


def test_summaries_alone_give_the_step_without_its_pauses():
    events = job(1, seconds=20)
    found = compared(events, [event for event in events if event.type == "summary"])
    assert found["step_ns"]["after"] == pytest.approx(found["step_ns"]["before"], rel=0.05)


def test_operators_appear_and_vanish():
    gone, new = only(job(1), job(2, changed("Relu", calls=0))), only(job(1, changed("Relu", calls=0)), job(2))
    assert (gone["op_type"], gone["after_ns"], new["op_type"], new["before_ns"]) == ("Relu", 0, "Relu", 0)
    assert (gone["before_ns"], new["after_ns"]) == pytest.approx((400 * US, 400 * US), rel=0.02)


def test_an_operator_that_moves_into_the_row_of_all_others_has_not_vanished():
    def folding(*names):
        return lambda rank, load: [("other", *row[1:]) if row[0] in names else row for row in model(rank, load)]

    comparison = compared(job(1, folding("Relu")), job(2, folding("Relu", "Loss", "Adam")))
    assert comparison["changes"] == []
    assert any("smallest operators" in note for note in comparison["notes"])
    assert only(job(1, folding("Relu")), job(2, changed("Relu", time=100)))["op_type"] == "Relu"


@pytest.mark.parametrize(
    ("fault", "kind", "label", "growth_ms"),
    [
        ({"slow": 2}, "device", "Computing on rank 2", 21),
        ({"late": 1}, "idle", "Idle time on rank 1", 30),
        ({"link": 3}, "link", "HCCS transfers", 20),
        ({"wait": 25}, "waiting", "Waiting", 25),
        ({"kernels": changed("Conv", time=1.5, ranks=[1])}, "operator", "Conv on rank 1", 25),
    ],
)
def test_a_fault_is_one_entry(fault, kind, label, growth_ms):
    change = only(job(1, seconds=20), job(2, seconds=20, **fault))
    assert (change["kind"], change["label"], "op_type" in change) == (kind, label, kind == "operator")
    assert change["after_ns"] - change["before_ns"] == pytest.approx(growth_ms * MS, rel=0.15)


def test_a_late_host_is_found_in_three_steps():
    comparison = compared(job(1, seconds=1), job(2, seconds=1, late=1))
    assert [change["label"] for change in comparison["changes"]] == ["Idle time on rank 1"]
    assert comparison["slowdown_percent"] > 20


def test_without_steps_calls_are_compared():
    comparison = compared(job(1, steps=False), job(2, changed("Norm", time=1.5), seconds=3))
    [change] = comparison["changes"]
    assert (comparison["per"], comparison["step_ns"]["before"]) == ("capture", None)
    assert (change["before_ns"], change["after_ns"]) == pytest.approx((48 * MS, 72 * MS), rel=0.02)
    assert any("call by call" in note for note in comparison["notes"])


def test_without_device_logs_steps_are_compared():
    runs = (job(1, seconds=20), job(2, seconds=20, wait=40))
    comparison = compared(*([event for event in run if event.type == "step"] for run in runs))
    assert (comparison["changes"], comparison["slowdown_percent"]) == ([], pytest.approx(50, abs=8))
    assert "no device logs" in comparison["notes"][0]


def test_a_long_run_is_thinned_evenly():
    numbers = [second.number for second in gather(job(1, ranks=1, seconds=300)).ranks["rank 0"].seconds]
    assert len(numbers) <= MAX_SECONDS
    assert numbers == list(range(0, 300, 4))


def test_names_stay_text_within_80_columns():
    name, file = "\x1b[2J[red]\n" + "算" * 80, io.StringIO()
    print_comparison(compared(job(1), job(2, lambda *each: [*model(*each), (name, 1, 1, 50_000)])), file)
    lines = file.getvalue().split("\n")
    assert lines[0].startswith("* A step became")
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)
    assert r"\x1b[2J[red]\n" in file.getvalue()


def test_one_call_is_singular():
    assert "1 call a step in place of 2" in only(job(1), job(2, changed("Loss", calls=0.5)))["detail"]
