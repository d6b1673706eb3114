"""While it is still running, `run` has sent what msprof gives, and settles on what `replay` gives."""

import pytest

from support.corpus import assert_all_match, assert_same, expected_live, playing, settled
from support.daemon import Daemon
from support.shared import CHECKED_TYPES, needs_shared

pytestmark = needs_shared


@pytest.mark.parametrize("flags", ["", "--torn --skew-ms 80", "--no-end"], ids=["plain", "torn", "no-end"])
def test_all_cases_as_they_are_written(copies, replay_output, tmp_path, flags):
    want = expected_live(replay_output, no_end=flags == "--no-end")
    with Daemon(tmp_path) as daemon:
        with playing(copies, daemon.watched, *flags.split()):
            pass
        daemon.eventually(lambda: assert_same(settled(daemon.sent()), want))
        assert_all_match(daemon.sent(), types="task,hccl_op,fusion_op" if flags == "--no-end" else CHECKED_TYPES)
        assert daemon.running
        daemon.stop()

    assert_same(settled(daemon.sent()), want)
