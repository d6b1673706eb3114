from faults import chaos
from support.shared import CORPUS, needs_shared


@needs_shared
def test_random_kills_of_the_daemon_and_the_broker_lose_nothing(kafka_available, tmp_path):
    case = CORPUS / "made-train"
    report = chaos.run(tmp_path, case, case / "expected.jsonl.gz", kills=7, broker_kills=1, speed=0.006, seed=1)
    assert report.passed, report
    assert (report.daemon_kills, report.broker_kills) == (6, 1)
    assert report.kills_while_writing > 0
