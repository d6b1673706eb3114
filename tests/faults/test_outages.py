"""The daemon, in a process of its own, against a real broker that fails."""

import json
import random
import shutil
import subprocess
import sys

import pytest

from cannstream import read
from cannstream.demo import records as r
from cannstream.demo.eager import STEP_NS
from cannstream.demo.job import Job
from cannstream.demo.writer import CaptureWriter, Origin
from cannstream.sinks.base import MAX_PENDING_BYTES
from support.command import cannstream, wait_for
from support.corpus import assert_same, replayed, settled
from support.daemon import Daemon
from support.kafka import Broker, free_port
from support.scrapes import samples
from support.shared import KIT, needs_shared

PASSWORD = "correct-horse"
DRAIN_SECONDS = 2
# Saving checkpoints and closing the sink may each take two seconds more.
STOP_SECONDS = DRAIN_SECONDS + 4


def until_stalled(daemon, words):
    def says_so():
        status, text = daemon.probe("/readyz")
        assert status == 503 and words in text
        assert (daemon.metric("sink_up"), daemon.metric("ready")) == (0, 0)

    daemon.eventually(says_so)
    assert daemon.metric("sink_failures_total") > 0
    assert daemon.probe("/healthz")[0] == 200
    assert words in daemon.log()


def until_recovered(daemon, captures=1):
    def ready():
        assert daemon.probe("/readyz")[0] == 200
        assert (daemon.metric("sink_up"), daemon.metric("ready")) == (1, 1)

    daemon.until_delivered(captures)
    daemon.eventually(ready)


def until_holding(daemon, size=1):
    def holds():
        assert daemon.metric("sink_pending_bytes") >= size

    daemon.eventually(holds)


def turn_for(daemon, failures):
    """Let the daemon go on until it has tried the broker this many more times."""
    goal = daemon.metric("sink_failures_total") + failures
    wait_for(lambda: daemon.metric("sink_failures_total") >= goal)


def checkpoints(daemon):
    return {path.name: path.read_bytes() for path in daemon.state.glob("*.checkpoint")}


def resident_bytes(daemon):
    return next(sample.value for sample in samples(daemon.scrape()) if sample.name == "process_resident_memory_bytes")


def assert_nothing_missing(broker, topic, daemon):
    assert_same(settled(broker.lines(topic)), settled(replayed(daemon.watched)))
    assert "Traceback" not in daemon.log()


@needs_shared
def test_daemons_outlast_every_outage_and_lose_nothing(kafka_available, tmp_path, request):
    """One story, since each start of a broker takes seconds."""
    login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_alice="{PASSWORD}";'
    settings = {
        "auto.create.topics.enable": "false",
        "listener.name.login.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.login.plain.sasl.jaas.config": login,
    }
    broker, other_port = (
        Broker(tmp_path / "kafka", settings=settings, listeners={"LOGIN": "SASL_PLAINTEXT"}),
        free_port(),
    )
    request.addfinalizer(broker.kill)
    password = tmp_path / "password"
    password.write_text("wrong")
    as_alice = ["--kafka-sasl-mechanism", "PLAIN", "--kafka-username", "alice", "--kafka-password-file", password]
    large = tmp_path / "large"
    subprocess.run([sys.executable, KIT / "make_capture.py", "train", large, "--steps", "110"], check=True)
    [large] = large.iterdir()
    record_bytes = sum(path.stat().st_size for path in large.glob("host/data/aging.*"))

    # The first is never restarted. The second has the wrong password, and is stopped during an outage.
    with (
        Daemon(tmp_path / "steady", sink=f"kafka://{broker.server},127.0.0.1:{other_port}/steady") as steady,
        Daemon(
            tmp_path / "stopped", *as_alice, "--drain-seconds", DRAIN_SECONDS, sink=broker.url("stopped", "LOGIN")
        ) as stopped,
    ):
        # Down at start.
        small, job = Job(steady.watched, 1), Job(stopped.watched, 1)
        small.stop(small.origin.stamp + STEP_NS)
        job.advance(job.origin.stamp + 2 * STEP_NS)
        until_stalled(steady, "connection refused")
        until_holding(steady)

        # The topic is missing, and the credentials are refused.
        broker.start()
        broker.create_topic("stopped")
        until_stalled(steady, "topic steady does not exist")
        until_stalled(stopped, "the credentials were refused")
        assert not checkpoints(steady)
        broker.create_topic("steady")
        password.write_text(PASSWORD)
        until_recovered(steady)
        until_recovered(stopped, captures=0)
        wait_for(lambda: checkpoints(stopped))

        # Frozen, while more is written than the daemon may hold.
        broker.freeze()
        shutil.copytree(large, steady.watched / "PROF_large")
        until_holding(steady, MAX_PENDING_BYTES)
        until_stalled(steady, "no answer")
        until_stalled(stopped, "no answer")
        memory, backlog, saved = resident_bytes(steady), steady.metric("backlog_bytes"), checkpoints(stopped)
        shutil.copytree(large, steady.watched / "PROF_larger")
        job.advance(job.origin.stamp + 4 * STEP_NS)

        def only_indexed():
            assert steady.metric("backlog_bytes") > backlog + 0.9 * record_bytes

        steady.eventually(only_indexed)
        until_holding(stopped)
        turn_for(stopped, 1)
        assert steady.metric("sink_pending_bytes") < MAX_PENDING_BYTES * 1.25
        assert steady.metric("lag_seconds") > 0
        assert resident_bytes(steady) - memory < MAX_PENDING_BYTES / 2

        # SIGTERM with no answer from the broker. What was not acknowledged is in no checkpoint.
        stopped.process.terminate()
        assert stopped.process.wait(STOP_SECONDS) == 0
        assert "stopping with events that the sink has not taken" in stopped.log()
        assert checkpoints(stopped) == saved

        # Killed in mid-stream.
        stored = broker.stored_bytes("steady")
        broker.thaw()
        wait_for(lambda: broker.stored_bytes("steady") > stored + 100_000)
        broker.kill()
        until_stalled(steady, "connection refused")
        until_holding(steady)

        # SIGTERM with the broker gone.
        job.stop(job.origin.stamp + 5 * STEP_NS)
        until_holding(stopped.start())
        stopped.process.terminate()
        assert stopped.process.wait(STOP_SECONDS) == 0
        assert checkpoints(stopped) == saved

        # Back at another address.
        broker.start(other_port)
        until_recovered(stopped.start())
        until_recovered(steady, captures=3)
        assert_nothing_missing(broker, "steady", steady)
        assert_nothing_missing(broker, "stopped", stopped)


def write_capture_with_a_long_name(folder):
    """Three kernels. The second has a name that does not compress to 2,000 bytes."""
    capture = CaptureWriter(folder / "PROF")
    for number, name in enumerate(["Add", random.Random(1).randbytes(3000).hex(), "Mul"]):
        at = Origin().stamp + 100 * (number + 1)
        capture.add(
            r.task_track(at + 2, r.TaskType.KERNEL_AIVEC, number),
            r.node_basic_info(at + 1, name, "Add"),
            r.span(r.LAUNCH, at, at + 5, name),
        )
    capture.close()
    want = settled(replayed(folder))
    [too_large] = [event for event in want.values() if len(json.dumps(event)) > 2000]
    del want[too_large["id"]]
    return want, too_large


def test_consumers_are_told_once_of_an_event_that_the_broker_refuses_for_its_size(kafka, tmp_path):
    topic = kafka.create_topic(config={"max.message.bytes": 2000})
    daemon = Daemon(tmp_path, sink=kafka.url(topic))
    want, too_large = write_capture_with_a_long_name(daemon.watched)
    for _ in ("first reading", "reading again"):
        with daemon:
            until_recovered(daemon)
            assert daemon.metric("sink_oversize_events_total") == daemon.metric("losses_total", reason="limit") == 1
        shutil.rmtree(daemon.state)

    got = settled(kafka.lines(topic))
    [notice] = [got.pop(key) for key in got.keys() - want.keys()]
    assert_same(got, want)
    assert (notice["type"], notice["state"], notice["reason"]) == ("capture", "lost", "limit")
    assert (notice["capture"], notice["time_ns"]) == ("PROF", too_large["time_ns"])
    assert too_large["id"] in notice["detail"]


@pytest.mark.parametrize(
    ("arguments", "notices"),
    [([], 1), (["--encoding", "msgpack"], 1), (["--types", "task"], 0), (["--label", f"note={'x' * 2000}"], 0)],
    ids=["json", "msgpack", "capture-events-are-off", "the-notice-is-too-large-too"],
)
def test_replay_does_not_end_before_the_notice_is_delivered(kafka, tmp_path, arguments, notices):
    url = kafka.url(kafka.create_topic())
    write_capture_with_a_long_name(tmp_path)
    result = cannstream("replay", tmp_path, "--sink", url, "--kafka-max-message-bytes", 2000, *arguments)
    assert "dropped event" in result.stderr
    assert [event.reason for event in read(url, settled=True) if getattr(event, "reason", None)] == ["limit"] * notices
