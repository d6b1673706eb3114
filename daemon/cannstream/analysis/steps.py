"""Step boundaries: from step marks, else from model executions, else from the pattern of launches.

A step lasts from one boundary to the next, by the host's clock. Records do not tell ACL graphs apart, so a job that
replays one for each layer, and launches no kernel between steps, gets a step for each layer. An `unknown` holds until
the next step, and is retracted if steps are later dated back over it.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import numpy as np
from msgspec import Struct, field

from cannstream.analysis.analyzer import Analyzer, AnalyzerOutput, retraction
from cannstream.analysis.pattern import REPLAY, NoPattern, Pattern, Step
from cannstream.events.table import EventTemplate, Ints, Slot, Table, memoized, present

MAX_MODELS = 256
MAX_UNKNOWNS = 64
# After this many replays of ACL graphs with no model's execution among them, models no longer give the steps.
MAX_REPLAYS = 256
NO_MODEL = -1
_HIGHEST_HASH = b"\xfe"
# In place of a hash: the operator goes by the name in the `op_name` column.
_BY_NAME = -1
_LAUNCH, _MARK, _EXECUTE, _NUMBERED = 1, 2, 4, 8


class StepsState(Struct):
    """What `Steps` saves."""

    pattern: Pattern = field(default_factory=Pattern)
    steps: int = 0
    # The time of the `unknown` that no step has followed.
    unknown_ns: int | None = None
    # The times of the latest that were followed by steps, and stand.
    past_unknown_ns: list[int] = []
    # Whether marks or executions have given a step, after which the pattern is not needed.
    declared: bool = False
    marked: bool = False
    worked_since_mark: bool = False
    begin_ns: int | None = None
    # The model whose executions begin steps, and when each other was executed since it last was.
    leader: int | None = None
    others: dict[int, int] = {}
    # The latest execution of each model.
    requests: dict[int, int] = {}
    # Whether an ACL graph was replayed, and how often since a model that gives steps was last executed.
    has_replayed: bool = False
    replays: int = 0

    def __post_init__(self) -> None:
        if not self.has_replayed:
            # In earlier releases, a kernel could have the byte that now stands for a replay.
            self.pattern.history = self.pattern.history.replace(REPLAY, _HIGHEST_HASH)
            self.pattern.opening = self.pattern.opening.replace(REPLAY, _HIGHEST_HASH)


@memoized
def _traits(template: EventTemplate) -> tuple[int, int, int]:
    """A task's flags, the hash of its operator, and its model."""
    task = template.fields
    compute, model = task.get("compute", {}), task.get("model_id", NO_MODEL)
    name = compute.get("op_type") or compute.get("op_name") or task.get("kernel_name") or task.get("task_type", "")
    if task.get("task_type") == "MODEL_EXECUTE" and model == NO_MODEL:
        # An ACL graph may hold a step or a part of a layer, so only the pattern can tell.
        return _LAUNCH, REPLAY[0], model
    # The kernels of a static graph are reported as it is built, which is no step.
    is_launch = task["kind"] == "compute" and (model == NO_MODEL or bool(compute.get("dynamic")))
    flags = (
        _LAUNCH * is_launch
        + _MARK * (model == NO_MODEL and task.get("api", {}).get("name") == "step_info")
        + _EXECUTE * (task.get("task_type") == "MODEL_EXECUTE")
        + _NUMBERED * (model != NO_MODEL and "request_id" in task)
    )
    return flags, _BY_NAME if isinstance(name, Slot) else _hash(name), model


def _hash(name: str) -> int:
    return min(zlib.crc32(name.encode(errors="replace")) & 0xFF, _HIGHEST_HASH[0])


class Steps(Analyzer):
    """Emits each step once the next has begun. Its id is made of its begin, so any reading gives it the same."""

    needs: ClassVar = {"task": ("time_ns", "request_id", "op_name")}
    emits = "step"
    _state: StepsState
    _state_type = StepsState

    def host_events(self, tables: Mapping[str, Table]) -> Iterator[AnalyzerOutput]:
        if not (tasks := tables.get("task")):
            return
        times = tasks.numbers("time_ns")
        flags, hashes, models = tasks.templates.mapped(_traits, np.int64).T
        (launches,) = (flags & _LAUNCH != 0).nonzero()
        hashes = hashes[launches]
        if len(named := (hashes == _BY_NAME).nonzero()[0]):
            hashes[named] = tasks.shared("op_name")[launches[named]].mapped(lambda name: _hash(name.value), int)
        operators, launch_times = hashes.astype(np.uint8).tobytes(), times[launches]
        done = 0
        if flags.max() > _LAUNCH:
            for row, model, request in _signals(tasks, flags, models):
                before = int(launches.searchsorted(row))
                yield from self._launched(operators[done:before], launch_times[done:before])
                done, now = before, int(times[row])
                yield from self._marked(now) if flags[row] & _MARK else self._executed(now, model, request)
        yield from self._launched(operators[done:], launch_times[done:])

    def finish(self, *, clean: bool) -> Iterator[AnalyzerOutput]:
        state = self._state
        if not state.declared:
            yield from self._report(state.pattern.finish())
            if not state.steps and state.begin_ns is not None:
                yield from self._report([NoPattern(state.begin_ns)])

    def skip(self) -> Iterable[AnalyzerOutput]:
        self._state.begin_ns, self._state.others = None, {}
        self._state.pattern.skip()
        return ()

    def retractions(self) -> list[AnalyzerOutput]:
        return [each for index in range(self._state.steps + 1) for each in self._retract_ordinals(index)]

    def revisable(self) -> list[AnalyzerOutput]:
        times = (*self._state.past_unknown_ns, self._state.unknown_ns)
        return [self._unknown(time_ns)._replace(is_revision=True) for time_ns in times if time_ns is not None]

    def undecided_from(self, oldest_ns: int) -> int | None:
        """The earliest begin of a step that is yet to be emitted. One that began before `oldest_ns` is given up."""
        state, pattern = self._state, self._state.pattern
        under_way = (state.begin_ns, *state.others.values(), pattern.step_ns if pattern.step_at >= 0 else None)
        begins = [begin for begin in under_way if begin is not None and begin >= oldest_ns]
        return min([*begins, *np.frombuffer(pattern.times[:8], "<i8").tolist()], default=None)

    def upcoming(self) -> tuple[int, int] | None:
        """The index and time of the step after the one under way, if it may have begun already."""
        begin_ns = self._state.pattern.possible_begin_ns()
        return None if begin_ns is None else (self._state.steps + 1, begin_ns)

    def _launched(self, operators: bytes, times: Ints) -> Iterator[AnalyzerOutput]:
        state = self._state
        state.worked_since_mark |= bool(operators)
        if state.declared:
            if state.marked or REPLAY not in operators:
                return
            replays = np.flatnonzero(np.frombuffer(operators, np.uint8) == REPLAY[0])
            left, state.replays = MAX_REPLAYS - state.replays, state.replays + len(replays)
            if len(replays) <= left:
                return
            operators, times = operators[replays[left] :], times[replays[left] :]
            state.declared, state.leader, state.begin_ns, state.others = False, None, None, {}
        if not state.has_replayed and (first := operators.find(REPLAY)) >= 0:
            yield from self._report(state.pattern.add(operators[:first], times[:first]))
            operators, times, state.has_replayed = operators[first:], times[first:], True
            if state.pattern.is_following:
                # That was the pattern of the warm-up.
                state.pattern = Pattern()
        yield from self._report(state.pattern.add(operators, times))

    def _marked(self, now: int) -> Iterator[AnalyzerOutput]:
        """A mark does not say whether it begins a step or ends one. Of two with no work between, the first counts."""
        state = self._state
        if not state.marked:
            state.marked, state.begin_ns = True, now
        elif state.worked_since_mark:
            yield from self._boundary("marks", now)
        state.worked_since_mark = False

    def _executed(self, now: int, model: int, request: int) -> Iterator[AnalyzerOutput]:
        state = self._state
        if request and state.requests.get(model) == request:
            return
        _put(state.requests, model, request)
        state.worked_since_mark, state.replays = True, 0
        if state.marked:
            return
        if state.leader is None:
            state.leader, state.begin_ns = model, now
        elif model == state.leader or model in state.others:
            # A model that comes round again before the leader takes over: the leader may have run only to set up.
            state.begin_ns = state.others.get(model, state.begin_ns)
            state.leader, state.others = model, {}
            yield from self._boundary("model", now)
        else:
            _put(state.others, model, now)

    def _boundary(self, source: str, now: int) -> Iterator[AnalyzerOutput]:
        state = self._state
        if not state.declared:
            state.declared, state.pattern = True, Pattern()
        if state.begin_ns is not None:
            yield from self._step(source, state.begin_ns, now, None)
        state.begin_ns = now

    def _report(self, outcomes: Iterable[Step | NoPattern]) -> Iterator[AnalyzerOutput]:
        state = self._state
        for outcome in outcomes:
            if isinstance(outcome, Step) and state.pattern.opening == REPLAY:
                yield from self._step("model", outcome.begin_ns, outcome.end_ns, None)
            elif isinstance(outcome, Step):
                yield from self._step("pattern", *outcome)
            elif state.unknown_ns is None:
                state.unknown_ns = outcome.since_ns
                yield self._unknown(outcome.since_ns)
                yield from self._retract_ordinals(state.steps)

    def _step(self, source: str, begin_ns: int, end_ns: int, launches: int | None) -> Iterator[AnalyzerOutput]:
        state = self._state
        if state.unknown_ns is not None:
            if begin_ns - state.unknown_ns < end_ns - begin_ns:
                # Steps have been dated back over the time that was called unknown.
                yield retraction("step", self._unknown(state.unknown_ns).suffix, state.unknown_ns)
            else:
                state.past_unknown_ns = [*state.past_unknown_ns, state.unknown_ns][-MAX_UNKNOWNS:]
        state.unknown_ns = None
        times = {"time_ns": begin_ns, "end_ns": end_ns, "duration_ns": max(end_ns - begin_ns, 0)}
        # A step of no length has the same begin as the next.
        suffix = f"step-at-{begin_ns - self.facts.anchor_ns:x}" + f"-{state.steps}" * (end_ns <= begin_ns)
        yield AnalyzerOutput("step", suffix, present(**times, source=source, index=state.steps, launches=launches))
        yield from self._retract_ordinals(state.steps)
        state.steps += 1

    def _unknown(self, time_ns: int) -> AnalyzerOutput:
        suffix = f"step-unknown-at-{time_ns - self.facts.anchor_ns:x}"
        return AnalyzerOutput("step", suffix, {"time_ns": time_ns, "source": "unknown"})

    def _retract_ordinals(self, index: int) -> list[AnalyzerOutput]:
        """It is not known how far the former release had come after its last checkpoint, so this never stops."""
        suffixes = (f"step-{index}", f"step-unknown-{index}") if self.facts.had_ordinal_ids else ()
        return [retraction("step", suffix, self.facts.anchor_ns) for suffix in suffixes]


def _signals(tasks: Table, flags: Ints, models: Ints) -> Iterator[tuple[int, int, int]]:
    """The row, model and request of each task that is a mark or may begin an execution."""
    requests = np.where(flags & _NUMBERED, tasks.numbers("request_id"), 0)
    rows = np.flatnonzero((flags & (_MARK | _EXECUTE) != 0) | (requests != 0))
    models, requests = models[rows], requests[rows]
    is_new = requests == 0
    is_new[:1] = True
    is_new[1:] |= (models[1:] != models[:-1]) | (requests[1:] != requests[:-1])
    return zip(rows[is_new].tolist(), models[is_new].tolist(), requests[is_new].tolist(), strict=True)


def _put(by_model: dict[int, int], model: int, value: int) -> None:
    by_model[model] = value
    if len(by_model) > MAX_MODELS:
        del by_model[next(iter(by_model))]
