import json
import random
import warnings
from pathlib import Path

import pytest

from cannstream import ReadError, ReadWarning, read
from cannstream.reader import files, framing, line_settling


def line(event_id, rev, **changes):
    common = {"v": 1, "type": "task", "id": str(event_id), "rev": rev, "node": "n", "capture": "c", "time_ns": rev}
    event = common | {"kind": "compute", "thread_id": 7, "kernel_name": "加"} | changes
    return json.dumps(event, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


ODD_LINES = [
    lambda *key: line(*key, retracted=True),
    lambda *key: line(*key, retracted=1),
    lambda *key: line(*key, type="weather"),
    lambda *key: line(*key, type="api", level="acl", end_ns=9),
    lambda *key: line(*key, v=2),
    lambda *key: line(*key, v=True),
    lambda *key: line(*key, thread_id="seven"),
    lambda *key: line(*key, compute={"inputs": [{"shape": [1.5]}]}),
    lambda *key: line(*key)[:40],
    lambda *key: line(*key)[:-1],
    lambda *key: line(*key).replace(b"kernel_name", b"kernel\xffname"),
    lambda *key: line(*key).replace(b'"id":"', b'"id":"\\u0031'),
    lambda *key: line(*key).replace(b'"node"', b'"id":"3","node"'),
    lambda *key: line(*key).replace(b'"node"', b'"kind":0,"node"'),
    lambda *key: line(*key).replace(b'"node"', b'"\\u0069d":"3","node"'),
    lambda *key: line(*key).replace(b'"node"', b'"v":2,"node"'),
    lambda *key: line(*key).replace(b'"node"', b'"type":"weather","node"'),
    lambda *key: line(*key, labels={"id": "3"}),
    lambda *key: line(*key, kernel_name="x" * 3000),
    lambda *key: b"\xef\xbb\xbf" + line(*key),
    lambda *_: b" \r\n",
    lambda *_: b"[]\n",
]


def outcome(events):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ReadWarning)
        try:
            result = list(events)
        except ReadError as error:
            result = str(error)
    return result, [str(warning.message) for warning in caught]


def winners(events):
    kept = {}
    for event in events:
        if event.id not in kept or event.rev > kept[event.id].rev:
            kept[event.id] = event
    yield from (event for event in kept.values() if not event.retracted)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(["加"] * 60 + ["add"] * 30)))
def test_settling_gives_the_winners_and_the_warnings_of_a_plain_reading(tmp_path, monkeypatch, seed, name):
    rng = random.Random(seed)
    monkeypatch.setattr(files, "CHUNK_BYTES", rng.choice([100, 900, 1 << 20]))
    monkeypatch.setattr(framing, "MAX_EVENT_BYTES", 1500)
    monkeypatch.setattr(line_settling, "FILTER_WORDS", rng.choice([1, 8, 4096]))
    ids, odd_share = rng.choice([5, 100, 10_000]), rng.choice([0.05, 0.5, 1])
    makers = (rng.choice(ODD_LINES) if rng.random() < odd_share else line for _ in range(rng.choice([2, 200, 200])))
    path = tmp_path / "events"
    text = b"".join(make(rng.randrange(ids), rng.randrange(4)) for make in makers)
    path.write_bytes(text.replace("加".encode(), name.encode()))
    assert outcome(read(path, settled=True)) == outcome(winners(read(path)))


def test_a_source_may_change_once_it_has_been_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 200)
    path = tmp_path / "events"
    path.write_bytes(b"".join(line(number, 1) for number in range(9)))
    events = read(path, settled=True)
    first = next(events)
    path.write_bytes(b"")
    assert [event.id for event in (first, *events)] == list("012345678")


def test_a_missing_file_cannot_be_settled(tmp_path):
    with pytest.raises(ReadError, match=r"cannot read .*gone: No such file"):
        list(read(tmp_path / "gone", settled=True))


@pytest.mark.parametrize("count", [2, 200])
def test_a_full_disk_is_an_error_and_never_fewer_events(tmp_path, monkeypatch, count):
    monkeypatch.setattr(files, "CHUNK_BYTES", 200)
    monkeypatch.setattr(line_settling, "_temporary_file", lambda: Path("/dev/full").open("r+b", buffering=0))  # noqa: SIM115
    path = tmp_path / "events"
    path.write_bytes(b"".join(line(number, 1) for number in range(count)))
    with pytest.raises(ReadError, match="No space left on device"):
        next(read(path, settled=True))
