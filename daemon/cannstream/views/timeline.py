"""Lays events out as processes, tracks, slices and arrows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, groupby
from typing import Any, BinaryIO

from cannstream.events.table import Fields
from cannstream.events.types import Event
from cannstream.views.perfetto import Slice, TraceWriter, arguments, arrow_from, arrow_to
from cannstream.views.selection import end_of

_DEPTHS = {"acl": 0, "model": 1, "node": 2, "hccl": 3}
# What a slice's place already shows.
_NOT_ARGUMENTS = frozenset(Event.__struct_fields__) | {"end_ns", "duration_ns", "thread_id", "api"}


def write_trace(events: Iterable[tuple[bytes, Fields]], begin_ns: int, file: BinaryIO) -> None:
    writer, arrows = TraceWriter(file), count(1)
    for _, of_capture in groupby(events, lambda pair: pair[0]):
        tracks = _CaptureTracks(begin_ns)
        for _, event in of_capture:
            tracks.add(event)
        tracks.write(writer, arrows)


class _CaptureTracks:
    """Gathers one capture's events into tracks, and writes them as one process of the trace."""

    def __init__(self, begin_ns: int) -> None:
        self._begin_ns = begin_ns
        self._name = self._rank = ""
        self._tracks: defaultdict[str, list[Slice]] = defaultdict(list)
        # By thread, level and times: a span comes as an `api` event, and again with each of its tasks.
        self._spans: dict[tuple[int, str, int, int], Slice] = {}
        self._described: set[int] = set()
        self._launches: dict[str, tuple[int, Slice]] = {}
        self._runs: list[tuple[str, Slice]] = []
        self._collectives: list[tuple[int, Slice]] = []

    def add(self, event: Fields) -> None:
        self._name = f"{event['node']} {event['capture']}"
        time_ns = event["time_ns"]
        match event["type"]:
            case "api":
                self._span(event["thread_id"], event, time_ns)
            case "task":
                self._task(event)
            case "hccl_op":
                self._collectives.append((event["thread_id"], _slice(event, _name(event, "name", "op_type"))))
            case "run":
                run = _slice(event, _name(event, "op_name", "op_type", "task_type"))
                self._tracks[f"device {event.get('device_id')} stream {event.get('stream_id')}"].append(run)
                if event.get("task"):
                    self._runs.append((event["task"], run))
            case "step":
                name = "steps unknown" if event.get("index") is None else f"step {event['index']}"
                self._tracks["steps"].append(_slice(event, name))
            case "finding":
                self._mark("findings", event, _name(event, "rule"))
            case "capture" if event["state"] == "began":
                self._rank = "" if event.get("rank") is None else f"rank {event['rank']} "
            case "capture":
                self._mark("capture", event, event["state"])

    def write(self, writer: TraceWriter, arrows: Iterator[int]) -> None:
        for thread, collective in self._collectives:
            times = collective.begin_ns, collective.end_ns or 0
            if span := self._spans.get((thread, "node", *times)) or self._spans.get((thread, "hccl", *times)):
                span.extras += collective.extras
            else:
                collective.depth = _DEPTHS["node"]
                self._tracks[f"thread {thread}"].append(collective)
        self._draw_arrows(arrows)
        process = writer.process(self._rank + self._name)
        for name, slices in sorted(self._tracks.items()):
            writer.track(process, name, slices)

    def _draw_arrows(self, arrows: Iterator[int]) -> None:
        """Perfetto's arrows only go forward in time, and a device's clock can be a little behind the host's.

        So for a run that is stamped first, a mark just before it stands for the launch, and points to both.
        """

        def draw(source: Slice, target: Slice) -> None:
            arrow = next(arrows)
            source.extras += arrow_from(arrow)
            target.extras += arrow_to(arrow)

        marks: dict[int, Slice] = {}
        for task, run in sorted(self._runs, key=lambda pair: pair[1].begin_ns):
            if task not in self._launches or not run.begin_ns:
                continue
            thread, launch = self._launches[task]
            if run.begin_ns <= launch.begin_ns and id(launch) not in marks:
                extras = arguments({"launch_ns": launch.begin_ns})
                marks[id(launch)] = mark = Slice(
                    run.begin_ns - 1, None, launch.name, launch.category, extras, len(_DEPTHS)
                )
                self._tracks[f"thread {thread}"].append(mark)
                draw(mark, launch)
            draw(launch if launch.begin_ns < run.begin_ns else marks[id(launch)], run)

    def _span(self, thread: int, span: Fields, begin_ns: int) -> Slice:
        level, end_ns = span["level"], max(begin_ns, span["end_ns"])
        key = (thread, level, begin_ns, end_ns)
        if key not in self._spans:
            name, depth = _name(span, "name", "span_type", "level"), _DEPTHS.get(level, len(_DEPTHS))
            self._spans[key] = Slice(begin_ns, end_ns, name, level, bytearray(), depth)
            self._tracks[f"thread {thread}"].append(self._spans[key])
        return self._spans[key]

    def _task(self, event: Fields) -> None:
        if span := event.get("api"):
            launch = self._span(event["thread_id"], span, span["begin_ns"])
            if event.get("compute") and id(launch) not in self._described:
                self._described.add(id(launch))
                launch.extras += arguments(_kernel(event["compute"]))
        else:
            launch = Slice(event["time_ns"], None, _name(event, "task_type"), "task", bytearray(), len(_DEPTHS))
            self._tracks[f"thread {event['thread_id']}"].append(launch)
        self._launches[event["id"]] = event["thread_id"], launch

    def _mark(self, track: str, event: Fields, name: str) -> None:
        """What began before the window and lasts into it is marked at the window's edge."""
        extras = arguments(_own(event) | {"time_ns": event["time_ns"], "end_ns": event.get("end_ns")})
        self._tracks[track].append(Slice(max(event["time_ns"], self._begin_ns), None, name, event["type"], extras))


def _slice(event: Fields, name: str) -> Slice:
    begin_ns, end_ns = event["time_ns"], end_of(event)
    end_ns = None if end_ns is None else max(begin_ns, end_ns)
    return Slice(begin_ns, end_ns, name, event["type"], arguments(_own(event)))


def _own(event: Fields) -> Fields:
    return {
        name: value for name, value in sorted(event.items()) if name not in _NOT_ARGUMENTS and value not in ([], {})
    }


def _name(fields: Fields, *choices: str) -> str:
    return str(next((fields[choice] for choice in choices if fields.get(choice)), fields.get("type", "")))


def _kernel(compute: Fields) -> dict[str, Any]:
    kernel = {name: compute.get(name) for name in ("op_name", "core_type", "block_num")}
    for side in ("inputs", "outputs"):
        tensors = (f"{each.get('dtype') or ''}{list(each.get('shape', ()))}" for each in compute.get(side, ()))
        kernel[side] = ", ".join(tensors) or None
    return kernel
