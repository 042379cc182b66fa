"""The state of a step at one point of its journal. It holds no secrets: viewers read it."""

from msgspec import Struct

from stepwire.schemas.frames import Exit, Notice
from stepwire.schemas.ids import StepKey, source_of_file, task_of
from stepwire.schemas.privacy import Privacy


class Placement(Struct, frozen=True, array_like=True):
    """The tasks of one source. Where another launcher places them, they are known once it joins."""

    node: str = ""
    tasks: tuple[int, ...] = ()


class StepInfo(Struct, frozen=True, kw_only=True):
    key: StepKey
    name: str
    task_count: int
    started_ns: int
    pty: bool = False
    mixed: bool = False
    """Slurm has merged the output of several tasks. It is filed under the first of them, as LAUNCHER's."""
    privacy: Privacy = Privacy()
    time_limit_seconds: float | None = None
    """Its own, inside a job."""
    hang_seconds: float | None = None
    on_hang: str = "report"
    on_failure: str = "report"
    """These three are what the watchdog was asked for."""


class StreamState(Struct, array_like=True, gc=False):
    size: int = 0
    last_record: int = -1
    """Position of the newest record with output of this stream: the head of its back links."""
    last_output_ns: int = 0
    """When the collector got it."""
    ended: bool = False
    path: bytes = b""
    label: str = ""


class TaskState(Struct, array_like=True, gc=False):
    source: int
    exit: Exit | None = None
    exited_ns: int = 0
    """When the collector heard of it."""


class WorkerState(Struct, array_like=True, gc=False):
    """The newest process of this rank."""

    task: int
    started_ns: int
    ended_ns: int = 0
    exit: Exit | None = None


class SourceState(Struct, array_like=True, gc=False):
    node: str = ""
    joined_ns: int = 0
    batches: int = 0
    done: bool = False
    lost: str = ""
    holed: bool = False
    """Some of its batches were damaged before a collector recovered, so ends and exits may be unknown."""
    usage_at: int = -1
    """Position of its newest report of usage."""

    @property
    def open(self) -> bool:
        return not (self.done or self.lost)


class Outcome(Struct, frozen=True, kw_only=True):
    state: str
    """COMPLETED, FAILED, CANCELLED, TIMEOUT, NODE_FAIL or REQUEUED."""
    exit: Exit
    ended_ns: int
    reason: str = ""


class StepState(Struct, array_like=True, tag=103):
    """Stored as a checkpoint at the start of each segment and, with an outcome, as the last record."""

    info: StepInfo
    sources: list[SourceState]
    tasks: dict[int, TaskState] = {}
    streams: dict[int, StreamState] = {}
    notices: list[Notice] = []
    """The newest few."""
    outcome: Outcome | None = None
    reported: int = 0
    """The number of the last batch that was recorded for tasks without a publisher."""
    workers: dict[int, WorkerState] = {}
    """By global rank, where tasks are launchers such as torchrun."""

    @property
    def met_own_limit(self) -> bool:
        """Its record may start a little after the step."""
        limit, ended_ns = self.info.time_limit_seconds, self.outcome.ended_ns if self.outcome else 0
        return bool(limit and (ended_ns - self.info.started_ns) / 1e9 > limit - 5)

    def source_of(self, stream: int) -> int | None:
        task = task_of(stream)
        if task is None:
            return source_of_file(stream)
        return self.tasks[task].source if task in self.tasks else None

    def node_of(self, stream: int) -> str:
        source = self.source_of(stream)
        return self.sources[source].node if source is not None and source < len(self.sources) else ""

    def is_mixed(self, stream: int) -> bool:
        """Whether its lines may be any task's, on any node."""
        return self.info.mixed and task_of(stream) is not None

    def node_of_task(self, task: int) -> str:
        return self.sources[self.tasks[task].source].node if task in self.tasks else ""

    def placements(self) -> list[Placement]:
        tasks: list[list[int]] = [[] for _ in self.sources]
        for task in sorted(self.tasks):
            tasks[self.tasks[task].source].append(task)
        return [Placement(source.node, tuple(own)) for source, own in zip(self.sources, tasks, strict=True)]

    def has_written(self, task: int) -> bool:
        streams = (self.streams.get(stream) for stream in (task * 2, task * 2 + 1))
        return any(stream.last_output_ns for stream in streams if stream)

    def may_have_written(self, task: int) -> bool:
        """Also what the journal lacks, or cannot tell from other tasks' output."""
        is_cut = any(each.kind == "cut" and task in each.tasks for each in self.notices)
        return self.info.mixed or is_cut or self.has_written(task)

    def last_heard_ns(self, task: int) -> int:
        """When the task last wrote, or else when it started; 0 if it has not."""
        streams = (self.streams.get(stream) for stream in (task * 2, task * 2 + 1))
        joined_ns = self.sources[self.tasks[task].source].joined_ns
        return max([joined_ns, *(stream.last_output_ns for stream in streams if stream)])

    def worst_exit(self) -> Exit:
        exits = [task.exit for task in self.tasks.values() if task.exit]
        unknown = any(self.sources[task.source].holed for task in self.tasks.values() if not task.exit)
        if unknown or any(source.lost for source in self.sources):
            exits.append(Exit(code=1))
        return max(exits, key=lambda exit: exit.severity, default=Exit())
