"""What a reader must know of a dump before trusting the fusion groups found in it."""

from cannstream.graphs.autofuse.editing import FUSED
from cannstream.graphs.autofuse.reshapes import is_beyond_repair
from cannstream.graphs.model import Graph, Node

_DEVICE_LAYOUTS = ("NC1HWC0", "NDC1HWC0", "C1HWNCoC0", "FRACTAL_")


def caveats(root: Graph) -> dict[str, str]:
    """A sentence for each that applies."""
    nodes, found = list(root.all_nodes()), {}
    if any(node.type in FUSED for node in nodes):
        found["already_fused"] = "Autofuse has already run on this graph, and may have refused what it left."
    elif sign := _sign_of_later_stage(nodes):
        found["later_stage"] = (
            f"This dump is from a later stage than autofuse's input ({sign}); AfterPrecisionRefine shows what it sees."
        )
    if broken := next(filter(is_beyond_repair, nodes), None):
        found["unknown_reshape"] = (
            f"Reshape {broken.name} has no shape input and an unknown output shape, which autofuse rejects: "
            "turning it on may fail the compilation."
        )
    return found


def _sign_of_later_stage(nodes: list[Node]) -> str | None:
    if any(key.startswith("tvm_magic") or key.endswith("_kernelname") for node in nodes for key in node.attrs):
        return "its kernels are compiled"
    if any(tensor.layout.startswith(_DEVICE_LAYOUTS) for node in nodes for tensor in node.output_tensors):
        return "device formats are chosen"
    if any(node.type == "PlaceHolder" and "parentOpType" in node.attrs for node in nodes):
        return "it is one partition"
    return None
