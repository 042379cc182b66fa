"""All that has been gathered, in one form for journals and log files."""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct, field

from stepwire.daemons.slurm.says.messages import Message
from stepwire.schemas.evidence import Evidence
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import Job
from stepwire.schemas.runs import Python
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.srun.diagnosis.dumps import Dumps
from stepwire.srun.diagnosis.transcript import Transcript, Writer
from stepwire.srun.foresight.forecast import Forecast
from stepwire.srun.progress.slowdown import Slowdown
from stepwire.srun.usage.history import StepUsage
from stepwire.srun.usage.memory import Growth


class Case(Struct, kw_only=True, eq=False):
    """Of one step."""

    job: Job
    state: StepState
    now_ns: int
    """By the clock of its journal."""
    end: int = 0
    """Where its journal ended then."""
    transcripts: Mapping[Writer, Transcript] = {}
    last_lines: dict[int, list[str]] = {}
    earlier_output: Sequence[Transcript] = ()
    """Where the loss stopped being finite, if that was before the transcripts begin."""
    probes: Sequence[TaskProbe] = ()
    probe_error: str | None = None
    """None if nobody was asked, and empty after an answer."""
    saved: Evidence | None = None
    """The watchdog's. Of a step that has ended, only if the stall lasted until then."""
    then: "Case | None" = None
    """A step that has ended, as it was when that was saved."""
    cut_off: bool = False
    """Its journal has no end, since its collector went down with the job."""
    closing: Sequence[Message] = ()
    """What Slurm wrote when no process of the job was left to journal it."""
    remarks: Sequence[Transcript] | None = None
    """Lines that stand beside the ranks' own, where launchers speak of them."""
    gave_remarks: bool = False
    """Its lines are another case's remarks."""
    holds_steps: bool = False
    """It is a script among whose lines are those of all its steps."""
    has_all_ranks: bool = True
    """Otherwise only those that wrote are known."""
    has_true_numbers: bool = True
    """Otherwise its tasks are hosts or processes, numbered as they appeared."""
    local_ranks: Collection[int] = ()
    """Tasks that are known only by their rank within a node."""
    usage: StepUsage = field(default_factory=StepUsage)
    growths: Sequence[tuple[Growth, int | None]] = ()
    """Of a step that went wrong, each with the job's own step at its start."""
    dumps: Sequence[Dumps] = ()

    @property
    def began_ns(self) -> int:
        """A log file does not tell, though its job may. Otherwise 0."""
        return (
            self.state.info.started_ns
            if self.has_all_ranks
            else self.job.started_ns * (self.job.kind != "file")
        )

    @property
    def ends_job(self) -> bool:
        is_last = not self.job.active and self.state.info.key.attempt == self.job.attempt
        return is_last and (self.cut_off or self.state.info.key.step == BATCH)

    @property
    def seen_probes(self) -> Sequence[TaskProbe]:
        return self.then.probes if self.then else self.probes


class History(Struct, frozen=True):
    job: int = 0
    hung_attempts: Sequence[int] = ()
    slowdown: Slowdown | None = None
    python: Python | None = None
    """The step's, where it is known and an import has failed."""


class EarlyError(Struct, frozen=True):
    file: str
    rank: int | None
    text: str


class JobCase(Struct, kw_only=True):
    """Of the steps that a target names."""

    steps: list[Case]
    left_out: int = 0
    is_over: bool = False
    wants_stacks: bool = False
    members: Sequence[Job] = ()
    """Of a whole array."""
    missing: Sequence[str] = ()
    """The readers' notes on steps that have no journal."""
    file_troubles: Sequence[str] | None = None
    """None unless it was read from log files."""
    empty_file: str = ""
    visit_error: str | None = None
    """Why the tasks of a running job without journals were not looked at. Empty for an array."""
    early_error: EarlyError | None = None
    """The first in a log file. All else goes by the end of each task's output."""
    history: History = History()
    """Of the step that decides."""
    forecasts: Sequence[Forecast] = ()
    """Of that step's job."""
