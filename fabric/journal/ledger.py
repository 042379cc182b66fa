"""How records change a step's state. The collector, recovery and every viewer share these rules."""

from collections.abc import Collection, Sequence

from stepwire.schemas import limits
from stepwire.schemas.frames import (
    Batch,
    FileNamed,
    Frame,
    Notice,
    Output,
    SourceDone,
    SourceJoined,
    SourceLost,
    StreamEnded,
    TaskExited,
    Usage,
    WorkerChanged,
)
from stepwire.schemas.ids import COLLECTOR, STDERR, index_of_file, is_file, source_of_file, task_stream
from stepwire.schemas.steps import (
    Placement,
    SourceState,
    StepInfo,
    StepState,
    StreamState,
    TaskState,
    WorkerState,
)

_KEPT_NOTICES = 16


def first_state(info: StepInfo, placements: Sequence[Placement]) -> StepState:
    return StepState(
        info,
        [SourceState(placement.node) for placement in placements],
        {task: TaskState(source) for source, placement in enumerate(placements) for task in placement.tasks},
    )


def _owns(state: StepState, source: int, stream: int, joining: Collection[int]) -> bool:
    if (task := state.tasks.get(stream >> 1)) is not None:
        return task.source == source
    if stream > 0 and is_file(stream):
        return source_of_file(stream) == source and index_of_file(stream) < limits.FILES_PER_NODE
    return stream >> 1 in joining


def may_send(state: StepState, batch: Batch) -> bool:
    """Whether a source speaks only of its own node, tasks and files, and never repeats a byte."""
    source = batch.source
    joining: Collection[int] = ()
    sizes: dict[int, int] = {}
    for frame in batch.frames:
        if isinstance(frame, Output):
            stream, known = frame.stream, state.streams.get(frame.stream)
            size = sizes.get(stream, known.size if known else 0)
            allowed = size <= frame.offset < 2**62 and _owns(state, source, stream, joining)
            sizes[stream] = frame.offset + len(frame.data)
        elif isinstance(frame, StreamEnded):
            known = state.streams.get(frame.stream)
            size = sizes.get(frame.stream, known.size if known else 0)
            allowed = size <= frame.size < 2**62 and _owns(state, source, frame.stream, joining)
        elif isinstance(frame, FileNamed):
            size = len(frame.path) + len(frame.label)
            allowed = size <= limits.FILE_NAME_BYTES and _owns(state, source, frame.stream, joining)
        elif isinstance(frame, Notice):  # every checkpoint repeats these two
            size = len(frame.kind) + len(frame.text) + len(frame.evidence)
            allowed = size <= limits.NOTICE_CHARACTERS and len(frame.tasks) <= state.info.task_count
        elif isinstance(frame, TaskExited):
            stream = task_stream(frame.task, STDERR)
            allowed = 0 <= frame.task < state.info.task_count and _owns(state, source, stream, joining)
        elif isinstance(frame, WorkerChanged):
            stream = task_stream(frame.task, STDERR)
            allowed = 0 <= frame.rank < limits.TASKS and _owns(state, source, stream, joining)
        elif isinstance(frame, SourceJoined):
            joining = set(frame.tasks)
            allowed = state.sources[source].node in ("", frame.node) and all(
                0 <= task < state.info.task_count
                and state.tasks.get(task, TaskState(source)).source == source
                for task in joining
            )
        elif isinstance(frame, Usage):
            allowed = len(frame.data) <= limits.USAGE_BYTES
        else:
            allowed = isinstance(frame, SourceDone)
        if not allowed:
            return False
    return True


def back_links(state: StepState, batch: Batch) -> list[int]:
    streams = state.streams
    return [
        streams[frame.stream].last_record if frame.stream in streams else -1
        for frame in batch.frames
        if isinstance(frame, Output)
    ]


def stream_state(state: StepState, stream: int) -> StreamState:
    known = state.streams.get(stream)
    if known is None:
        known = state.streams[stream] = StreamState()
    return known


def apply_frame(state: StepState, source: int, frame: Frame, position: int, time_ns: int) -> None:
    if isinstance(frame, Output):
        stream = stream_state(state, frame.stream)
        stream.size = frame.offset + len(frame.data)
        stream.last_record = position
        stream.last_output_ns = time_ns
    elif isinstance(frame, StreamEnded):
        stream = stream_state(state, frame.stream)
        stream.size = frame.size
        stream.ended = True
    elif isinstance(frame, TaskExited):
        known = state.tasks.get(frame.task)  # an srun reports the exits of every source
        state.tasks[frame.task] = TaskState(known.source if known else source, frame.exit, time_ns)
    elif isinstance(frame, SourceJoined):
        state.sources[source].node = frame.node
        state.sources[source].joined_ns = time_ns
        for task in frame.tasks:
            state.tasks.setdefault(task, TaskState(source))
    elif isinstance(frame, WorkerChanged):
        worker = state.workers.get(frame.rank)
        if not frame.ended:
            state.workers[frame.rank] = WorkerState(frame.task, frame.time_ns)
        elif worker and worker.task == frame.task:
            worker.ended_ns, worker.exit = frame.time_ns, frame.exit
    elif isinstance(frame, FileNamed):
        stream = stream_state(state, frame.stream)
        stream.path = frame.path
        stream.label = frame.label
    elif isinstance(frame, Usage):
        state.sources[source].usage_at = position
    elif isinstance(frame, SourceDone):
        state.sources[source].done = True
    elif isinstance(frame, SourceLost):
        state.sources[frame.source].lost = frame.reason
    elif isinstance(frame, Notice):
        state.notices = _with_notice(state.notices, frame)


def _with_notice(notices: list[Notice], new: Notice) -> list[Notice]:
    """Evidence is large and outlasts other notices: only newer evidence takes its place."""
    kept = [each for each in notices if not (each.evidence and new.evidence)]
    if len(kept) >= _KEPT_NOTICES:
        del kept[1 if kept[0].evidence else 0]
    return [*kept, new]


def apply_batch(state: StepState, batch: Batch, position: int, time_ns: int) -> None:
    if batch.source != COLLECTOR:
        source = state.sources[batch.source]
        if batch.number > source.batches + 1:
            source.holed = True
        source.batches = batch.number
    elif batch.number:
        state.reported = batch.number
    for frame in batch.frames:
        apply_frame(state, batch.source, frame, position, time_ns)
