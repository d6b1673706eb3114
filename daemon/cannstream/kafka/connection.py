"""Where a Kafka topic is, and how to connect to its brokers."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cannstream.events.types import CLASSES

SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
SMALLEST_MESSAGE_LIMIT = 1024

_SHAPE = "kafka://HOST:PORT[,HOST:PORT]/TOPIC"
_SERVER = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})")
_TOPIC = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")


class BrokerError(Exception):
    """A Kafka address or option is wrong, or Kafka cannot be read. The message is one line and holds no secret."""


@dataclass(frozen=True, slots=True)
class Address:
    """The bootstrap servers and the topic of a `kafka://` address. `{type}` in the topic stands for the event type."""

    servers: tuple[str, ...]
    topic: str

    def topic_for(self, event_type: str) -> str:
        return self.topic.replace("{type}", event_type)

    def __str__(self) -> str:
        return ",".join(self.servers)


@dataclass(frozen=True, slots=True, kw_only=True)
class KafkaOptions:
    """How to connect to Kafka. A CA or a client certificate turns TLS on."""

    tls: bool = False
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    key_password: str | None = field(default=None, repr=False)
    key_password_file: Path | None = None
    sasl_mechanism: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    password_file: Path | None = None
    # Whether a producer puts many events in one message. Readers take both sorts.
    pack: bool = False
    # Before compression. Just under the default limit of a broker.
    max_message_bytes: int = 1_000_000


def is_kafka(target: str) -> bool:
    """Whether a sink or source is meant as a Kafka address. `parse_address` says if it is a sound one."""
    return target.strip().lower().startswith("kafka:")


def parse_address(url: str) -> Address:
    if "@" in url or "?" in url:
        # The address is not echoed: it may hold a password.
        raise BrokerError(f"a Kafka address is {_SHAPE}; credentials and options have settings of their own")
    scheme, _, rest = url.strip().partition("://")
    hosts, _, topic = rest.partition("/")
    if scheme.lower() != "kafka" or not topic:
        raise BrokerError(f"{url!r} is not of the form {_SHAPE}")
    address = Address(tuple(server.strip() for server in hosts.split(",")), topic)
    for server in address.servers:
        match = _SERVER.fullmatch(server)
        if not match or not 0 < int(match[1]) < 65536:
            raise BrokerError(f"{server!r} in {url!r} is not HOST:PORT")
    if not all(_TOPIC.fullmatch(address.topic_for(name)) for name in CLASSES):
        raise BrokerError(f"{topic!r} is not a topic name: use up to 249 letters, digits, '.', '_', '-' and {{type}}")
    return address


def connection_arguments(address: Address, options: KafkaOptions) -> dict[str, Any]:
    """Arguments for any aiokafka client. Reads the files anew, so each connection has the current secrets."""
    tls, sasl = _tls_context(options), _sasl_arguments(options)
    return {
        "bootstrap_servers": list(address.servers),
        "client_id": "cannstream",
        "security_protocol": ("SASL_" if sasl else "") + ("SSL" if tls else "PLAINTEXT"),
        "ssl_context": tls,
        **sasl,
    }


def _tls_context(options: KafkaOptions) -> ssl.SSLContext | None:
    if not options.cert_file and (options.key_file or options.key_password or options.key_password_file):
        raise BrokerError("a Kafka client key needs its certificate (--kafka-cert-file)")
    if not (options.tls or options.ca_file or options.cert_file):
        return None
    try:
        context = ssl.create_default_context(cafile=options.ca_file)
    except OSError as error:
        raise BrokerError(f"cannot load the Kafka CA file {options.ca_file}: {error.strerror}") from None
    if options.cert_file:
        # Given no password at all, OpenSSL would ask for one on the terminal.
        password = _secret("key password", options.key_password, options.key_password_file) or ""
        try:
            context.load_cert_chain(options.cert_file, options.key_file, password)
        except (OSError, ValueError) as error:
            files = f"certificate {options.cert_file} with the key in {options.key_file or 'the same file'}"
            unreadable = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
            cause = error if unreadable else "they are not a PEM pair, or the key password is wrong"
            raise BrokerError(f"cannot load the Kafka client {files}: {cause}") from None
    return context


def _sasl_arguments(options: KafkaOptions) -> dict[str, str]:
    password = _secret("password", options.password, options.password_file)
    if not (options.sasl_mechanism or options.username or password):
        return {}
    mechanism = (options.sasl_mechanism or "").strip().upper()
    if mechanism not in SASL_MECHANISMS:
        raise BrokerError(f"Kafka credentials need --kafka-sasl-mechanism, one of {', '.join(SASL_MECHANISMS)}")
    if not (options.username and password):
        raise BrokerError(
            "Kafka SASL needs --kafka-username, and a password in --kafka-password-file or CANNSTREAM_KAFKA_PASSWORD"
        )
    return {"sasl_mechanism": mechanism, "sasl_plain_username": options.username, "sasl_plain_password": password}


def _secret(name: str, value: str | None, file: Path | None) -> str | None:
    if not file:
        return value
    if value:
        raise BrokerError(f"the Kafka {name} is given both as a value and as a file; give one")
    try:
        return Path(file).read_text("utf-8-sig").strip("\r\n")
    except OSError as error:
        raise BrokerError(f"cannot read the Kafka {name} from {file}: {error.strerror}") from None
    except UnicodeError:
        raise BrokerError(f"the Kafka {name} in {file} is not UTF-8 text") from None
