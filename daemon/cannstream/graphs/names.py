"""Names for the nodes that transformations add."""

from cannstream.graphs.model import Graph


class NameGenerator:
    """Hands out names that no node has."""

    def __init__(self, root: Graph) -> None:
        self._taken = {node.name for node in root.all_nodes()}
        self._count = 0

    def fresh(self, prefix: str, suffix: str = "", limit: int | None = None) -> str:
        while True:
            name = f"{prefix}_{self._count}{suffix}"[:limit]
            self._count += 1
            if name not in self._taken:
                self._taken.add(name)
                return name
