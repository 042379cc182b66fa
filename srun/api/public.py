"""The names that `import stepwire` offers."""

from stepwire.schemas.errors import NotFound, StepwireError, UnknownOption, Unreachable, UsageError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.srun.api.diagnosis import why
from stepwire.srun.api.jobs import Job, submit
from stepwire.srun.api.steps import Step, run
from stepwire.srun.api.types import JobInfo, Outcome
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.reading.events import Event, Frame, Gap, Line, Notice, StepEnd, TaskExit
from stepwire.srun.reading.output import Logs, logs

__all__ = [
    "Event",
    "Exit",
    "Frame",
    "Gap",
    "Job",
    "JobInfo",
    "Line",
    "Logs",
    "NotFound",
    "Notice",
    "Outcome",
    "Step",
    "StepEnd",
    "StepKey",
    "StepwireError",
    "TaskExit",
    "UnknownOption",
    "Unreachable",
    "UsageError",
    "Verdict",
    "logs",
    "run",
    "submit",
    "why",
]
