"""All the checks, in the order in which the daemon would meet their faults."""

import os
from collections.abc import Iterator

import uvloop

from cannstream.doctor import access
from cannstream.doctor.captures import check_captures
from cannstream.doctor.files import check_file_sink, check_state, is_locked
from cannstream.doctor.kafka import check_kafka
from cannstream.doctor.listen import check_listen
from cannstream.doctor.result import Grade, Result
from cannstream.engine.options import EventOptions
from cannstream.kafka.connection import KafkaOptions, is_kafka
from cannstream.service.options import DaemonOptions


def check_node(
    daemon: DaemonOptions, events: EventOptions, kafka: KafkaOptions, *, sink: str, listen: tuple[str, int]
) -> Iterator[Result]:
    yield Result(Grade.OK, "node", f"{events.node}, checked as the user {access.user(os.geteuid())}")
    yield from check_captures(daemon.watch, events)
    daemon_runs = is_locked(daemon.state_dir / "lock")
    yield check_state(daemon.state_dir, in_use=daemon_runs)
    yield check_listen(listen, daemon_runs=daemon_runs)
    if is_kafka(sink):
        yield from uvloop.run(check_kafka(sink, kafka, events))
    else:
        yield check_file_sink(sink, events.encoding, daemon_runs=daemon_runs)
