"""What constant motion would do to an execute graph, as findings."""

from collections import Counter

from cannstream.events.text import counted
from cannstream.graphs.finding import Finding
from cannstream.graphs.kinds import CONSTANTS, LAUNCHES
from cannstream.graphs.model import Graph
from cannstream.graphs.motion.selection import PinnedKernel, Reason, Selection, select

_BEFORE_THE_PASS = ("ExeGraphBeforeOptimize", "AfterZeroCopy")
_REASONS: dict[Reason, tuple[str, str]] = {
    "control_edge": ("a control edge from a node that stays", "Remove the dependency if the order does not matter."),
    "output": ("feeding an output of the graph", "Return a stored constant in place of computing it."),
    "guarder": ("a guarder that cannot leave Main", "The value must be made wherever it is released."),
    "allocator": ("an allocator with no twin in Init", "Only the main stream's allocators are paired with Init's."),
    "input": ("a constant input that itself stays", "It can follow if the node that pins it moves."),
    "subgraphs": ("having subgraphs", "Resolve constant control flow before the graph is exported."),
    "allocation": ("allocating memory", "Nothing to do: memory is allocated anew in each run."),
}


def findings(root: Graph, stage: str | None) -> list[Finding]:
    motion = select(root)
    stays = {reason: [stay for stay in motion.stays if stay.reason == reason] for reason in _REASONS}
    moved = [_moved(motion, stage)] if motion.to_init else []
    return moved + [_stayed(reason, group) for reason, group in stays.items() if group]


def _moved(motion: Selection, stage: str | None) -> Finding:
    kernels = [node for node in motion.to_init if node.type not in CONSTANTS]
    constants = len(motion.to_init) - len(kernels)
    advice = (
        "Nothing to do: the compiler makes this move itself after this stage."
        if stage in _BEFORE_THE_PASS
        else "The compiler makes this move itself. What is still in Main at ExecuteGraphAfterSplit runs every time."
    )
    return Finding(
        "constant_motion",
        f"{counted(len(kernels), 'kernel')} and {counted(constants, 'constant')} can move from Main to Init, "
        f"and {counted(len(motion.to_deinit), 'guarder')} to DeInit.",
        advice,
        tuple(node.name for node in kernels or motion.to_init),
        {
            "types": dict(Counter(node.type for node in kernels).most_common()),
            "constants": constants,
            "guarders": [node.name for node in motion.to_deinit],
            "stage": stage,
        },
        launches=sum(node.type in LAUNCHES for node in kernels),
    )


def _stayed(reason: Reason, stays: list[PinnedKernel]) -> Finding:
    cause, advice = _REASONS[reason]
    kernel, _, pin = stays[0]
    example = kernel.name if pin is kernel else f"{kernel.name}, by {pin.name}"
    return Finding(
        "kernel_stayed",
        f"{counted(len(stays), 'kernel')} with constant inputs cannot leave Main because of {cause} "
        f"({'first: ' if stays[1:] else ''}{example}).",
        advice,
        tuple(stay.kernel.name for stay in stays),
        {"reason": reason, "pinned_by": {stay.kernel.name: stay.pinned_by.name for stay in stays}},
    )
