"""While it is still running, `run` has sent what msprof gives, and settles on what `replay` gives."""

import pytest

from support.corpus import assert_all_match, assert_same, expected_live, playing, replayed, settled
from support.daemon import Daemon
from support.shared import needs_shared

pytestmark = needs_shared


@pytest.mark.parametrize("flags", ["", "--torn --skew-ms 400"], ids=["plain", "torn"])
def test_all_cases_as_they_are_written(copies, replay_output, tmp_path, flags):
    want = expected_live(replay_output)
    with Daemon(tmp_path) as daemon:
        with playing(copies, daemon.watched, *flags.split()):
            pass
        daemon.eventually(lambda: assert_same(settled(daemon.sent()), want))
        assert_all_match(daemon.sent())
        daemon.stop()
    assert_same(settled(daemon.sent()), want)


def test_jobs_that_leave_no_end_marker(copies, replay_output, tmp_path):
    """Their tasks do not wait for the end. A job that is killed never writes its last device slice, the only one."""

    def of_the_host(lines):
        return {key: e for key, e in settled(lines).items() if e["type"] in ("task", "hccl_op", "fusion_op")}

    with Daemon(tmp_path) as daemon:
        with playing(copies, daemon.watched, "--no-end"):
            pass
        want = of_the_host(replay_output)
        daemon.eventually(lambda: assert_same(of_the_host(daemon.sent()), want))
        assert_all_match(daemon.sent(), types="task,hccl_op,fusion_op")
        assert {event["state"] for event in settled(daemon.sent()).values() if "capture_id" in event} == {"began"}
        daemon.stop()
    want = settled(replayed(daemon.watched))
    with Daemon(tmp_path, "--silence-seconds", "0.5") as daemon:
        daemon.eventually(lambda: assert_same(settled(daemon.sent()), want))
