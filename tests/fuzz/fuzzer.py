"""A seeded mutation fuzzer for everything that cannstream parses, under a cap on memory and on each case's time.

    PYTHONPATH=tests python tests/fuzz/fuzzer.py --seconds 120 --seed 1000

A case is a function of its target and seed, so `--target NAME --seed N --cases 1` repeats a finding.
"""

import argparse
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import zlib
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgpack
import numpy as np

from cannstream.capture.decode import decode
from cannstream.capture.dictionaries import Dictionaries
from cannstream.capture.folder import Folder
from cannstream.capture.info import CaptureError, read_clock, read_end_ns, read_info
from cannstream.capture.records import KINDS
from cannstream.state import checkpoint
from support.counters import write_counted_job
from support.engine import Live, finish, replayed
from support.tangles import START, arrive, write_tangle

MEMORY_BYTES = 1 << 30
CASE_CPU_SECONDS = 10
NUMBERS = [0, 1, 2, 55, 56, 255, 0x5A5A, 0xFFFF, 2**31, 2**32 - 1, START, 2**57, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
WORDS = [b"ZZ\x88\x13", b"\n", b"\r\n", b":", b"_", b"\xff\xfe", b'"', b"[" * 2000, b"9" * 19, b"nan", b"1e999", b"-1"]
SCRATCH = tempfile.TemporaryDirectory(prefix="cannstream-fuzz-")


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size, width = rng.randrange(len(data) + 1), rng.choice([1, 3, 24, 40, 64, 300]), rng.choice([2, 4, 8])
        match rng.randrange(9):
            case 0:
                data[at : at + size] = rng.randbytes(size)
            case 1:
                data[at : at + size] = bytes(size)
            case 2:
                del data[at : at + size]
            case 3:
                data[at:at] = rng.choice(WORDS)
            case 4:
                data[at:at] = data[rng.randrange(len(data) + 1) :][:size]
            case 5:
                data[at : at + 1] = rng.randbytes(1)
            case _:
                at -= at % width
                data[at : at + width] = rng.choice(NUMBERS).to_bytes(8, "little")[:width]
    return bytes(data)


@cache
def original(number):
    path = Path(SCRATCH.name) / str(number) / "PROF"
    write_tangle(path, random.Random(number))
    return path


@cache
def slices(number):
    return sorted(path for path in (original(number) / "host/data").iterdir() if path.name[-1].isdigit())


def records(rng, _):
    path = rng.choice([path for path in slices(rng.randrange(16)) if "_dic" not in path.name])
    kind, data = KINDS[path.stem.split(".", 1)[1]], mutated(path.read_bytes(), rng)
    decoded = decode(kind, data, 0, 2**58)
    assert (decoded.records.places[1:] >= decoded.ends[:-1]).all(), "records overlap"
    assert decoded.consumed <= len(data)
    for place, row in zip(decoded.records.places.tolist(), decoded.records.rows, strict=True):
        assert data.startswith(b"ZZ", place) and data.startswith(row.tobytes(), place)


def dictionaries(rng, folder):
    """The names are the same whether the file comes at once or in two pieces."""
    data = mutated(rng.choice([path for path in slices(rng.randrange(16)) if "_dic" in path.name]).read_bytes(), rng)
    results = []
    with Folder.open(folder) as opened:
        for ends in ([len(data)], [rng.randrange(len(data) + 1), len(data)]):
            reader = Dictionaries(opened)
            for number, end in enumerate(ends, 1):
                (folder / "names").write_bytes(data[:end])
                finish(reader.follow("names", finished=number == len(ends), thorough=True))
            results.append(reader.snapshot()[0].latest)
    assert results[0] == results[1]


def controls(rng, folder):
    for name in ("info.json", "sample.json", "host_start.log", "start_info", "end_info"):
        data = (original(0) / "host" / name).read_bytes()
        data = data.replace(b'"Frequency": ""', b'"Frequency": "%b"' % rng.choice([b"", b"100.0", b"0.1", *WORDS[-4:]]))
        (folder / name).write_bytes(mutated(data, rng) if rng.random() < 0.4 else data)
    with Folder.open(folder) as host, suppress(CaptureError):
        info = read_info(host)
        times = read_clock(host, info).wall_ns(np.array([1, info.anchor_stamp, info.max_stamp]))
        assert (times[:-1] <= times[1:]).all() or not info.anchor_stamp, "time runs backwards"
        checkpoint.load(checkpoint.dump(checkpoint.Checkpoint.first("PROF", info, read_clock(host, info))))
        read_end_ns(host)


def captures(rng, folder):
    """A damaged capture gives the same events whether it is followed, with crashes, or replayed."""
    number = rng.randrange(16)
    source, target = shutil.copytree(original(number), folder / "whole/PROF"), folder / "live/PROF"
    for path in rng.choices(slices(number), k=rng.choice([1, 3, 10])):
        path = source / "host/data" / path.name
        path.write_bytes(mutated(path.read_bytes(), rng))
        path.with_name(f"{path.name}.done").write_text(f"filesize:{path.stat().st_size}\n")
    expected, arriving = replayed(source), arrive(source, target, rng, pieces=8)
    next(arriving)
    with Live(target) as live:
        for _ in arriving:
            if rng.random() < 0.15:
                live.step()
                if rng.random() < 0.2:
                    live.save()
                    live.crash()
        live.end()
    types = ("task", "hccl_op", "fusion_op", "api")
    assert live.settled(*types) == expected.settled(*types), "following and replaying differ"


def counters(rng, folder):
    """Damaged counter files cost no run, and give the same runs whether they are followed or replayed."""
    source, target = folder / "whole/PROF", folder / "live/PROF"
    count = write_counted_job(source, rng)
    for path in sorted(source.glob("device_0/data/[fl]*[0-9]")):
        path.write_bytes(mutated(path.read_bytes(), rng))
        path.with_name(f"{path.name}.done").write_text(f"filesize:{path.stat().st_size}\n")
    expected, arriving = replayed(source).settled("run"), arrive(source, target, rng, pieces=12)
    next(arriving)
    with Live(target) as live:
        for _ in arriving:
            if rng.random() < 0.3:
                live.step()
        live.end()
    assert len(expected) == count, "runs were lost"
    assert live.settled("run") == expected, "following and replaying differ"


@cache
def saved_midway(number):
    with Live(original(number)) as live:
        live.step(START + 20)
        live.save()
    return live.saved


def _with_odd_value(value, rng):
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value))
        rest = {name: item for name, item in value.items() if name != key}
        if rng.random() < 0.1:
            return rest if rng.random() < 0.5 else {**rest, rng.choice(["", "../x", "a.b", -1, 2**63]): value[key]}
        return {**value, key: _with_odd_value(value[key], rng)}
    if isinstance(value, tuple) and value and rng.random() < 0.95:
        at = rng.randrange(len(value))
        return (*value[:at], _with_odd_value(value[at], rng), *value[at + 1 :])
    if isinstance(value, float):
        return rng.choice([0.0, -1.0, 1e300, float("nan")])
    return rng.choice([*NUMBERS, -1, -(2**63)]) if type(value) is int else rng.choice([None, "", (), {}, True])


def checkpoints(rng, _):
    """Any bytes are refused with `CheckpointError`, or can be resumed from."""
    number = rng.randrange(16)
    saved = saved_midway(number)
    if rng.random() < 0.1:
        data = mutated(saved, rng)
    else:
        body = saved[9:]
        if rng.random() < 0.5:
            body = mutated(body, rng)
        else:
            body = msgpack.packb(_with_odd_value(msgpack.unpackb(body, use_list=False, strict_map_key=False), rng))
        data = saved[:5] + zlib.crc32(body).to_bytes(4, "little") + body
    try:
        checkpoint.load(data)
    except checkpoint.CheckpointError:
        return
    with Live(original(number), data or saved) as live:
        live.end()
        live.save()


TARGETS = {target.__name__: target for target in (records, dictionaries, controls, captures, counters, checkpoints)}


def _out_of_time(*_):
    raise RuntimeError(f"the case took over {CASE_CPU_SECONDS} s")


def fuzz(name, first_seed, cases, seconds):
    """Returns the number of cases run, and how often each finding came up."""
    findings, deadline, done = Counter(), time.monotonic() + seconds, 0
    while done < cases and time.monotonic() < deadline:
        with tempfile.TemporaryDirectory(dir=SCRATCH.name) as folder:
            signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)
            try:
                TARGETS[name](random.Random(first_seed + done), Path(folder))
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                where = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
                findings[where] += 1
                if findings[where] <= 3:
                    print(f"--target {name} --seed {first_seed + done}: {where}: {error}"[:300], flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
        done += 1
    return done, findings


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=TARGETS, action="append", help="all, unless given")
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--cases", type=int, default=sys.maxsize, help="at most, for each target")
    parser.add_argument("--seconds", type=float, default=120, help="at most, shared among the targets")
    options = parser.parse_args()
    logging.disable()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_BYTES,) * 2)
    signal.signal(signal.SIGPROF, _out_of_time)
    names, failed = options.target or list(TARGETS), False
    for name in names:
        done, findings = fuzz(name, options.seed, options.cases, options.seconds / len(names))
        print(f"{name}: {done} cases, {findings.total()} failed", flush=True)
        failed |= bool(findings)
    return failed


if __name__ == "__main__":
    sys.exit(main())
