"""What the branches of each If and Case launch and, with a profile, what they cost."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cannstream.graphs.branches.rules import label
from cannstream.graphs.finding import Finding, Measured
from cannstream.graphs.kinds import BRANCHING, LAUNCHES, WHILES, is_execute_graph, is_launched, subgraphs_of
from cannstream.graphs.model import Graph, Node


@dataclass(slots=True)
class _GraphCost:
    """What one graph launches and what the profile shows of it, with the graphs inside it."""

    launches: int = 0
    # The least that the profile proves. 0 if it shows nothing of the graph.
    runs: int = 0
    device_ns: int | None = None
    # Whether every way through it launches something, so that no run can be missing from a profile.
    always_shows: bool = False

    def add_time(self, device_ns: int | None) -> None:
        if device_ns is not None:
            self.device_ns = (self.device_ns or 0) + device_ns


class _BranchCosts:
    """Adds up the cost of every graph once, and reports it for the branches of any If or Case."""

    def __init__(self, root: Graph, measured: Mapping[str, Measured]) -> None:
        self._lowered, self._measured = is_execute_graph(root), measured
        self._launches: Callable[[Node], bool] = (lambda node: node.type in LAUNCHES) if self._lowered else is_launched
        self._costs: dict[Graph | None, _GraphCost] = {None: _GraphCost()}
        for graph in reversed(list(root.graphs())):
            self._costs[graph] = self._cost_of(graph)

    def _branches(self, node: Node) -> list[Graph | None]:
        if self._lowered:
            return node.subgraphs[1:]
        # An If with one subgraph still has two ways to go.
        return node.subgraphs if node.type == "Case" else [*node.subgraphs, None, None][: max(2, len(node.subgraphs))]

    def _cost_of(self, graph: Graph) -> _GraphCost:
        cost, other_runs = _GraphCost(), 0
        for node in graph.nodes:
            launched = node.type not in BRANCHING and self._launches(node)
            cost.launches += launched
            cost.always_shows |= launched
            if seen := self._measured.get(node.name):
                cost.add_time(seen.device_ns)
                if launched:
                    cost.runs = max(cost.runs, seen.runs)
                else:
                    other_runs = max(other_runs, seen.runs)
            if node.subgraphs:
                for inner in subgraphs_of(node):
                    cost.launches += self._costs[inner].launches
                    cost.add_time(self._costs[inner].device_ns)
                runs, always_shows = self._through(node)
                other_runs = max(other_runs, runs)
                cost.always_shows |= always_shows
        # Several host kernels can share one name in a profile, so a launch is the better count.
        cost.runs = cost.runs or other_runs
        return cost

    def _through(self, node: Node) -> tuple[int, bool]:
        """How often a node with subgraphs ran at least, and whether each run launches something."""
        inner = [self._costs[graph] for graph in node.subgraphs]
        runs = max(each.runs for each in inner)
        if node.type in BRANCHING:
            branches = [self._costs[graph] for graph in self._branches(node)]
            shows = bool(branches) and all(each.always_shows for each in branches)
            return max(runs, sum(each.runs for each in branches)), shows
        if node.type in WHILES or node.type == "For":
            # Any number of turns may be one run, and the body may have none.
            return min(runs, 1), node.type in WHILES and inner[0].always_shows
        return runs, any(each.always_shows for each in inner)

    def findings(self, node: Node) -> Iterator[Finding]:
        graphs = self._branches(node)
        if not any(graphs):
            return
        costs = {label(node, number): self._costs[graph] for number, graph in enumerate(graphs)}
        members = {name: self._members(graph) for name, graph in zip(costs, graphs, strict=True)}
        nodes = (node.name, *(name for names in members.values() for name in names))
        title = f"{node.type} {node.name}"
        # One branch runs each time, so silence from branches that would all show means that the names do not match.
        unmatched = all(each.always_shows and not each.runs for each in costs.values())
        if unmatched or not self._costs[node.graph].runs:
            yield _unmeasured(title, nodes, costs, profiled=bool(self._measured))
            return
        yield _cost(title, nodes, costs)
        if never := [name for name, each in costs.items() if each.always_shows and not each.runs]:
            yield Finding(
                "branch_never_taken",
                f"{title} never took {_listed(never)} while the profile ran.",
                "If other inputs do not take it either, remove the branch: a graph without control flow can be static.",
                (node.name, *(member for name in never for member in members[name])),
                {"branches": [{"branch": name, "launches": costs[name].launches} for name in never]},
            )

    def _members(self, graph: Graph | None) -> list[str]:
        """A nested node stands for what is inside it, which its own finding names."""
        return [node.name for node in graph.nodes if node.subgraphs or self._launches(node)] if graph else []


def cost_findings(root: Graph, measured: Mapping[str, Measured] | None) -> list[Finding]:
    nodes = [node for node in root.all_nodes() if node.type in BRANCHING]
    if not nodes:
        return []
    known = _BranchCosts(root, measured or {})
    return [finding for node in nodes for finding in known.findings(node)]


def _unmeasured(title: str, nodes: tuple[str, ...], costs: dict[str, _GraphCost], *, profiled: bool) -> Finding:
    counts = _listed([f"{name} {each.launches}" for name, each in costs.items()])
    return Finding(
        "branches",
        f"Launches in the branches of {title}: {counts}.",
        "The profile shows nothing of it: it did not run, or the names differ."
        if profiled
        else "Give a profile to see which branches are taken, and what they cost.",
        nodes,
        {"branches": [{"branch": name, "launches": each.launches} for name, each in costs.items()]},
    )


def _cost(title: str, nodes: tuple[str, ...], costs: dict[str, _GraphCost]) -> Finding:
    rows: list[dict[str, Any]] = []
    phrases = []
    for name, each in costs.items():
        runs = each.runs if each.runs or each.always_shows else None
        rows.append({"branch": name, "launches": each.launches, "runs": runs, "device_ns": each.device_ns})
        time = "" if each.device_ns is None else f" in {each.device_ns / 1000:,.1f} us"
        phrases.append(
            f"{name} leaves no trace" if runs is None else f"{name} ran {runs} time{'s' * (runs != 1)}{time}"
        )
    return Finding(
        "branch_cost",
        f"In {title}, {_listed(phrases)}.",
        "Look first at the branch with the most device time.",
        nodes,
        {"branches": rows},
    )


def _listed(phrases: list[str]) -> str:
    return ", ".join(phrases[:6]) + (f" and {len(phrases) - 6} more" if phrases[6:] else "")
