"""Small jobs whose hosts launch ahead of their devices, and the events that their nodes send once all has stopped."""

from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from cannstream.analysis.heartbeat import Heartbeat
from cannstream.events.choice import Choice
from cannstream.events.table import EventTemplate, Table

SECOND = 10**9
START = 1_790_000_000 * SECOND
CALL_NS = 20_000
SYNCHRONIZE = "aclrtSynchronizeStream"


class Call(NamedTuple):
    """An ACL call or, with a group and no ACL name, a collective. A graph has both."""

    name: str
    group: tuple[int, ...] = ()
    # Those that take part, if not the whole group.
    pair: tuple[int, ...] = ()
    captured: bool = False


def all_reduce(*group):
    return [Call("hcom_allReduce_", group), Call("aclrtStreamWaitEvent")] if len(group) > 1 else []


def training(tp, pp, dp, steps=6, blocking_pairs=False):
    def step(rank):
        stage, width = rank // (tp * dp), tp * dp
        tensor = [rank // tp * tp + at for at in range(tp)]
        data = [stage * width + at * tp + rank % tp for at in range(dp)]
        pipe = tuple(range(rank % width, width * pp, width))

        def exchange(peer):
            pair = Call("hcom_batchSendRecv_", pipe, tuple(sorted((rank, peer))))
            return [pair, Call(SYNCHRONIZE if blocking_pairs else "aclrtStreamWaitEvent")] if peer in pipe else []

        layer = [Call("aclnnMatmul"), *all_reduce(*tensor), Call("aclnnAdd")]
        forward = [*exchange(rank - width), *layer, *layer, *exchange(rank + width)]
        backward = [*exchange(rank + width), *layer, *exchange(rank - width)]
        update = [*all_reduce(*range(width * pp)), Call("aclnnAdam"), *all_reduce(*data)]
        return [Call("aclnnCast"), *forward, *backward, *update, Call("aclrtRecordEvent"), Call(SYNCHRONIZE)]

    return [step(rank) * steps for rank in range(tp * pp * dp)]


def serving(size, steps=6):
    """All of its collectives are inside graphs."""
    group = tuple(range(size))
    layer = [Call("aclmdlRIExecuteAsync", group), Call("aclnnAttention")]
    step = [Call("aclnnCast"), *layer * 3, Call("aclrtRecordEvent"), Call(SYNCHRONIZE)]
    return [[Call("hcom_allReduce_", group, captured=True), *step * steps] for _ in group]


def run(programs, host_stops=None, device_stops=None, pauses=None, queue=10**6):
    """Each rank's calls that returned, as (call, begin, end). Stops and pauses are by rank and place in its program."""
    logs, finished, joined = [[] for _ in programs], [[] for _ in programs], [Counter() for _ in programs]
    arrivals = {}

    def host(rank):
        log, program, at = logs[rank], programs[rank], len(logs[rank])
        if at == len(program) or (host_stops or {}).get(rank) == at:
            return False
        awaited = at - 1 if program[at].name == SYNCHRONIZE else at - queue
        if awaited >= len(finished[rank]):
            return False
        begin = (log[-1][2] if log else START + SECOND) + 1000 + (pauses or {}).get((rank, at), 0)
        log.append((program[at], begin, max(begin, finished[rank][awaited] if awaited >= 0 else 0) + CALL_NS))
        return True

    def device(rank):
        at = len(finished[rank])
        if at == len(logs[rank]) or (device_stops or {}).get(rank) == at:
            return False
        call, _, launched = logs[rank][at]
        ready = max(launched, finished[rank][-1] if at else 0)
        if members := call.pair or call.group:
            there = arrivals.setdefault((members, joined[rank][members]), {})
            is_news = rank not in there
            there[rank] = ready
            if len(there) < len(members):
                return is_news
            joined[rank][members] += 1
            ready = max(there.values())
        finished[rank].append(ready + 3 * CALL_NS)
        return True

    while sum(host(rank) + device(rank) for rank in range(len(programs))):
        pass
    return logs


@cache
def _template(call, rank):
    if call.name.startswith("acl"):
        return EventTemplate({"level": "acl", "name": call.name})
    group = {"group": "-".join(map(str, call.group)), "rank": call.group.index(rank), "rank_size": len(call.group)}
    model = {"model_id": 1} if call.captured else {}
    return EventTemplate({"op_type": call.name, "data_type": "FP16", "count": 8, "device_id": rank} | group | model)


def tables(log, rank, seqs):
    """`seqs` counts each group's collectives, and goes on from call to call."""
    rows = {"api": [], "hccl_op": []}
    for call, begin, end in log:
        kind = "api" if call.name.startswith("acl") else "hccl_op"
        rows[kind].append((_template(call, rank), begin, end, seqs[call.group]))
        seqs[call.group] += kind == "hccl_op"
    found = {}
    for kind, own in rows.items():
        if own:
            templates, *columns = zip(*own, strict=True)
            columns = dict(zip(("time_ns", "end_ns", "seq"), map(np.array, columns), strict=True))
            found[kind] = Table(kind, np.empty(len(own), "V0"), Choice(list(templates), np.arange(len(own))), columns)
    return found


def sent(logs, quiet=None, collectives=False, left=(), later_ns=None, run_name="a", labels=None):
    """As `replay` sends them or, given the seconds of `quiet`, as a daemon does. `later_ns` sets a rank's clock."""
    events = []
    for rank, log in enumerate(logs):
        offset = (later_ns or {}).get(rank, 0)
        log = [(call, begin + offset, end + offset) for call, begin, end in log]
        beat, found = Heartbeat(rank, None), tables(log, rank, Counter())
        began_ns = (log[0][1] if log else START + SECOND) - CALL_NS
        last_ns = log[-1][2] if log else began_ns
        own = [("capture", "began", {"state": "began", "time_ns": began_ns, "rank": rank})]
        if collectives and (table := found.get("hccl_op")):
            rows = zip(
                table.templates.values, table.numbers("time_ns").tolist(), table.numbers("seq").tolist(), strict=True
            )
            own += [("hccl_op", str(at), each.fields | {"time_ns": at, "seq": seq}) for each, at, seq in rows]
        own += [output[:3] for output in beat.follow(found)]
        if quiet is None or rank in left:
            own += [output[:3] for output in beat.end(last_ns)]
            own.append(("capture", "ended", {"state": "ended", "time_ns": last_ns, "clean": rank in left}))
        else:
            own += [output[:3] for output in beat.tick(last_ns, quiet, caught_up=True)]
        common = {"v": 1, "rev": 1 + int(quiet or 0), "node": "n", "capture": f"{run_name}{rank}", "labels": labels}
        events += [common | {"type": kind, "id": f"{run_name}{rank}-{name}"} | fields for kind, name, fields in own]
    return events
