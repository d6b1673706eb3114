"""What an analyzer has said of each finding, so that it speaks again only when there is news."""

from collections.abc import Iterator

from msgspec import Struct

from cannstream.analysis.analyzer import AnalyzerOutput
from cannstream.events.table import Fields

# An open finding is revised when its weight has grown by this factor.
GROWTH = 10


class Entry(Struct):
    fields: Fields
    weight: int


class FindingTracker(Struct):
    entries: dict[str, Entry] = {}

    def is_open(self, suffix: str) -> bool:
        return suffix in self.entries and self.entries[suffix].fields["state"] == "open"

    def uphold(self, suffix: str, fields: Fields, weight: int, *, final: bool) -> Iterator[AnalyzerOutput]:
        entry, fields = self.entries.get(suffix), fields | {"state": "open"}
        if entry and self.is_open(suffix) and (fields == entry.fields if final else weight < GROWTH * entry.weight):
            return
        self.entries[suffix] = Entry(fields, weight)
        yield AnalyzerOutput("finding", suffix, fields, is_revision=entry is not None)

    def clear(self, suffix: str, end_ns: int) -> Iterator[AnalyzerOutput]:
        if self.is_open(suffix):
            entry = self.entries[suffix]
            entry.fields = entry.fields | {"state": "cleared", "end_ns": end_ns}
            yield AnalyzerOutput("finding", suffix, entry.fields, is_revision=True)

    def still_open(self) -> list[AnalyzerOutput]:
        """For a daemon that has restarted, whose metrics know of none."""
        return [
            AnalyzerOutput("finding", name, entry.fields, True)
            for name, entry in self.entries.items()
            if self.is_open(name)
        ]
