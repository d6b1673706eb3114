"""What users can rely on, as short facts. Adding to the product adds facts, and changes none."""

import dataclasses
import inspect
import json
import re
import subprocess
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import click
import msgspec
import yaml
from prometheus_client.parser import text_string_to_metric_families

import cannstream
from cannstream import cli
from release.job import write_job
from support import command
from support.daemon import Daemon

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "0.1.0"
# Lists to which a later release may add.
OPEN_DEFAULTS = ("--types", "--labels-file-keys")


def released(part):
    """A stored line is `subject, subject: fact; fact`, and each of its facts holds for each of its subjects."""
    for section in (STORED / "surface.txt").read_text().split("\n\n"):
        title, *lines = section.splitlines()
        for line in lines if title == f"[{part}]" else ():
            subjects, _, facts = line.partition(": ")
            yield from (f"{subject} {fact}" for subject in subjects.split(", ") for fact in facts.split("; "))


def commands(folder):
    (group,) = {each for each in vars(cli).values() if isinstance(each, click.Group)}
    root = click.Context(group, **group.context_settings)
    before = list(released("commands"))
    for name, each in {"cannstream": group, **group.commands}.items():
        context = root if each is group else click.Context(each, root)
        yield f"{name} requires {sorted(_name(param) for param in each.params if param.required)}"
        arguments = [param for param in each.params if isinstance(param, click.Argument)]
        for param in each.get_params(context):
            if param in arguments:
                subject = f"{name} argument {arguments.index(param) + 1}"
                yield f"{subject} takes {'any number of values' if param.nargs < 0 else 'a value'}"
                yield f"{subject} defaults to {json.dumps(param.to_info_dict()['default'], default=str)}"
            else:
                subject = f"{name} {_name(param)}"
                yield from (f"{subject} {fact}" for fact in _option(param, context, folder))
            said = f"{subject} accepts "
            known = [line.removeprefix(said) for line in before if line.startswith(said)]
            yield from (said + word for word in _accepted(param, context, known))


def _name(param):
    return max(param.opts, key=len) if isinstance(param, click.Option) else "an argument"


def _option(option, context, folder):
    yield "takes no value" if option.is_flag else "takes a value"
    yield from (f"is also {flag}" for flag in sorted({*option.opts, *option.secondary_opts} - {_name(option)}))
    if option.multiple:
        yield "repeats"
    default = option.to_info_dict()["default"]
    if callable(default):
        # The one that depends on who runs it. A test of its own pins it.
        yield "has a computed default"
    elif _name(option) in OPEN_DEFAULTS and default:
        yield from (f"has {item} in its default" for item in default.split(","))
    else:
        yield f"defaults to {json.dumps(default, default=str)}"
    if option.envvar:
        yield f"is the variable {option.envvar}"
        if option.multiple:
            yield f"is split at {option.type.envvar_list_splitter!r} in its variable"
    key = _name(option).removeprefix("--").replace("-", "_")
    if _is_read_from_file(option, context, key, folder / "settings.toml"):
        yield f"is the key {key}"


def _is_read_from_file(option, context, key, path):
    config = next((param for param in context.command.params if "--config" in param.opts), None)
    if not config:
        return False
    path.write_text(f'{key} = "1"')
    fresh = click.Context(context.command, context.parent)
    try:
        config.handle_parse_result(fresh, {config.name: str(path)}, [])
        return option.consume_value(fresh, {})[1] is click.core.ParameterSource.DEFAULT_MAP
    except click.UsageError:
        return False


def _accepted(param, context, known):
    """Choices and limits: the values that a refusal names, and those known from the release, if they are taken."""

    def refusal(text):
        try:
            param.type.convert(text, param, context)
        except click.BadParameter as error:
            return error.message
        return ""

    if getattr(param, "is_flag", False) or not refusal("any_text"):
        return []
    named = re.findall(r"[\w.:-]*\w", refusal("?"))
    return [word for word in dict.fromkeys([*named, *known]) if not refusal(word)]


def run(folder):
    daemon = Daemon(folder)

    def count_the_orphan(step):
        # Orphans are counted only while the capture is open.
        if step == 39:
            daemon.start()
            daemon.eventually(lambda: _assert_counted(daemon, "orphan_records_total"), seconds=20, pause=0.1)

    try:
        write_job(daemon.watched, count_the_orphan, steps=40)
        yield from _served(daemon.url)
    finally:
        daemon.kill()


def _assert_counted(daemon, name):
    assert daemon.metric(name), f"cannstream_{name} is missing"


def cluster(folder):
    # Ranks that disagree, so that a finding is open.
    for rank in (0, 1):
        write_job(folder, rank=rank, odd_step=50 if rank else None)
    events = command.cannstream("replay", folder, "--types", "hccl_op").stdout
    with command.started("cluster", "--listen", "127.0.0.1:0", stdin=subprocess.PIPE) as process:
        url = command.metrics_url(process).removesuffix("/metrics")
        process.stdin.write(events)
        process.stdin.flush()
        command.wait_for(lambda: "cannstream_cluster_findings{" in _get(url + "/metrics")[1], seconds=20)
        yield from _served(url)


def _get(url):
    try:
        answer = urlopen(url, timeout=30)
    except HTTPError as error:
        answer = error
    with answer:
        return answer.status, answer.read().decode()


def _served(url):
    for route in ("/metrics", "/healthz", "/readyz"):
        yield f"GET {route} answers {_get(url + route)[0]}"
    for family in text_string_to_metric_families(_get(url + "/metrics")[1]):
        name = family.name + "_total" * (family.type == "counter")
        yield f"{name} is a {family.type}"
        labels = {label for sample in family.samples for label in sample.labels}
        yield from (f"{name} has the label {label}" for label in sorted(labels))
        bounds = dict.fromkeys(sample.labels["le"] for sample in family.samples if "le" in sample.labels)
        yield from (f"{name} has the bucket {bound}" for bound in bounds)


def helm(folder):
    chart = ROOT / "helm" / "cannstream"
    yield from _defaults("", yaml.safe_load((chart / "values.yaml").read_text()))
    schema = json.loads((chart / "values.schema.json").read_text())
    yield from _allowed("", schema, schema)


def _defaults(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _defaults(f"{path}.{key}", inner)
    else:
        yield f"{path} defaults to {json.dumps(value)}"


def _allowed(path, schema, root):
    """The chart refuses keys that its schema lacks, and many have no default."""
    schema = _resolved(schema, root)
    yield from (f"{path} accepts {json.dumps(choice)}" for choice in schema.get("enum", ()))
    if "items" in schema:
        yield from _allowed(f"{path}[]", schema["items"], root)
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key} may be set"
        yield from _allowed(f"{path}.{key}", inner, root)


def _resolved(schema, root):
    if "$ref" not in schema:
        return schema
    target = root
    for part in schema["$ref"].split("/")[1:]:
        target = target[part]
    return _resolved(target, root) | {key: value for key, value in schema.items() if key != "$ref"}


def events(folder):
    for path in sorted((ROOT / "schemas").glob("*.schema.json")):
        schema = json.loads(path.read_text())
        name = path.name.removesuffix(".schema.json")
        yield from _shape(name, schema, schema)
        yield from (f"{name}.{key} is there unless retracted" for key in schema.get("else", {}).get("required", ()))


def _shape(path, schema, root):
    schema = _resolved(schema, root)
    yield f"{path} is {schema.get('type')}" + (f" {json.dumps(schema['const'])}" if "const" in schema else "")
    yield from (f"{path}.{key} is always there" for key in schema.get("required", ()))
    for key, inner in schema.get("properties", {}).items():
        yield from _shape(f"{path}.{key}", inner, root)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict) and schema[key]:
            yield from _shape(f"{path}[]", schema[key], root)


def python(folder):
    exported = {name: getattr(cannstream, name) for name in cannstream.__all__}
    bases = exported | {"Exception": Exception, "UserWarning": UserWarning}
    for name, value in exported.items():
        yield f"{name} is exported"
        if inspect.isclass(value):
            kinds = [base for base, kind in bases.items() if inspect.isclass(kind) and issubclass(value, kind)]
            yield from (f"{name} is a kind of {base}" for base in kinds if base != name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            yield from _signature(name, value)
        elif inspect.isclass(value) and issubclass(value, msgspec.Struct):
            for field in msgspec.structs.fields(value):
                default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
                yield f"{name}.{field.name} " + ("is always set" if field.required else f"defaults to {default!r}")


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{name} requires {[each.name for each in parameters if each.default is each.empty]}"
    for place, each in enumerate(parameters, 1):
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} in place {place}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by name"
        if each.default is not each.empty:
            yield f"{name} takes {each.default!r} for a missing {each.name}"


PARTS = {part.__name__: part for part in (commands, run, cluster, helm, events, python)}
