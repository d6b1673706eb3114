import asyncio
import logging

import pytest

from cannstream.kafka.connection import BrokerError
from cannstream.sinks import kafka as kafka_module
from support.certificates import make_certificates
from support.kafka import Broker
from support.kafka_sink import chunk_of, deliver, make_events, read_all, started, until_problem

PASSWORD = "correct-horse"
KEY_PASSWORD = "battery-staple"
SESSION_SECONDS = 2


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder with a CA, and the broker's and a client's keys and certificates."""
    return make_certificates(tmp_path_factory.mktemp("pem"), KEY_PASSWORD)


@pytest.fixture(scope="module")
def secure(kafka_available, pem, tmp_path_factory):
    modules = "org.apache.kafka.common.security"
    users = f'user_alice="{PASSWORD}" user_guest="{PASSWORD}"'
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": pem / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": pem / "ca.crt",
        "listener.name.mutual.ssl.client.auth": "required",
        "listener.name.login.sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.login.plain.sasl.jaas.config": f"{modules}.plain.PlainLoginModule required {users};",
        "listener.name.login.scram-sha-256.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        "listener.name.login.scram-sha-512.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        "listener.name.brief.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.brief.plain.sasl.jaas.config": f"{modules}.plain.PlainLoginModule required {users};",
        "listener.name.brief.plain.connections.max.reauth.ms": SESSION_SECONDS * 1000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:alice;User:CN=client",
    }
    listeners = {"TLS": "SSL", "MUTUAL": "SSL", "LOGIN": "SASL_SSL", "BRIEF": "SASL_PLAINTEXT"}
    scram = [f"--add-scram=SCRAM-SHA-{bits}=[name=alice,password={PASSWORD}]" for bits in (256, 512)]
    folder = tmp_path_factory.mktemp("secure")
    with Broker(folder, settings=settings, listeners=listeners, format_arguments=scram) as broker:
        yield broker


@pytest.fixture
def trust(pem):
    return {"ca_file": pem / "ca.crt"}


def login(mechanism="PLAIN", username="alice", password=PASSWORD):
    return {"sasl_mechanism": mechanism, "username": username, "password": password}


def round_trip(url, **options):
    deliver(url, [chunk_of(make_events(50))], **options)
    return read_all(url, **options)


def test_tls(secure, trust):
    assert round_trip(secure.url(secure.create_topic(), "TLS"), **trust) == make_events(50)


def test_mutual_tls_with_an_encrypted_key(secure, pem, trust):
    url = secure.url(secure.create_topic(), "MUTUAL")
    client = trust | {"cert_file": pem / "client.crt", "key_file": pem / "client.key"}
    assert round_trip(url, **client, key_password=KEY_PASSWORD) == make_events(50)
    for wrong in (None, "wrong"):
        with pytest.raises(BrokerError, match="key password is wrong"):
            read_all(url, **client, key_password=wrong)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_sasl_keeps_the_password_out_of_a_debug_log(secure, trust, caplog, mechanism):
    url = secure.url(secure.create_topic(), "LOGIN")
    caplog.set_level(logging.DEBUG, "aiokafka.conn")
    assert round_trip(url, **trust, **login(mechanism)) == make_events(50)
    assert "SaslHandShakeRequest" in caplog.text
    assert PASSWORD not in caplog.text
    with pytest.raises(BrokerError, match="credentials were refused"):
        read_all(url, **trust, **login(mechanism, password="wrong"))


@pytest.mark.parametrize(
    ("listener", "trusted", "options", "words"),
    [
        ("TLS", False, {"tls": True}, "certificate is not trusted"),
        ("TLS", False, {}, "other TLS or SASL settings"),
        ("MUTUAL", True, {}, "TLS"),
        ("LOGIN", True, {}, "other TLS or SASL settings"),
        ("TLS", True, login(), "does not take SASL"),
        ("BRIEF", False, login("SCRAM-SHA-256"), "does not offer this SASL mechanism"),
        ("LOGIN", True, login(username="guest"), "may not write to topic"),
    ],
)
def test_a_mismatch_is_named(secure, trust, listener, trusted, options, words):
    async def run():
        async with started(secure.url("events", listener), **options, **(trust if trusted else {})) as sink:
            sink.send(chunk_of(make_events(1)))
            await until_problem(sink, words)
            assert sink.acknowledged == 0

    asyncio.run(run())


def test_refused_credentials_lose_nothing_and_a_corrected_file_is_picked_up(secure, trust, tmp_path):
    topic, file = secure.create_topic(), tmp_path / "password"
    file.write_text("revoked\n")

    async def run():
        options = trust | login("SCRAM-SHA-512", password=None)
        async with started(secure.url(topic, "LOGIN"), **options, password_file=file) as sink:
            sink.send(chunk_of(make_events(50)))
            await until_problem(sink, "credentials were refused")
            file.write_text(f"{PASSWORD}\n")
            await sink.flush()
            await until_problem(sink, None)

    asyncio.run(run())
    assert read_all(secure.url(topic)) == make_events(50)


def test_the_end_of_a_sasl_session_is_no_fault(secure, monkeypatch):
    monkeypatch.setattr(kafka_module, "IDLE_CHECK_SECONDS", 0.5)
    topic = secure.create_topic()

    async def run():
        async with started(secure.url(topic, "BRIEF"), **login()) as sink:
            for event in make_events(25):
                sink.send(chunk_of([event]))
                await asyncio.sleep(SESSION_SECONDS / 20)
            await asyncio.sleep(SESSION_SECONDS * 1.5)
            await sink.flush()
            assert (sink.stats.failures, sink.stats.problem) == (0, None)

    asyncio.run(run())
    assert read_all(secure.url(topic)) == make_events(25)
