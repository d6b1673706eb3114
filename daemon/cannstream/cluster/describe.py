"""Verdicts as the fields of `finding` events."""

import zlib

from cannstream.cluster.ranks import COUNT, DATA_TYPE, KIND, Words
from cannstream.cluster.verdict import Verdict
from cannstream.events.table import VERSION, Fields, Ints, present

# Stands for the count of a collective in which each rank may give its own.
ANY_COUNT = -2

ADVICE = {
    "hang": "Take a stack dump of this rank's process (py-spy dump), and read its log and its node's device log. "
    "The other ranks only wait for it.",
    "straggler": "Look at this rank's host: competing processes, CPU binding and frequency, garbage collection, and "
    "whether it is given more work than its peers.",
    "mismatch": "Compare this rank's code path, settings and input shapes with its peers'. "
    "A collective that differs between ranks hangs or gives wrong results.",
}
_DEVICE_ADVICE = (
    "Look at what this rank does before its collectives: its data loader, its host's load, its device's frequency and "
    "temperature, and whether it is given more work than its peers."
)


def described(row: Ints, words: Words) -> Fields:
    count = int(row[COUNT])
    return present(
        operator=words.word(row[KIND]), data_type=words.word(row[DATA_TYPE]), count=count if count >= 0 else None
    )


def finding_id(verdict: Verdict) -> str:
    """From the rule and the capture alone, so that every group and every process arrives at the same one."""
    member = verdict.member
    return f"{member.capture_id}-cluster-{verdict.rule}-{zlib.crc32(ascii((member.job, member.node)).encode()):08x}"


def finding(verdict: Verdict) -> Fields:
    member = verdict.member
    who = f"Capture {member.capture}" if verdict.rank is None else f"Rank {verdict.rank}"
    return present(
        v=VERSION,
        type="finding",
        id=finding_id(verdict),
        rev=0,
        node=member.node,
        capture=member.capture,
        labels=member.labels or None,
        time_ns=verdict.time_ns,
        end_ns=verdict.end_ns,
        rule=verdict.rule,
        state="open" if verdict.end_ns is None else "cleared",
        basis=verdict.basis,
        summary=f"{who} of group {verdict.group}, on {member.node}, {verdict.charge}.",
        advice=_DEVICE_ADVICE if verdict.basis == "device" else ADVICE[verdict.rule],
        evidence=verdict.evidence | present(ranks_compared=verdict.ranks, job_rank=member.rank),
        job=member.job or None,
        group=verdict.group,
        ranks=None if verdict.rank is None else [verdict.rank],
        nodes=[member.node],
        device_id=member.device_id,
    )
