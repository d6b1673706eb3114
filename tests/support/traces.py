"""Reads a Perfetto trace back, and insists on the rules that Perfetto's importer has."""

from collections import defaultdict
from types import SimpleNamespace


def _fields(data):
    at, fields = 0, defaultdict(list)

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
            if data[at - 1] < 128:
                return value

    while at < len(data):
        number, wire = divmod(varint(), 8)
        if wire == 0:
            fields[number].append(varint())
        else:
            size = {1: lambda: 8, 2: varint}[wire]()
            assert at + size <= len(data)
            fields[number].append(data[at : at + size])
            at += size
    return fields


def read_trace(data):
    """The slices. Each has its `parent`, and `launch`, where its arrow comes from."""
    processes, tracks, events = {}, {}, []
    for packet in map(_fields, _fields(data)[1]):
        assert packet[10] == [1]
        for track in map(_fields, packet[60]):
            [uuid] = track[1]
            assert uuid not in processes and uuid not in tracks
            if track[3]:
                processes[uuid] = _fields(track[3][0])[6][0].decode()
            else:
                tracks[uuid] = processes[track[5][0]], track[2][0].decode()
        events += [(packet[8][0], _fields(event)) for event in packet[11]]
    slices, stacks, arrows = [], defaultdict(list), {}
    for time_ns, event in sorted(events, key=lambda pair: pair[0]):
        [kind], [uuid] = event[9], event[11]
        stack = stacks[uuid]
        if kind == 2:
            stack.pop().end = time_ns
            continue
        each = SimpleNamespace(begin=time_ns, end=None, name=event[23][0].decode(), category=event[22][0].decode())
        each.process, each.track = tracks[uuid]
        each.parent = stack[-1] if stack else None
        each.args = {
            arg[10][0].decode(): arg[6][0].decode() if arg[6] else (arg[4] or arg[2])[0]
            for arg in map(_fields, event[4])
        }
        arrows |= dict.fromkeys(event[47], each)
        each.launch = arrows.pop(event[48][0]) if event[48] else None
        slices.append(each)
        if kind == 1:
            stack.append(each)
    assert not arrows and not any(stacks.values())
    return slices
