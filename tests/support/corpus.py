"""Many reference captures at once: playing them side by side, and judging the one stream of events that results."""

import json
import shutil
from collections import defaultdict
from contextlib import ExitStack, contextmanager

from support.command import cannstream, winners
from support.daemon import PATIENCE_SECONDS
from support.shared import CASES, CHECKED_TYPES, CORPUS, check, play


def copy_cases(folder, cases=CASES):
    """Copy each case as `PROF_<case>`, since under their own name the made cases would all be one capture.

    Each subfolder holds captures that share a clock.
    """
    for case in cases:
        [capture] = (CORPUS / case).glob("PROF_*")
        shutil.copytree(capture, folder / ("made" if case.startswith("made-") else case) / f"PROF_{case}")
    return folder


@contextmanager
def playing(copies, out, *flags):
    """Play what `copy_cases` made into `out`, all at once. Leaving the block waits for the last write."""
    with ExitStack() as stack:
        players = []
        for source in sorted(copies.iterdir()):
            # At full speed, the made cases would be over before the daemon had found them.
            speed = "0.05" if source.name == "made" else "0.5"
            players.append(stack.enter_context(play(source, out, "--speed", speed, *flags)))
            stack.callback(players[-1].kill)
        yield players
        for player in players:
            assert player.wait(PATIENCE_SECONDS) == 0, player.args


def replayed(folder):
    result = cannstream("replay", folder)
    assert result.returncode == 0, result.stderr
    return result.stdout.encode()


def assert_all_match(json_lines, cases=CASES, types=CHECKED_TYPES):
    """The events are those that msprof made of the cases, and no others."""
    by_capture = defaultdict(list)
    for line in json_lines.splitlines(keepends=True):
        by_capture[json.loads(line)["capture"]].append(line)
    assert sorted(by_capture) == sorted(f"PROF_{case}" for case in cases)
    results = {case: check(case, b"".join(by_capture[f"PROF_{case}"]), types) for case in cases}
    faults = [f"{case}: {(done.stdout + done.stderr).decode()}" for case, done in results.items() if done.returncode]
    assert not faults, "\n".join(faults)


def settled(json_lines):
    """The winning revisions by id, less `rev`."""
    return {event["id"]: event for event in winners(json_lines)}


def expected_live(replay_output):
    """What `run` settles on. A capture with no end marker stays open for minutes."""
    return {key: event for key, event in settled(replay_output).items() if event.get("clean") is not False}


def assert_same(got, want):
    """Compare two results of `settled`, and show only the first few differences."""
    wrong = sorted(key for key in got.keys() | want.keys() if got.get(key) != want.get(key))
    shown = "".join(f"\n got {got.get(key)}\nwant {want.get(key)}" for key in wrong[:3])
    assert not wrong, f"{len(wrong)} of {len(want)} events differ:{shown}"
