"""Runs one capture's analysts, and sends what they say."""

import logging
from collections.abc import Callable, Iterable, Mapping

from cannstream.analysis.analyzer import Analyst, Said, Subject
from cannstream.analysis.registry import ANALYSTS
from cannstream.engine.event_writer import Outlet

log = logging.getLogger(__name__)


class Panel:
    def __init__(self, outlet: Outlet, subject: Subject, saved: Mapping[str, bytes]) -> None:
        self.subject = subject
        self._outlet = outlet
        outlet.select(subject, saved)
        self._analysts: dict[str, Analyst] = {}
        for name, kind in ANALYSTS.items():
            if outlet.wants_any(kind.says):
                try:
                    self._analysts[name] = kind(subject, saved.get(name) or None)
                except Exception:
                    log.warning("the saved state of the %s analysis cannot be used, so it starts afresh", name)
                    self._analysts[name] = kind(subject, None)
                outlet.types |= frozenset(kind.needs)

    def ask(self, question: Callable[[Analyst], Iterable[Said]]) -> None:
        """A fault in one analysis must not cost the capture its events."""
        for name, analyst in list(self._analysts.items()):
            try:
                said = list(question(analyst))
            except Exception:
                log.exception("the %s analysis has failed, and is off for capture %s", name, self.subject.capture_id)
                self._outlet.totals.capture_errors += 1
                del self._analysts[name]
            else:
                self._outlet.say(said)

    def state(self) -> dict[str, bytes]:
        return {name: analyst.state() for name, analyst in self._analysts.items()} | self._outlet.state()
