"""Carries fusion out: each group becomes one AscBackend node, whose subgraph holds the members."""

from collections.abc import Iterable

from cannstream.graphs.autofuse.grouping import Grouping, group
from cannstream.graphs.autofuse.lowering import ARCHITECTURES, KIND_OF, PASS_OF, obstacles
from cannstream.graphs.autofuse.preparation import is_beyond_repair, is_single_op, prepare, remove_casts
from cannstream.graphs.kinds import open_graphs
from cannstream.graphs.model import Graph, GraphError, NameGenerator, Node, Port
from support.editing import transfer

MAX_NAME = 140


def obstacles_with(ordered, limits, passes):
    """The advisor's obstacles, and the nodes of each optional pass that is not among `passes`."""
    optional = {node: PASS_OF[node.type] for node in ordered if node.type in PASS_OF}
    off = {node: f"the {name} pass is off" for node, name in optional.items() if name not in passes}
    return off | obstacles(ordered, limits)


def group_with(graph, limits, passes):
    ordered = graph.ordered()
    return Grouping(ordered, obstacles_with(ordered, limits, passes), limits, merge=group(graph, limits).merges)


def fuse(root: Graph, *, architecture: int = 2201, passes: Iterable[str] = ()) -> list[Node]:
    """Returns the new AscBackend nodes."""
    limits, names, passes = ARCHITECTURES[architecture], NameGenerator(root), tuple(passes)
    return [
        replace_group(graph, members, names)
        for graph in open_graphs(root)
        for members in group_with(graph, limits, passes).groups()
    ]


def autofuse(root: Graph, *, enabled: bool = True, architecture: int = 2201, passes: Iterable[str] = ()) -> None:
    if enabled and not is_single_op(root):
        if broken := next(filter(is_beyond_repair, root.all_nodes()), None):
            raise GraphError(f"Reshape {broken.name!r} has no shape input, and its output shape is unknown")
        prepare(root)
        fuse(root, architecture=architecture, passes=passes)
        remove_casts(root)


def replace_group(graph: Graph, members: list[Node], names: NameGenerator) -> Node:
    kind = next((kind for node in members if (kind := KIND_OF[node.type]) not in ("elementwise", "view")), "pointwise")
    name = "_".join([names.fresh(f"autofuse_{kind}"), *(node.type for node in members)])[:MAX_NAME]
    fused = Node(name, "AscBackend", attrs={"_datadump_original_op_names": tuple(node.name for node in members)})
    body, inside = Graph(f"{name}_body"), set(members)
    graph.add(fused).add_subgraph(body)
    feeds: dict[Port, Port] = {}
    results: dict[Port, Port] = {}
    for node in members:
        for slot, port in enumerate(node.inputs):
            if port and port.node not in inside:
                if port not in feeds:
                    attrs = {"_parent_node_index": fused.add_input(port)}
                    fused.input_tensors.append(port.tensor)
                    data = Node(names.fresh("fused_input"), "Data", output_tensors=[port.tensor], attrs=attrs)
                    feeds[port] = Port(body.add(data))
                node.set_input(slot, feeds[port])
        for (user, slot), result in node.uses().items():
            if user not in inside:
                user.set_input(slot, results.setdefault(result, Port(fused, len(results))))
        _hand_over_controls(node, fused, inside)
        transfer(node, body)
    fused.output_tensors = [port.tensor for port in results]
    body.add(Node(names.fresh("fused_output"), "NetOutput", results, input_tensors=fused.output_tensors))
    return fused


def _hand_over_controls(node: Node, fused: Node, inside: set[Node]) -> None:
    for before in node.controls:
        if before not in inside:
            node.remove_control(before)
            fused.add_control(before)
    for after in node.followers:
        if after not in inside:
            after.remove_control(node)
            after.add_control(fused)
