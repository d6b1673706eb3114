"""Files as jobs really leave them: aged, torn, zeroed, cut and replaced."""

import os
from pathlib import Path

import pytest

from cannstream.demo import records as r
from cannstream.demo.slices import append, mark_done
from cannstream.demo.writer import CaptureWriter, Origin
from support.engine import Live, finish, replayed

T = Origin().stamp
TRACKS = "host/data/aging.compact.task_track.slice_{}"
NAMES = "host/data/unaging.additional.hash_dic.slice_0"


def track(number, **more):
    return r.task_track(T + 100 * (number + 1), r.TaskType.KERNEL_AIVEC, number, **more)


def tracks(*numbers):
    return b"".join(track(number).data for number in numbers)


def task_ids(collected):
    return [task["task_id"] for task in collected.settled("task")]


def write_slices(capture, *numbers):
    """Closed slices of two tasks each."""
    for number in numbers:
        append(capture.path / TRACKS.format(number), tracks(2 * number, 2 * number + 1))
        mark_done(capture.path / TRACKS.format(number))


def age(capture, *numbers):
    for number in numbers:
        os.unlink(capture.path / TRACKS.format(number))
        os.unlink(capture.path / f"{TRACKS.format(number)}.done")


@pytest.fixture
def capture(tmp_path):
    return CaptureWriter(tmp_path / "PROF")


@pytest.fixture
def live(capture):
    with Live(capture.path) as live:
        yield live


@pytest.fixture
def first_slice(capture):
    return capture.path / TRACKS.format(0)


def test_slices_aged_before_the_first_look_are_reported(capture, live):
    write_slices(capture, 2, 3)
    live.step()
    live.step()
    for collected in (live, replayed(capture.path)):
        assert task_ids(collected) == [4, 5, 6, 7]
        assert [loss["detail"] for loss in collected.losses()] == ["Slices 0 to 1 were deleted before being read."]
        assert collected.counters.losses == {"deleted": 1}


@pytest.mark.parametrize("crash", [False, True])
def test_slices_aged_between_two_looks_are_reported(capture, live, crash):
    write_slices(capture, 0)
    live.step()
    live.save()
    write_slices(capture, 1, 2)
    age(capture, 0, 1)
    if crash:
        live.crash()
    live.step()
    assert task_ids(live) == [0, 1, 4, 5]
    assert [loss["detail"] for loss in live.losses()] == ["Slice 1 was deleted before being read."]


def test_a_slice_that_ages_while_its_records_are_in_memory_is_no_loss(capture, live):
    write_slices(capture, 0, 1, 2)
    live.step(T + 200)
    age(capture, 0, 1)
    finish(live.engine.advance(T + 600))
    live.end()
    assert (task_ids(live), live.losses()) == (list(range(6)), [])


@pytest.mark.parametrize("moment", ["before a look", "after a look", "while down"])
def test_a_slice_aged_between_indexing_and_sending_is_reported_with_its_times(capture, live, moment):
    write_slices(capture, 0, 1, 2)
    live.step(T + 200)
    live.save()
    # As in a backlog, where the records are no longer in memory.
    live.engine.drop_caches()
    age(capture, 0, 1)
    if moment == "after a look":
        finish(live.engine.advance(T + 600))
    if moment == "while down":
        live.crash()
    live.end()
    assert task_ids(live) == [0, 1, 4, 5]
    (loss,) = live.losses()
    assert (loss["file"], loss["bytes"]) == ("aging.compact.task_track.slice_1", 128)
    assert (loss["time_ns"], loss["end_ns"]) == (Origin().wall_ns(T + 300), Origin().wall_ns(T + 400))
    assert (live.counters.losses, live.counters.lost_bytes) == ({"deleted": 1}, {"deleted": 128})


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("kept", [0, 1, 2])
def test_slices_that_age_after_they_were_sent_are_no_loss(capture, live, crash, kept):
    for number in range(6):
        write_slices(capture, number)
        live.step()
        live.save()
        if number >= kept:
            age(capture, number - kept)
        if crash:
            live.crash()
    live.end()
    assert task_ids(live) == list(range(12))
    assert not live.losses()


def test_a_late_start_info_revises_estimated_times(tmp_path):
    capture = CaptureWriter(tmp_path / "PROF", start_info=False)
    write_slices(capture, 0)
    with Live(capture.path) as live:
        live.step()
        assert live.settled("capture")[0]["clock"] == "estimated"
        capture.write_start_info()
        live.step()
    assert live.settled("capture")[0]["clock"] == "recorded"
    assert [task["time_ns"] for task in live.settled("task")] == [Origin().wall_ns(T + at) for at in (100, 200)]
    assert live.observed["task"] == 2


def test_without_start_info_times_come_from_the_end_marker(tmp_path):
    with CaptureWriter(tmp_path / "PROF", start_info=False) as capture:
        capture.add(track(0))
    collected = replayed(capture.path)
    assert collected.settled("capture", state="began")[0]["clock"] == "estimated"
    assert collected.settled("task")[0]["time_ns"] == Origin().wall_ns(T + 100)


def test_a_half_written_record_is_never_sent_however_long_it_stays(live, first_slice):
    append(first_slice, tracks(0, 1)[:-1])
    for _ in range(3):
        live.step(seconds=3600)
    assert (task_ids(live), live.losses()) == ([0], [])
    append(first_slice, tracks(1)[-1:] + tracks(2)[:50])
    live.end()
    assert task_ids(live) == [0, 1]
    assert [(loss["reason"], loss["bytes"]) for loss in live.losses()] == [("damaged", 50)]
    assert live.settled("capture", state="ended")[0]["clean"] is False


@pytest.mark.parametrize("piece", [7, 64, 100, 9999])
@pytest.mark.parametrize(
    "damage",
    [*(tracks(9)[:size] for size in (1, 2, 4, 30, 63)), bytes(64), bytes(1001), b"\xff" * 50],
    ids=lambda damage: f"{len(damage)} of {damage[:1].hex()}",
)
def test_damage_in_mid_file_costs_only_itself(capture, live, first_slice, damage, piece):
    data = tracks(0, 1) + damage + tracks(2, 3, 4)
    for start in range(0, len(data), piece):
        append(first_slice, data[start : start + piece])
        live.step()
    capture.close()
    live.end()
    assert task_ids(live) == [0, 1, 2, 3, 4]
    assert [loss["bytes"] for loss in live.losses()] == [len(damage)]
    assert live.counters.lost_bytes == {"damaged": len(damage)}
    assert live.settled() == replayed(capture.path).settled()


def test_zeros_longer_than_a_block_are_stepped_over(capture, live, first_slice):
    append(first_slice, tracks(0) + bytes(1_000_003) + tracks(1))
    live.end()
    assert task_ids(live) == [0, 1]
    assert [loss["bytes"] for loss in live.losses()] == [1_000_003]


@pytest.mark.parametrize("seconds", [0.1, 10])
@pytest.mark.parametrize("following", [(), (3,)])
def test_zeros_that_are_filled_in_later_lose_nothing(live, first_slice, seconds, following):
    append(first_slice, tracks(0) + bytes(128) + tracks(*following))
    for _ in range(3):
        live.step(seconds=seconds)
    with first_slice.open("r+b") as file:
        file.write(tracks(0, 1, 2))
    live.step()
    assert task_ids(live) == [0, 1, 2, *following]
    assert not live.losses()
    assert live.observed["task"] <= 3 + len(following)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("same_inode", [False, True])
@pytest.mark.parametrize("numbers", [(5,), (5, 6, 7), (0, 6, 7, 8)], ids=["shrunk", "same size", "same first bytes"])
def test_a_replaced_slice_is_read_from_its_start(live, first_slice, numbers, same_inode, crash):
    append(first_slice, tracks(0, 1, 2))
    os.utime(first_slice, (1, 1))
    live.step()
    live.save()
    if not same_inode:
        first_slice.unlink()
    first_slice.write_bytes(tracks(*numbers))
    if crash:
        live.crash()
    live.step()
    assert set(task_ids(live)) == {0, 1, 2, *numbers}
    assert live.rereads == 1


def test_no_slice_is_held_open(capture, live):
    write_slices(capture, *range(300))
    for _ in live.steps():
        held = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        assert not [path for path in held if path.startswith(f"{capture.path}/host/data/")]
    assert len(task_ids(live)) == 600


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (b"7:Add\r\n", "Add"),
        (b"\n\r\n7:Add\n\n", "Add"),
        (b"7:Add\n7:Add\n", "Add"),
        (b"\xef\xbb\xbf7:Add\n", "Add"),
        (b"7:Add", "Add"),
        (b"7:a::b\n", "a::b"),
        (b"\xff\xfe\nno colon\n:\n7:Add\n", "Add"),
        (b"7:A\xffd\n", "A\ufffdd"),
        (b"8:Mul\n\0\0\0\0007:Add\n", "Add"),
        (b"", "7"),
    ],
)
def test_dictionary_forms(capture, live, text, name):
    append(capture.path / TRACKS.format(0), track(0, kernel=7).data)
    for at in range(len(text)):
        append(capture.path / NAMES, text[at : at + 1])
        live.step()
    live.end()
    assert {event["kernel_name"] for event in live.events if event["type"] == "task"} <= {"7", name}
    assert live.settled("task")[0]["kernel_name"] == name
    assert live.settled() == replayed(capture.path).settled()


def test_unknown_tags_are_counted_and_not_read(capture):
    write_slices(capture, 0)
    for name in ("aging.compact.task_track_v2.slice_0", "aging.additional.new.slice_0"):
        append(capture.path / "host/data" / name, tracks(9))
    collected = replayed(capture.path)
    assert (task_ids(collected), collected.counters.unknown_files, collected.losses()) == ([0, 1], 2, [])


def test_a_count_past_its_array_costs_that_record(capture):
    good = r.tensor_info(T + 91, "Add", [r.TensorSpec((2,))])
    bad = r.HostRecord(good.stream, good.data[:32] + b"\xff" * 4 + good.data[36:])
    with capture:
        capture.add(track(0), r.span(r.LAUNCH, T + 90, T + 110, "Add"), bad, good)
    collected = replayed(capture.path)
    assert [tensor["shape"] for tensor in collected.settled("task")[0]["compute"]["inputs"]] == [[2]]
    assert [loss["bytes"] for loss in collected.losses()] == [256]


@pytest.mark.parametrize("kind", ["link", "fifo", "folder"])
@pytest.mark.parametrize("name", [TRACKS.format(1), f"{TRACKS.format(1)}.done", NAMES, "host/start_info"])
@pytest.mark.parametrize("running", [False, True])
def test_only_plain_files_are_read(tmp_path, capture, live, name, kind, running):
    write_slices(capture, 0, 1, 2)
    append(capture.path / NAMES, b"7:Add\n")
    if running:
        live.step(T + 1)
        live.engine.drop_caches()
    path = capture.path / name
    path.rename(tmp_path / "outside")
    {"link": lambda: path.symlink_to(tmp_path / "outside"), "fifo": lambda: os.mkfifo(path), "folder": path.mkdir}[
        kind
    ]()
    live.end()
    for collected in (live, replayed(capture.path)):
        assert task_ids(collected) == ([0, 1, 4, 5] if name == TRACKS.format(1) else list(range(6)))
        assert bool(collected.losses()) == (name in (TRACKS.format(1), NAMES))
