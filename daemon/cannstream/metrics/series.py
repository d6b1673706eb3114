"""Counters whose label values come from a job, which can invent any number of them, of any length."""

from cannstream.metrics.catalog import Spec

OTHER = "other"
MAX_LABEL_LENGTH = 128

Key = tuple[str, ...]


def label_value(text: str) -> str:
    """The text as a label: short, and valid UTF-8 even if it is a file name that was not."""
    text = text[: MAX_LABEL_LENGTH + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= MAX_LABEL_LENGTH else text[: MAX_LABEL_LENGTH - 1] + "…"


class Tally:
    """One capture's series of some counters that share their labels.

    The first `limit` label sets get series. Later ones count under `other` in every label but `kept`, whose values
    are few and our own.
    """

    def __init__(self, *specs: Spec, limit: int, kept: str = "") -> None:
        self.specs = specs
        self.limit = limit
        self.rows: dict[Key, list[float]] = {}
        self._kept = [name == kept for name in specs[0].labels if name != "capture"]

    def add(self, key: Key, *amounts: float) -> None:
        row = self.rows.get(key) or self._row_for(key)
        for at, amount in enumerate(amounts):
            row[at] += amount

    def _row_for(self, key: Key) -> list[float]:
        key = tuple(map(label_value, key))
        if key not in self.rows and len(self.rows) >= self.limit:
            key = tuple(value if kept else OTHER for value, kept in zip(key, self._kept, strict=True))
        return self.rows.setdefault(key, [0.0] * len(self.specs))
