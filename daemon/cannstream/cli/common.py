"""The settings that several commands share, and what is made from them."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from cannstream.cli.settings import Secret, config_setting, gather, setting, together
from cannstream.cli.terminal import LOG_LEVELS, start_logging
from cannstream.cli.values import (
    Endpoint,
    LabelNames,
    Number,
    OneOf,
    Several,
    file_path,
    host_and_port,
    label_pair,
    path_pattern,
    plain_text,
    sink_target,
)
from cannstream.engine.options import EventOptions
from cannstream.errors import CommandError
from cannstream.events.table import DEFAULT_TYPES, EVENT_TYPES
from cannstream.events.types import WELL_KNOWN
from cannstream.kafka.connection import (
    SASL_MECHANISMS,
    SMALLEST_MESSAGE_LIMIT,
    BrokerError,
    KafkaOptions,
    is_kafka,
    parse_address,
)
from cannstream.sinks.base import Sink

if TYPE_CHECKING:
    from cannstream.service.daemon import Daemon

log = logging.getLogger(__name__)


def _labels(_: click.Context, __: click.Parameter, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, value in pairs:
        if labels.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} has two values")
    return labels


general_settings = together(
    config_setting,
    setting(
        "--log-level",
        type=OneOf(LOG_LEVELS),
        default="info",
        expose_value=False,
        callback=lambda ctx, param, level: start_logging(level),
        help=f"The least important lines to log: {', '.join(LOG_LEVELS)}.",
    ),
)

_TASK_KINDS = Several(OneOf(("compute", "hccl", "host")))
_NUMBERS = Several(Number(int, 0, 2**31 - 1))

origin_settings = together(
    setting("--node", type=plain_text, metavar="NAME", help="The node's name in events.  [default: the host name]"),
    setting(
        "--label",
        "labels",
        type=label_pair,
        multiple=True,
        callback=_labels,
        help="A KEY=VALUE pair to put on every event and metric. Repeats. "
        "The key must be a Prometheus label name that the metrics do not use.",
    ),
)

ownership_settings = together(
    setting(
        "--path-pattern",
        "path_patterns",
        type=path_pattern,
        multiple=True,
        help="Takes labels from the folders above a capture, as in {namespace}/{job}/{pod_name}. With {node}, "
        "a daemon takes only its own. Repeats, and the first that fits wins.",
    ),
    setting(
        "--labels-file-keys",
        type=LabelNames(plain_text),
        default=",".join(WELL_KNOWN),
        help="The labels that a job may set in its cannstream.labels file, or none.",
    ),
    setting(
        "--node-from-hostname",
        is_flag=True,
        help="A capture with no node label belongs to the host name that it recorded. Not for jobs in pods.",
    ),
)

event_settings = together(
    setting(
        "--encoding", type=OneOf(("json", "msgpack")), default="json", help="How events are encoded: json or msgpack."
    ),
    setting(
        "--types",
        type=Several(OneOf(EVENT_TYPES)),
        default=",".join(DEFAULT_TYPES),
        help=f"The event types to send. They are {', '.join(EVENT_TYPES)}.",
    ),
    setting(
        "--only-kinds", type=_TASK_KINDS, help="Send only the tasks and runs of these kinds: compute, hccl or host."
    ),
    setting("--only-ranks", type=_NUMBERS, help="Send tasks, runs and host calls only for these ranks."),
    setting("--only-devices", type=_NUMBERS, help="Send only the tasks and runs of these devices."),
    setting(
        "--only-operators",
        type=Several(plain_text),
        help="Send only the tasks and runs of these operators. Each pattern, such as '*MatMul*', must match a whole "
        "name or type, in any letter case. At profiling level 0, names are like "
        "aclnnMatmul_BatchMatMulNd_BatchMatMulV2. A pattern that matches nothing gets a warning in the log.",
    ),
    setting(
        "--sample-steps",
        type=Number(int, 1, 1_000_000),
        default=1,
        help="Send the tasks, runs and host calls of one step in N.",
    ),
    setting(
        "--slow-steps-per-hour",
        type=Number(int, 0, 100),
        default=0,
        help="Send the tasks and runs of up to N slow steps an hour for each capture. Usual steps are sent to compare "
        "them with. --types must have neither task nor run.",
    ),
    setting(
        "--slow-step-tasks",
        type=Number(int, 1, 10_000_000),
        default=EventOptions().slow_step_tasks,
        help="With --slow-steps-per-hour, the most tasks to send of each such step, and the most runs.",
    ),
    origin_settings,
    ownership_settings,
    setting(
        "--kafka-cluster-topic",
        type=plain_text,
        metavar="TOPIC",
        help="Also send what `cluster` needs to this topic, one partition for each job.",
    ),
    setting(
        "--kafka-cluster-summaries-only",
        is_flag=True,
        help="Leave single collectives out of that topic, as a large job must.",
    ),
)

_FILE = {"type": file_path, "metavar": "FILE"}

kafka_settings = together(
    setting("--kafka-tls", is_flag=True, help="Use TLS. A CA file or a client certificate also turns it on."),
    setting("--kafka-ca-file", **_FILE, help="Certificates to trust, in place of the system's."),
    setting("--kafka-cert-file", **_FILE, help="The client certificate, for mutual TLS."),
    setting("--kafka-key-file", **_FILE, help="Its key, unless that is in the same file."),
    setting("--kafka-key-password", cls=Secret),
    setting(
        "--kafka-key-password-file",
        **_FILE,
        help="A file with the key's password. Or set CANNSTREAM_KAFKA_KEY_PASSWORD.",
    ),
    setting(
        "--kafka-sasl-mechanism", type=OneOf(SASL_MECHANISMS), help=f"How to log in: {', '.join(SASL_MECHANISMS)}."
    ),
    setting("--kafka-username", type=plain_text, metavar="NAME", help="The SASL user."),
    setting("--kafka-password", cls=Secret),
    setting("--kafka-password-file", **_FILE, help="A file with the SASL password. Or set CANNSTREAM_KAFKA_PASSWORD."),
    setting("--kafka-pack", is_flag=True, help="Send many events in one message, as an array."),
    setting(
        "--kafka-max-message-bytes",
        type=Number(int, SMALLEST_MESSAGE_LIMIT, 1 << 30),
        default=KafkaOptions().max_message_bytes,
        help="The largest message to send, before compression.",
    ),
)


workers_setting = setting(
    "--workers",
    type=Number(int, 1, 64),
    default=1,
    help="The processes over which captures are spread, up to 64. One capture is read by one worker. Each worker has "
    "its own memory, limits and Kafka producer. If one dies, the others drain and the command fails. The number may "
    "change between restarts.",
)


def sink_setting(default: str) -> Callable[[Any], Any]:
    text = "Where events go: - for standard output, a file, or kafka://HOST:PORT[,HOST:PORT]/TOPIC."
    return setting("--sink", type=sink_target, default=default, help=text)


def listen_setting(default: str) -> Callable[[Any], Any]:
    text = "Where to serve metrics and health checks. :PORT means every IPv4 address, and port 0 takes a free port."
    return setting("--listen", type=host_and_port, default=default, help=text)


def event_options(values: dict[str, Any]) -> EventOptions:
    options = gather(EventOptions, values)
    if options.slow_steps_per_hour and {"task", "run"}.intersection(options.types):
        raise click.UsageError("--slow-steps-per-hour needs --types without task and run, which send every step")
    return options


def kafka_options(values: dict[str, Any]) -> KafkaOptions:
    return gather(KafkaOptions, values, "kafka_")


def chosen_sink(values: dict[str, Any], *, append: bool) -> Sink:
    from cannstream.sinks.choose import open_sink

    if topic := values.get("kafka_cluster_topic"):
        _check_cluster_topic(
            topic, values["sink"], values["types"], summaries_only=values["kafka_cluster_summaries_only"]
        )
    return open_sink(
        values["sink"],
        values["encoding"],
        append=append,
        kafka=kafka_options(values),
        shared=values.get("workers", 1) > 1,
    )


def _check_cluster_topic(topic: str, sink: str, types: Sequence[str], *, summaries_only: bool) -> None:
    if not is_kafka(sink):
        raise click.UsageError("--kafka-cluster-topic needs a kafka:// sink")
    missing = [name for name in ("capture", "heartbeat") if name not in types]
    if "summary" not in types and (summaries_only or "hccl_op" not in types):
        missing.append("summary" if summaries_only else "summary or hccl_op")
    if missing:
        raise click.UsageError(f"--kafka-cluster-topic needs {' and '.join(missing)} in --types")
    try:
        address = parse_address(sink)
        parse_address(f"kafka://{address}/{topic}")
    except BrokerError as error:
        raise click.UsageError(str(error)) from None
    if "{type}" in topic or topic in map(address.topic_for, EVENT_TYPES):
        raise click.UsageError("--kafka-cluster-topic must name one topic, other than the sink's")


def on_stop_signal(callback: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, callback)


async def unless_stopped(work: Coroutine[Any, Any, None]) -> bool:
    """Returns whether the work came to its end. A stop signal cancels it."""
    task = asyncio.create_task(work)
    on_stop_signal(task.cancel)
    with suppress(asyncio.CancelledError):
        await task
    return not task.cancelled()


def listening(listen: Endpoint, daemon: "Daemon", sink: Sink) -> AbstractContextManager[None]:
    from cannstream.metrics.health import Health
    from cannstream.metrics.server import serve

    health = daemon.metrics.health = Health(daemon.health_state, sink.stats)
    return announced(listen, serve(listen.host, listen.port, daemon.metrics.registry, health))


@contextmanager
def announced(listen: Endpoint, server: AbstractContextManager[int]) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            port = stack.enter_context(server)
        except OSError as error:
            raise CommandError(f"cannot listen on {listen}: {error.strerror or error}; see --listen") from None
        log.info("metrics are at http://%s/metrics", Endpoint(listen.host, port))
        yield
