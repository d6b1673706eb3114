"""The findings that an analyzer has emitted."""

from collections.abc import Iterator

from msgspec import Struct

from cannstream.analysis.analyzer import AnalyzerOutput
from cannstream.events.table import Fields

# An open finding is revised when its weight has grown by this factor.
GROWTH = 10


class _Finding(Struct):
    """A finding as it was last emitted."""

    fields: Fields
    weight: int


class FindingTracker(Struct):
    """Emits a finding when it opens or clears, and in between only when it has grown much."""

    entries: dict[str, _Finding] = {}

    def is_open(self, suffix: str) -> bool:
        return suffix in self.entries and self.entries[suffix].fields["state"] == "open"

    def report(self, suffix: str, fields: Fields, weight: int, *, final: bool) -> Iterator[AnalyzerOutput]:
        entry, fields = self.entries.get(suffix), fields | {"state": "open"}
        if entry and self.is_open(suffix) and (fields == entry.fields if final else weight < GROWTH * entry.weight):
            return
        self.entries[suffix] = _Finding(fields, weight)
        yield AnalyzerOutput("finding", suffix, fields, is_revision=entry is not None)

    def clear(self, suffix: str, end_ns: int) -> Iterator[AnalyzerOutput]:
        if self.is_open(suffix):
            entry = self.entries[suffix]
            entry.fields = entry.fields | {"state": "cleared", "end_ns": end_ns}
            yield AnalyzerOutput("finding", suffix, entry.fields, is_revision=True)

    def latest(self) -> list[AnalyzerOutput]:
        return [AnalyzerOutput("finding", suffix, entry.fields, True) for suffix, entry in self.entries.items()]
