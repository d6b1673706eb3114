"""Puts names to the numbers in records, and notes those that have not arrived."""

from collections.abc import Mapping
from typing import NamedTuple

from cannstream.capture.names import NameKey, Names
from cannstream.capture.records import ACL, LEVEL_NAMES, MODEL, NO_ID, NODE
from cannstream.events.table import Fields, Slot


class Span(NamedTuple):
    level: int
    type: int
    item: int


class Namer:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.missing: set[NameKey] = set()
        self.text_size = 0

    def text(self, name_id: int) -> str:
        return self._lookup(name_id, name_id)

    def type_name(self, level: int, number: int) -> str:
        return self._lookup((level, number), number)

    def span_type(self, span: Span) -> str:
        return self.type_name(span.level, span.type)

    def is_step_mark(self, span: Span) -> bool:
        return span.level == NODE and self.span_type(span) == "step_info"

    def span_name(self, span: Span) -> str:
        by_type = span.level in (ACL, MODEL) or span.item == 0 or self.is_step_mark(span)
        return self.span_type(span) if by_type else self.text(span.item)

    def span(self, span: Span, prefix: str = "") -> Fields:
        times = {name: Slot(prefix + name) for name in ("begin_ns", "end_ns")}
        return {"level": level_name(span.level), "name": self.span_name(span), **times}

    def _lookup(self, key: NameKey, number: int) -> str:
        name = self._names.get(key)
        if name is None:
            self.missing.add(key)
            return str(number)
        self.text_size += len(name)
        return name


def level_name(level: int) -> str:
    return LEVEL_NAMES.get(level) or str(level)


def known(number: int) -> int | None:
    return None if number == NO_ID else number


def enum_name(table: Mapping[int, str], number: int) -> str | None:
    return table.get(number) or (None if number == NO_ID else str(number))
