"""What each operator cost in a profile. Memory grows with the operators and devices, not with the events."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from cannstream.events.types import Event, FusionOpEvent, RunEvent, TaskEvent

TYPES = ("task", "run", "fusion_op")
_SECOND_HALF = "__VECTORCORE__"
_CLEARING = "MemSet"


@dataclass(slots=True)
class _TaskCounts:
    """Some of one operator's tasks. A launch can make several, and each of them runs."""

    tasks: int = 0
    # By the model that repeats them, or None for those that run once.
    launches: Counter[int | None] = field(default_factory=Counter)
    last_launch: tuple[int, int] | None = None
    # By task type and context.
    runs: Counter[tuple[str | None, int | None]] = field(default_factory=Counter)

    def rounds(self) -> int:
        if not (self.tasks and self.runs):
            return max(self.runs.values(), default=0)
        return max(1, round(self.runs.total() * self.launches.total() / self.tasks))


@dataclass(slots=True)
class _OperatorCost:
    """Counts one operator's tasks on one device, and adds up their time."""

    own: _TaskCounts = field(default_factory=_TaskCounts)
    # Clearing tasks and second halves, which add time to a run and are no run of their own.
    extra: _TaskCounts = field(default_factory=_TaskCounts)
    device_ns: int = 0

    @property
    def counted(self) -> _TaskCounts:
        return self.own if self.own.tasks or self.own.runs else self.extra


class DeviceProfile:
    """Tells how often each operator ran on one device in one capture, and for how long."""

    def __init__(self) -> None:
        self.operators: defaultdict[str, _OperatorCost] = defaultdict(_OperatorCost)
        self.is_timed = False
        self._executions: Counter[int] = Counter()
        # Each model's highest request so far, and how many there were.
        self._requests: dict[int, tuple[int, int]] = {}
        # By stream: the task whose context last ran, and when.
        self._last_context: dict[int | None, tuple[int | None, int]] = {}

    def runs(self, name: str) -> int:
        tasks = self.operators[name].counted
        if self.is_timed:
            return tasks.rounds()
        return sum(count * self._repeats(model) for model, count in tasks.launches.items())

    def is_inferred(self, name: str) -> bool:
        """Whether its runs are its model's executions, which do not tell what branch was taken."""
        return not self.is_timed and any(model is not None for model in self.operators[name].counted.launches)

    def add_task(self, task: TaskEvent) -> None:
        if (model := task.model_id) is not None:
            self._executions[model] += task.task_type == "MODEL_EXECUTE"
            highest, count = self._requests.get(model, (0, 0))
            if task.request_id and task.request_id > highest:
                self._requests[model] = task.request_id, count + 1
        node_span = task.api if task.api and task.api.level == "node" else None
        compute = task.compute
        name = compute.op_name if compute else node_span.name if node_span and task.kind == "hccl" else None
        if not name:
            return
        tasks = self._find(name, compute.op_type if compute else None)[1]
        tasks.tasks += 1
        launch = task.thread_id, node_span.begin_ns if node_span else task.time_ns
        if launch != tasks.last_launch:
            is_static = not (compute.dynamic if compute and compute.dynamic is not None else task.request_id)
            tasks.last_launch = launch
            tasks.launches[model if is_static else None] += 1

    def add_run(self, run: RunEvent) -> None:
        if not run.op_name:
            return
        if run.context_id is not None:
            self._last_context[run.stream_id] = run.task_id, run.time_ns
        elif self._spans_contexts(run):
            return
        self.is_timed = True
        operator, tasks = self._find(run.op_name, run.op_type)
        tasks.runs[run.task_type, run.context_id] += 1
        # A collective's waits are other ranks' time.
        if not (run.kind == "hccl" and "WAIT" in (run.task_type or "")):
            operator.device_ns += max(run.duration_ns, 0)

    def _spans_contexts(self, run: RunEvent) -> bool:
        task_id, began = self._last_context.get(run.stream_id, (-1, 0))
        return task_id == run.task_id and run.time_ns <= began <= run.time_ns + run.duration_ns

    def _find(self, name: str, op_type: str | None) -> tuple[_OperatorCost, _TaskCounts]:
        operator = self.operators[name.removesuffix(_SECOND_HALF)]
        return operator, operator.extra if op_type == _CLEARING or name.endswith(_SECOND_HALF) else operator.own

    def _repeats(self, model: int | None) -> int:
        return 1 if model is None else max(self._executions[model], self._requests.get(model, (0, 0))[1])


class Profile:
    """Adds up what each operator cost on each device, from task, run and fusion events."""

    def __init__(self) -> None:
        self.devices: defaultdict[tuple[str, str, int | None], DeviceProfile] = defaultdict(DeviceProfile)
        # The original names in each fused operator.
        self.members: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, event: Event) -> None:
        """Give each settled event once."""
        if isinstance(event, FusionOpEvent) and event.name:
            self.members[event.name].update(event.members)
        elif isinstance(event, TaskEvent):
            self._device(event).add_task(event)
        elif isinstance(event, RunEvent):
            self._device(event).add_run(event)

    def _device(self, event: TaskEvent | RunEvent) -> DeviceProfile:
        # An id begins with its capture's, which tells apart folders of one name.
        return self.devices[event.node, event.id.partition("-")[0], event.device_id]
