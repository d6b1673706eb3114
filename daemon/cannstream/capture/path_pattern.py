"""Takes labels from the names of the folders above a capture."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_HOLE = re.compile(r"(\{[^{}]*\}|\*)")


@dataclass(frozen=True, slots=True)
class _Step:
    """One folder's name: texts, with a hole between each two. A hole's name is None for `*`."""

    texts: list[str]
    holes: list[str | None]

    def match(self, folder: str) -> list[str] | None:
        """Each hole takes the least that it can, and the last one the rest. With no going back, no name is slow."""
        first, *others = self.texts
        if not others:
            return [] if folder == first else None
        if not (folder.startswith(first) and folder.endswith(others[-1])):
            return None
        rest, values = folder[len(first) : len(folder) - len(others[-1])], []
        for text in others[:-1]:
            value, found, rest = rest.partition(text)
            if not found:
                return None
            values.append(value)
        return [*values, rest]


class PathPattern:
    """Such as `{namespace}/{job}/rank{rank}`, for the first folders under a watched one."""

    def __init__(self, text: str) -> None:
        """Raises `ValueError`, with one line for the user."""
        self.text = text = text.strip()
        if text.startswith("/"):
            raise ValueError(f"{text!r} must start below the watched folder, not at /")
        self._steps = [_step(part) for part in text.split("/") if part not in ("", ".")]
        self.names = [name for step in self._steps for name in step.holes if name is not None]
        if not self.names:
            raise ValueError(f"{text!r} names no label, as {{job}} would")
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"{text!r} names a label twice")

    def match(self, folders: Sequence[str]) -> dict[str, str] | None:
        if len(folders) < len(self._steps):
            return None
        labels: dict[str, str] = {}
        for step, folder in zip(self._steps, folders, strict=False):
            if (values := step.match(folder)) is None:
                return None
            labels.update((name, value) for name, value in zip(step.holes, values, strict=True) if name)
        return labels if all(labels.values()) else None


def _step(part: str) -> _Step:
    fragments = _HOLE.split(part)
    texts, holes = fragments[::2], fragments[1::2]
    if any("{" in text or "}" in text for text in texts):
        raise ValueError(f"{part!r} has a brace without its partner")
    if not all(texts[1:-1]):
        raise ValueError(f"{part!r} needs some text between its parts, or nothing says where one ends")
    return _Step(texts, [None if hole == "*" else hole[1:-1].strip() for hole in holes])
