"""Only kafka/internals.py may depend on what aiokafka keeps private."""

import ast
import inspect
import re
import tomllib
from pathlib import Path

import aiokafka
import pytest

import cannstream

SOURCE = Path(cannstream.__file__).parent


def underscored(text):
    return set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", text))


PRIVATE = set().union(*(underscored(path.read_text()) for path in Path(aiokafka.__file__).parent.rglob("*.py")))
PUBLIC = {*aiokafka.__all__, "errors"}


def private_uses(text):
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(names=names):
                yield from (name.name for name in names if re.match(r"aiokafka\.(?!errors$)", name.name))
            case ast.ImportFrom(module="aiokafka", names=names):
                yield from (name.name for name in names if name.name not in PUBLIC)
            case ast.ImportFrom(module=str(module)) if re.match(r"aiokafka\.(?!errors$)", module):
                yield module
            case ast.Attribute(value=ast.Name("aiokafka"), attr=name) if name not in PUBLIC:
                yield name
            case ast.Attribute(value=owner, attr=name) if name in PRIVATE and ast.unparse(owner) != "self":
                yield name
            case ast.Call(func=ast.Name("getattr" | "setattr"), args=[_, ast.Constant(name), *_]) if name in PRIVATE:
                yield name
            case ast.ClassDef(bases=bases):
                for base in {ast.unparse(base).removeprefix("aiokafka.") for base in bases} & PUBLIC:
                    yield from underscored(ast.unparse(node)) & underscored(inspect.getsource(getattr(aiokafka, base)))


def test_one_module_has_every_use_of_aiokafkas_private_names():
    uses = {str(path.relative_to(SOURCE)): list(private_uses(path.read_text())) for path in SOURCE.rglob("*.py")}
    assert uses.pop("kafka/internals.py")
    assert {name: found for name, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("import aiokafka.conn", ["aiokafka.conn"]),
        ("from aiokafka import conn, errors, TopicPartition", ["conn"]),
        ("from aiokafka.record.util import calc_crc32c", ["aiokafka.record.util"]),
        ("aiokafka.conn.create_conn()", ["conn"]),
        ("self._consumer._coordinator", ["_coordinator"]),
        ("getattr(consumer, '_client')", ["_client"]),
        ("class Own(AIOKafkaConsumer):\n def f(self): self._fetcher, self._own", ["_fetcher"]),
        ("class Own:\n def f(self): self._client.close()", []),
    ],
)
def test_each_kind_of_use_is_seen(text, found):
    assert list(private_uses(text)) == found


def test_aiokafka_is_held_to_the_minor_version_that_is_tested():
    major, minor = map(int, aiokafka.__version__.split(".")[:2])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert f"aiokafka[zstd]>={major}.{minor},<{major}.{minor + 1}" in project["dependencies"]
