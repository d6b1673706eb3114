"""The kinds of value that settings take. Each is parsed from text, wherever the text came from."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from cannstream.capture.labels import PathPattern
from cannstream.events.types import WELL_KNOWN
from cannstream.kafka.connection import BrokerError, parse_address
from cannstream.metrics.catalog import check_label_name


def near(name: str, known: Collection[str], prefix: str = "") -> str:
    """The end of a message about an unknown name."""
    matches = difflib.get_close_matches(name[:100], known, 1)
    return f"; did you mean {prefix}{matches[0]}?" if matches else ""


class ValueType(click.ParamType[Any]):
    """Converts text with `parse`, which gives the value or raises `ValueError` with the reason. Refuses blank text."""

    def __init__(self, parse: Callable[[str], Any], name: str, splitter: str | None = None) -> None:
        self.parse, self.name = parse, name
        self.envvar_list_splitter = splitter  # type: ignore[misc]

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            if not value.strip():
                raise ValueError("it is empty")
            return self.parse(value)
        except (ValueError, BrokerError) as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [part for part in rv.split(self.envvar_list_splitter) if part.strip()]


class OneOf(ValueType):
    """Takes one of the choices, in any letter case, and suggests the nearest for anything else."""

    def __init__(self, choices: Sequence[str]) -> None:
        super().__init__(self._parse, "name")
        self._choices = {choice.lower(): choice for choice in choices}

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self._choices.values())

    def _parse(self, text: str) -> Any:
        word = text.strip().lower()
        if word not in self._choices:
            raise ValueError(f"{text!r} is not one of {', '.join(self._choices.values())}{near(word, self._choices)}")
        return self._choices[word]


class Number(ValueType):
    """Takes a number from `least` to `most`, both included."""

    def __init__(self, kind: type[int] | type[float], least: float, most: float) -> None:
        super().__init__(self._parse, "n")
        self._kind, self._least, self._most = kind, least, most

    def _parse(self, text: str) -> float:
        with suppress(ValueError):
            if self._least <= (number := self._kind(text)) <= self._most:
                return number
        noun = "whole number" if self._kind is int else "number"
        raise ValueError(f"{text!r} is not a {noun} from {self._least} to {self._most}")


class Several(ValueType):
    """Takes one or more values of a type, with commas between, and drops repeats."""

    def __init__(self, each: ValueType) -> None:
        super().__init__(self._parse, f"{each.name},...")
        self._each = each

    def _parse(self, text: str) -> tuple[Any, ...]:
        if not (values := dict.fromkeys(self._each.parse(part) for part in text.split(",") if part.strip())):
            raise ValueError("it is empty")
        return tuple(values)


class LabelNames(Several):
    """Takes the names of labels, or the word `none`."""

    def _parse(self, text: str) -> tuple[str, ...]:
        names = () if text.strip().lower() == "none" else super()._parse(text)
        for name in names:
            check_label_name(name)
        return names


@partial(ValueType, name="text")
def plain_text(text: str) -> str:
    return _encodable(text).strip()


@partial(ValueType, name="path", splitter=os.pathsep)
def file_path(text: str) -> Path:
    # No shell expands `~` in a file or a variable.
    return Path(os.path.expanduser(text))


@partial(ValueType, name="key=value", splitter=",")
def label_pair(text: str) -> tuple[str, str]:
    name, equals, value = _encodable(text).partition("=")
    if not equals:
        raise ValueError(f"{text!r} is not KEY=VALUE")
    check_label_name(name.strip())
    return name.strip(), value.strip()


@partial(ValueType, name="pattern", splitter=os.pathsep)
def path_pattern(text: str) -> PathPattern:
    pattern = PathPattern(_encodable(text))
    for name in pattern.names:
        check_label_name(name)
        if name not in WELL_KNOWN and name.lower() in WELL_KNOWN:
            raise ValueError(f"write {{{name.lower()}}}, since letter case matters in a label's name")
    return pattern


class Endpoint(NamedTuple):
    """A host and a port, which print as they would be typed."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@partial(ValueType, name="host:port")
def host_and_port(text: str) -> Endpoint:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*)):([0-9]{1,5})", text.strip(), re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9478 or [::]:9478")
    return Endpoint(match[1] or match[2] or "0.0.0.0", int(match[3]))


@partial(ValueType, name="sink")
def sink_target(text: str) -> str:
    if re.match(r"\s*(kafka:|[\w+.-]+://)", text, re.IGNORECASE):
        parse_address(text)
    return text


def _encodable(text: str) -> str:
    """Text that goes into events has to be UTF-8, and an argument or a variable need not be."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!r} is not UTF-8 text") from None
    return text
