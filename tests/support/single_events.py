"""A small capture with a case of each rule of the tables, and the events of any capture as a file."""

from itertools import count

from cannstream.demo import records as r
from cannstream.demo.records import Core, TaskType, TensorSpec
from cannstream.demo.writer import CaptureWriter, Origin, Process
from cannstream.engine.event_writer import Delivery
from cannstream.engine.options import EventOptions
from cannstream.metrics.progress import Counters
from cannstream.service.replay import replay_capture, search
from cannstream.sinks.base import ImmediateSink
from cannstream.state.revisions import Revisions

US = 1000
START = Origin().stamp + 1000 * US


def wall_ns(us):
    return Origin().wall_ns(START + us * US)


class Job:
    """Launches a task every 10 us. Its runs are given in microseconds from START."""

    def __init__(self, capture):
        self.capture, self.device = capture, capture.device()
        self._ids, self._stamps = count(), count(START, 10 * US)

    def kernel(self, name, op_type, *runs, core=Core.AI_CORE, inputs=(), stream=1):
        at, task = next(self._stamps), next(self._ids)
        self.capture.add(r.task_track(at + 2, TaskType.KERNEL_AICORE, task, stream=stream))
        self.capture.add(r.span(r.LAUNCH, at, at + 5, name))
        if op_type:
            self.capture.add(r.node_basic_info(at + 1, name, op_type, core, blocks=8))
        if inputs:
            self.capture.add(r.tensor_info(at + 3, name, [TensorSpec(shape) for shape in inputs]))
        self._ran(task, stream, runs)

    def collective(self, group, *executions, model=None):
        """Two tasks on the main stream, each of which takes half of an execution."""
        at = next(self._stamps)
        if model:
            self.capture.add(*(r.edge(r.MODEL_LOAD, stamp, model) for stamp in (at - 5, at + 60)), aging=False)
        for half in (0, 1):
            stamp, task = at + 10 + 10 * half, next(self._ids)
            self.capture.add(r.task_track(stamp, TaskType.NOTIFY_WAIT, task, stream=2))
            self.capture.add(r.span(r.MASTER, stamp - 1, stamp + 1, "Wait"))
            self._ran(task, 2, [(begin + half * us // 2, us // 2) for begin, us in executions])
        self.capture.add(r.span(r.LAUNCH, at, at + 50, "hcom_allReduce_"), r.hccl_op_info(at + 50, group, 8))

    def _ran(self, task, stream, runs):
        for begin, us in runs:
            self.device.add(r.run(START + begin * US, START + (begin + us) * US, task, stream=stream))


def write_cases(path, **process):
    with CaptureWriter(path, Process(**process)) as capture:
        job = Job(capture)
        job.kernel("warm_up", "Add", (-2000, 5))
        job.kernel("mm_1", "MatMul", (200, 30), inputs=[(8, 16), (16,), ()])
        job.kernel("add_1", "Add", (100, 10), core=Core.AI_VECTOR_CORE, stream=3)
        job.kernel("mm_2", "MatMul", (240, 60))
        job.kernel("undescribed", None, (320, 5))
        job.kernel("never_ran", "Add")
        job.collective("tp", (290, 20))
        job.collective("tp", (400, 40), (500, 60), model=7)
        job.collective("tp")
    return path


def events_of(folder, file, **options):
    """Writes what `replay` would."""
    chunks = []
    for location in search([folder])[0]:
        delivery = Delivery(EventOptions(**options), ImmediateSink(chunks.append), Revisions())
        list(replay_capture(location, delivery, Counters()))
    file.write_bytes(b"".join(event + b"\n" for chunk in chunks for event in chunk.events))
    return file
