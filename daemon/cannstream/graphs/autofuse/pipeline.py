"""The transformations in the compiler's order. They change the graph that they are given."""

from collections.abc import Iterable

from cannstream.graphs.autofuse.backend import replace_group
from cannstream.graphs.autofuse.casts import insert_casts, remove_casts
from cannstream.graphs.autofuse.editing import open_graphs
from cannstream.graphs.autofuse.folding import fold_constants
from cannstream.graphs.autofuse.grouping import group
from cannstream.graphs.autofuse.lowering import ARCHITECTURES
from cannstream.graphs.autofuse.reshapes import repair_reshapes
from cannstream.graphs.autofuse.subexpressions import merge_common_subexpressions
from cannstream.graphs.model import Graph, Node
from cannstream.graphs.names import NameGenerator


def is_single_op(root: Graph) -> bool:
    return bool(root.attrs.get("_single_op_scene"))


def prepare(root: Graph, *, strict: bool = True) -> dict[Node, list[Node]]:
    """Returns the common subexpressions that the graph came with. `strict` is that of `repair_reshapes`."""
    merged = merge_common_subexpressions(root)
    insert_casts(root)
    repair_reshapes(root, strict=strict)
    fold_constants(root)
    merge_common_subexpressions(root)
    return merged


def fuse(root: Graph, *, architecture: int = 2201, passes: Iterable[str] = ()) -> list[Node]:
    """Returns the new AscBackend nodes."""
    limits, names, passes = ARCHITECTURES[architecture], NameGenerator(root), tuple(passes)
    return [
        replace_group(graph, members, names)
        for graph in open_graphs(root)
        for members in group(graph, limits, passes).groups()
    ]


def autofuse(root: Graph, *, enabled: bool = True, architecture: int = 2201, passes: Iterable[str] = ()) -> None:
    if enabled and not is_single_op(root):
        prepare(root)
        fuse(root, architecture=architecture, passes=passes)
        remove_casts(root)
