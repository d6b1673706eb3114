"""What a finding could save by a profile's figures, and the order of findings."""

from collections.abc import Iterable
from dataclasses import dataclass

from cannstream.graphs.finding import Finding
from cannstream.graphs.join import Join


@dataclass(frozen=True, slots=True)
class Price:
    """What a finding's nodes cost in the whole profile, on one device. Times are None without device times."""

    matched_nodes: int
    runs: int
    measured_ns: int | None
    # A ceiling.
    saved_ns: int | None
    # Operators outside the finding that were fused with its own, so that their time is in both figures.
    shared_with: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class PricedFinding:
    """A finding and its price, which is None without a profile, or if the profile has none of its nodes."""

    finding: Finding
    price: Price | None


def ranked(findings: Iterable[Finding], join: Join | None) -> list[PricedFinding]:
    priced = [PricedFinding(finding, _price(finding, join) if join else None) for finding in findings]
    return sorted(priced, key=_worth, reverse=True)


def _price(finding: Finding, join: Join) -> Price | None:
    nodes = set(finding.nodes)
    runs = [count for node in nodes if (count := join.runs(node)) is not None]
    if not runs:
        return None
    names = {name for node in nodes for name in join.operators_of.get(node, ())}
    measured_ns = saved_ns = None
    if join.is_timed and names:
        times = [join.operators[name].device_ns or 0 for name in names]
        measured_ns = sum(times)
        saved_ns = {"all": measured_ns, "all_but_longest": measured_ns - max(times), "nothing": 0}[finding.saves]
    return Price(len(runs), max(runs), measured_ns, saved_ns, tuple(join.sharers(nodes)))


def _worth(priced: PricedFinding) -> tuple[int, ...]:
    finding, price = priced.finding, priced.price or Price(0, 0, None, None, ())
    savings = price.saved_ns or 0, finding.launches * price.runs, finding.launches, finding.bytes
    # That there is nothing to gain comes after anything that names operators.
    return *savings, price.measured_ns or 0, bool(finding.nodes)
