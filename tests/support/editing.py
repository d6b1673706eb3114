"""Changes to a graph that only the rewrites of the tests make."""


def transfer(node, graph):
    """Moves a node to the end of another graph, with its edges."""
    del node.graph._nodes[node]
    graph.add(node)


def sort(graph):
    """Stores the nodes in topological order."""
    for node in graph.ordered():
        transfer(node, graph)
