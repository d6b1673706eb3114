"""Runs one capture's analyzers, and sends what they say."""

import logging
from collections.abc import Callable, Iterable, Mapping

from cannstream.analysis.analyzer import Analyzer, AnalyzerOutput, CaptureFacts
from cannstream.analysis.registry import ANALYZERS
from cannstream.engine.event_writer import EventWriter

log = logging.getLogger(__name__)


class AnalyzerRunner:
    def __init__(self, writer: EventWriter, subject: CaptureFacts, saved: Mapping[str, bytes]) -> None:
        self.subject = subject
        self._writer = writer
        writer.select(subject, saved)
        self._analyzers: dict[str, Analyzer] = {}
        for name, kind in ANALYZERS.items():
            if writer.wants_any(kind.says):
                try:
                    self._analyzers[name] = kind(subject, saved.get(name) or None)
                except Exception:
                    log.warning("the saved state of the %s analysis cannot be used, so it starts afresh", name)
                    self._analyzers[name] = kind(subject, None)
                writer.types |= frozenset(kind.needs)

    def ask(self, question: Callable[[Analyzer], Iterable[AnalyzerOutput]]) -> None:
        """A fault in one analysis must not cost the capture its events."""
        for name, analyzer in list(self._analyzers.items()):
            try:
                said = list(question(analyzer))
            except Exception:
                log.exception("the %s analysis has failed, and is off for capture %s", name, self.subject.capture_id)
                self._writer.totals.capture_errors += 1
                del self._analyzers[name]
            else:
                self._writer.say(said)

    def state(self) -> dict[str, bytes]:
        return {name: analyzer.state() for name, analyzer in self._analyzers.items()} | self._writer.state()
