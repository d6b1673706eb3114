"""Makes whole spans of span records: pairs their edges, in file order."""

import numpy as np

from cannstream.capture.records import EDGE, Records

# Level, type, thread, request and item.
EdgeKey = tuple[int, int, int, int, int]
# The stamp and place of each edge that waits for its other half.
OpenEdges = dict[EdgeKey, tuple[int, int]]


def pair(records: Records, open_before: OpenEdges) -> tuple[Records, OpenEdges, OpenEdges]:
    """The spans, the edges left open, and the edges of `open_before` that were closed.

    A paired span has the place of its second edge. One with no begin, the call that started profiling, is made empty.
    """
    edges = np.flatnonzero(records["end"] == EDGE)
    if not len(edges) and records["begin"].all():
        return records, open_before, {}
    rows = records.rows.copy()
    whole = np.ones(len(rows), bool)
    still_open, closed = dict(open_before), {}
    for at, place, row in zip(edges.tolist(), records.places[edges].tolist(), rows[edges].tolist(), strict=True):
        _, level, span_type, thread, request, stamp, _, item = row
        key = (level, span_type, thread, request, item)
        if (other := still_open.pop(key, None)) is None:
            still_open[key] = (stamp, place)
            whole[at] = False
            continue
        rows["begin"][at], rows["end"][at] = sorted((other[0], stamp))
        if open_before.get(key) == other:
            closed[key] = other
    rows["begin"] = np.where(rows["begin"] == 0, rows["end"], rows["begin"])
    return Records(rows, records.places).where(whole), still_open, closed
