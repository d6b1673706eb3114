"""Each file of each made capture in turn arrives only when the job stops. One daemon follows them all at once."""

import json
import shutil
import signal
import struct
from collections import Counter, defaultdict
from contextlib import ExitStack

from support.corpus import assert_same, replayed, settled
from support.daemon import PATIENCE_SECONDS, Daemon
from support.scrapes import series
from support.shared import CASES, CORPUS, assert_matches, needs_shared, play

# A file with a tag that nobody knows. Its two records come after all others, with the player's longest pause before
# each. So once it exists, all but the held file has been written, and there is time to stop the player.
PACER = "host/data/aging.compact.pacer.slice_0"
PACER_RECORDS = b"".join(struct.pack("<16xQ40x", stamp) for stamp in (10**13, 2 * 10**13))


def copies_by_held_file(folder):
    """For each stream, a copy of every made case that has it, by the copy's name."""
    groups = defaultdict(dict)
    for case in (case for case in CASES if case.startswith("made-")):
        [capture] = (CORPUS / case).glob("PROF_*")
        for stream in {path.name.partition(".slice_")[0] for path in capture.glob("host/data/*.slice_*")}:
            name = f"PROF_{case}_{stream}"
            shutil.copytree(capture, folder / stream / name)
            groups[stream][name] = case
    return groups


def task_ids(json_lines):
    """By capture, the id of every task that was ever sent."""
    found = defaultdict(set)
    for event in map(json.loads, json_lines.splitlines()):
        if event["type"] == "task" and not event.get("retracted"):
            found[event["capture"]].add(event["id"])
    return found


@needs_shared
def test_tasks_do_not_wait_for_a_late_file_and_settle_as_if_it_had_been_on_time(tmp_path):
    sources, aside = tmp_path / "sources", tmp_path / "dictionaries"
    groups = copies_by_held_file(sources)
    held = {name: stream for stream, copies in groups.items() for name in copies}
    assert len(held) >= 79
    want = settled(replayed(sources))

    # The player's --hold passes over dictionaries, so they are kept from it and put in place from here.
    for name, stream in held.items():
        for path in (sources / stream / name).glob(f"host/data/{stream}.*") if stream.endswith("_dic") else ():
            (aside / name / "host/data").mkdir(parents=True, exist_ok=True)
            path.rename(aside / name / "host/data" / path.name)

    with Daemon(tmp_path) as daemon, ExitStack() as stack:
        players, running = [], {}
        for stream, copies in groups.items():
            first = next(iter(copies))
            (sources / stream / first / PACER).write_bytes(PACER_RECORDS)
            player = stack.enter_context(play(sources / stream, daemon.watched, "--hold", stream, "--speed", "0.15"))
            stack.callback(player.kill)
            players.append(player)
            running[daemon.watched / first / PACER] = player

        def all_stopped():
            for pacer in [pacer for pacer in running if pacer.exists()]:
                running.pop(pacer).send_signal(signal.SIGSTOP)
            assert not running

        def tasks_were_sent():
            # With no track records, there is no task to send.
            assert task_ids(daemon.sent()).keys() >= {name for name in held if not name.endswith("task_track")}

        daemon.eventually(all_stopped, pause=0.05)
        daemon.eventually(tasks_were_sent, pause=1)
        assert not [name for name, stream in held.items() if any(daemon.watched.glob(f"{name}/host/data/{stream}.*"))]

        shutil.copytree(aside, daemon.watched, dirs_exist_ok=True)
        for player in players:
            player.send_signal(signal.SIGCONT)
        assert [player.wait(PATIENCE_SECONDS) for player in players] == [0] * len(players)
        daemon.until_delivered(len(held))
        sent, counted = daemon.sent(), series(daemon.scrape(), "tasks_total", "capture")
        assert daemon.metric("event_revisions_total", type="task") > 0

    assert_same(settled(sent), want)
    # Captures past the limit on label values share one.
    labels = (name if name in counted else "other" for name, ids in task_ids(sent).items() for _ in ids)
    assert counted == Counter(labels)
    by_capture = defaultdict(list)
    for line in sent.splitlines(keepends=True):
        by_capture[json.loads(line)["capture"]].append(line)
    for copies in groups.values():
        for name, case in copies.items():
            assert_matches(case, b"".join(by_capture[name]))
