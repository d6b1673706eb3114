"""A later release may add to what 0.1.0 offered, but neither remove nor change it."""

import pytest

from release.surface import PARTS, released
from support.command import metrics_url, started


@pytest.mark.parametrize("part", PARTS)
def test_all_that_was_released_still_holds(part, tmp_path):
    facts = list(released(part))
    today = set(PARTS[part](tmp_path))
    assert facts
    assert [fact for fact in facts if fact not in today] == []


def test_checkpoints_are_looked_for_where_the_release_kept_them(tmp_path):
    with started("run", "--watch", tmp_path, "--listen", "127.0.0.1:0", env={"XDG_STATE_HOME": str(tmp_path)}) as run:
        metrics_url(run)
        assert (tmp_path / "cannstream" / "lock").exists()
