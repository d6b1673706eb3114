"""The parent's metrics and health checks, which speak for every worker."""

import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from cannstream.metrics import catalog
from cannstream.metrics.health import Health
from cannstream.metrics.merge import Merger
from cannstream.service.worker_pool import WorkerPool
from cannstream.time_source import SYSTEM_TIME

SILENT_SECONDS = 5.0
_SCRAPE_SECONDS = 3.0


class PoolHealth(Health):
    """Says that the daemon is alive, or ready, only if every worker is."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._time = pool, SYSTEM_TIME
        self._started = self._time.monotonic()

    def why_not_ready(self) -> list[str]:
        reasons = self.why_not_alive()
        if self._pool.stopped_at is not None:
            reasons.append("stopping")
        for number, report in enumerate(self._pool.reports):
            reasons += report.health_state.problems.values()
            if report.sink_problem is not None:
                reasons.append(report.sink_problem)
            if (silence := self._time.monotonic() - report.sent_at) >= SILENT_SECONDS:
                reasons.append(f"worker {number} has not been heard from for {silence:.0f} s")
        return list(dict.fromkeys(reasons))

    def _last_turns(self) -> dict[str, float | None]:
        reports = enumerate(self._pool.reports)
        return {f"the main loop of worker {number}": report.health_state.last_turn for number, report in reports}


class PoolMetrics(Collector):
    """Answers a scrape with the sum of the workers' metrics, and waits only briefly for a worker that hangs."""

    def __init__(self, lines: Sequence[Connection], health: Health, labels: dict[str, str]) -> None:
        self._lines, self._health, self._labels = lines, health, labels
        self._lock = threading.Lock()
        self._merger = Merger()
        self._process = ProcessCollector(registry=None)
        # A worker that does not answer keeps its last figures, so that no counter falls.
        self._latest: list[list[Metric]] = [[] for _ in lines]
        self._awaited = [False] * len(lines)
        self._answered = threading.Condition()
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def receive(self, number: int) -> None:
        """Takes in one worker's answers. It has a thread, since a worker can hang in the middle of one."""
        while True:
            families = self._lines[number].recv()
            with self._answered:
                self._latest[number], self._awaited[number] = families, False
                self._answered.notify_all()

    def collect(self) -> Iterator[Metric]:
        with self._lock, self._answered:
            asked = [number for number, awaited in enumerate(self._awaited) if not awaited]
            for number in asked:
                self._awaited[number] = True
                self._lines[number].send(())
            self._answered.wait_for(lambda: not any(self._awaited[number] for number in asked), _SCRAPE_SECONDS)
            families = self._merger.merge([*self._latest, self._own()])
        return iter(families)

    def _own(self) -> Iterator[Metric]:
        health = self._health
        for spec, value in ((catalog.READY, not health.why_not_ready()), (catalog.TURN_AGE, health.turn_age())):
            family = Metric(spec.name, spec.help, spec.type)
            family.add_sample(spec.name, self._labels, value)
            yield family
        for family in self._process.collect():
            for sample in family.samples:
                sample.labels.update(self._labels)
            yield family
