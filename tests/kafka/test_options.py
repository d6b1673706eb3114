import random

import pytest

from cannstream.kafka.connection import Address, BrokerError, KafkaOptions, connection_arguments, parse_address

ADDRESS = Address(("127.0.0.1:1",), "t")
LOGIN = {"sasl_mechanism": "plain", "username": "alice"}


def test_an_address_as_people_type_it():
    address = parse_address(" Kafka://a.example:9092, [::1]:9093/cann.{type} ")
    assert address.servers == ("a.example:9092", "[::1]:9093")
    assert address.topic_for("task") == "cann.task"


@pytest.mark.parametrize(
    "rest", ["", "a:1", "a:1/", "a/t", "a:0/t", "a:65536/t", "a:1,/t", ":1/t", "a:1/t/u", "a:1/{node}", "a:1/.."]
)
def test_a_bad_address_is_refused(rest):
    with pytest.raises(BrokerError):
        parse_address(f"kafka://{rest}")


def test_a_mangled_address_parses_or_gets_one_line():
    rng, parsed = random.Random(2), 0
    for _ in range(5000):
        url = list("kafka://a:1,[::1]:2/t.{type}")
        for _ in range(rng.randint(1, 3)):
            url[rng.randrange(len(url))] = rng.choice(["", *"a9:,/[]{}@\n\0 é"])
        try:
            parsed += bool(parse_address("".join(url)).servers)
        except BrokerError as error:
            assert "\n" not in str(error)
    assert 0 < parsed < 5000


def test_secrets_are_in_no_repr_or_message():
    assert "hunter2" not in repr(KafkaOptions(password="hunter2", key_password="hunter2"))
    with pytest.raises(BrokerError) as raised:
        parse_address("kafka://alice:hunter2@a:1/t")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("saved", [b"pass word", b"pass word\n", b"pass word\r\n\r\n", b"\xef\xbb\xbfpass word\n"])
def test_a_password_file_however_it_was_saved(tmp_path, saved):
    (tmp_path / "password").write_bytes(saved)
    arguments = connection_arguments(ADDRESS, KafkaOptions(**LOGIN, password_file=tmp_path / "password"))
    assert (arguments["security_protocol"], arguments["sasl_plain_password"]) == ("SASL_PLAINTEXT", "pass word")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"username": "alice", "password": "x"}, "sasl-mechanism"),
        (LOGIN, "a password"),
        (LOGIN | {"password": "x", "password_file": "absent"}, "give one"),
        (LOGIN | {"password_file": "absent"}, "absent: No such file"),
        ({"ca_file": "absent"}, "absent: No such file"),
        ({"cert_file": "absent"}, "No such file"),
        ({"cert_file": __file__}, "not a PEM pair"),
        ({"key_file": "key"}, "needs its certificate"),
    ],
)
def test_wrong_options_name_their_cause(options, words):
    with pytest.raises(BrokerError, match=words):
        connection_arguments(ADDRESS, KafkaOptions(**options))
