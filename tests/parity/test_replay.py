"""`replay` gives the events that msprof gives."""

import json

import pytest

from support.corpus import assert_all_match, replayed
from support.shared import CASES, CORPUS, assert_matches, needs_shared

pytestmark = needs_shared


def test_no_case_has_gone_missing():
    assert len(CASES) >= 18


@pytest.mark.parametrize("case", CASES)
def test_each_case(case):
    assert_matches(case, replayed(CORPUS / case))


def test_all_cases_in_one_replay_with_no_id_used_twice(replay_output):
    assert_all_match(replay_output)
    owners = {(event["id"], event["capture"]) for event in map(json.loads, replay_output.splitlines())}
    assert len(owners) == len(dict(owners))


def test_the_comparison_notices_one_wrong_field(replay_output):
    lines = [line for line in replay_output.splitlines(keepends=True) if b'"PROF_made-edges"' in line]
    spoiled = b"".join(lines).replace(b'"stream_id":2,', b'"stream_id":3,', 1)
    with pytest.raises(AssertionError, match="task missing"):
        assert_all_match(spoiled, ["made-edges"])
