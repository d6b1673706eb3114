"""The kinds of value that settings take. Each is parsed from text, wherever the text came from."""

import difflib
import math
import os
import re
from abc import abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from cannstream.capture.path_pattern import PathPattern
from cannstream.events.labels import WELL_KNOWN
from cannstream.kafka.connection import BrokerError, parse_address
from cannstream.metrics.catalog import check_label_name


def near(name: str, known: Collection[str], prefix: str = "") -> str:
    """The end of a message about an unknown name."""
    matches = difflib.get_close_matches(name[:100], known, 1)
    return f"; did you mean {prefix}{matches[0]}?" if matches else ""


class _Parsed(click.ParamType[Any]):
    @abstractmethod
    def parse(self, text: str) -> Any:
        """The value, or `ValueError` with the reason."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            if not value.strip():
                raise ValueError("it is empty")
            return self.parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [part for part in rv.split(self.envvar_list_splitter) if part.strip()]


class Text(_Parsed):
    name = "text"

    def parse(self, text: str) -> str:
        return _encodable(text).strip()


class FilePath(_Parsed):
    name = "path"
    envvar_list_splitter = os.pathsep

    def parse(self, text: str) -> Path:
        # No shell expands `~` in a file or a variable.
        return Path(os.path.expanduser(text))


class OneOf(_Parsed):
    def __init__(self, choices: Sequence[str]) -> None:
        self._choices = {choice.lower(): choice for choice in choices}
        self.name = "choice"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "|".join(self._choices.values())

    def parse(self, text: str) -> Any:
        word = text.strip().lower()
        if word not in self._choices:
            raise ValueError(f"{text!r} is not one of {', '.join(self._choices.values())}{near(word, self._choices)}")
        return self._choices[word]


class Listed(OneOf):
    """Some of the choices, with commas between."""

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return "NAME,..."

    def parse(self, text: str) -> tuple[str, ...]:
        chosen = tuple(dict.fromkeys(OneOf.parse(self, part) for part in text.split(",") if part.strip()))
        if not chosen:
            raise ValueError("it is empty")
        return chosen


class Number(_Parsed):
    def __init__(self, kind: type[int] | type[float], least: float, most: float) -> None:
        self._kind, self._least, self._most = kind, least, most
        self.name = "n"

    def parse(self, text: str) -> float:
        try:
            number = self._kind(text)
        except ValueError:
            number = math.nan
        if not self._least <= number <= self._most:
            noun = "whole number" if self._kind is int else "number"
            raise ValueError(f"{text!r} is not a {noun} from {self._least} to {self._most}")
        return number


class Several(Listed):
    """Values of one kind, with commas between."""

    def __init__(self, each: _Parsed) -> None:
        self._each, self.name = each, each.name

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"{self.name.upper()},..."

    def parse(self, text: str) -> tuple[Any, ...]:
        if not (values := tuple(self._each.parse(part) for part in text.split(",") if part.strip())):
            raise ValueError("it is empty")
        return values


class Label(_Parsed):
    name = "key=value"
    envvar_list_splitter = ","

    def parse(self, text: str) -> tuple[str, str]:
        name, equals, value = _encodable(text).partition("=")
        if not equals:
            raise ValueError(f"{text!r} is not KEY=VALUE")
        check_label_name(name.strip())
        return name.strip(), value.strip()


class LabelNames(Several):
    def __init__(self) -> None:
        super().__init__(Text())

    def parse(self, text: str) -> tuple[str, ...]:
        names = () if text.strip().lower() == "none" else super().parse(text)
        for name in names:
            check_label_name(name)
        return names


class Pattern(_Parsed):
    name = "pattern"
    envvar_list_splitter = os.pathsep

    def parse(self, text: str) -> PathPattern:
        pattern = PathPattern(_encodable(text))
        for name in pattern.names:
            check_label_name(name)
            if name not in WELL_KNOWN and name.lower() in WELL_KNOWN:
                raise ValueError(f"write {{{name.lower()}}}, since letter case matters in a label's name")
        return pattern


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class HostAndPort(_Parsed):
    name = "host:port"

    def parse(self, text: str) -> Endpoint:
        match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*)):([0-9]{1,5})", text.strip(), re.ASCII)
        if not match or int(match[3]) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9478 or [::]:9478")
        return Endpoint(match[1] or match[2] or "0.0.0.0", int(match[3]))


class SinkTarget(_Parsed):
    name = "sink"

    def parse(self, text: str) -> str:
        if re.match(r"\s*(kafka:|[\w+.-]+://)", text, re.IGNORECASE):
            try:
                parse_address(text)
            except BrokerError as error:
                raise ValueError(str(error)) from None
        return text


def _encodable(text: str) -> str:
    """Text that goes into events has to be UTF-8, and an argument or a variable need not be."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!r} is not UTF-8 text") from None
    return text
