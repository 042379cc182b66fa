"""Stepwire: live, lossless output for cluster jobs.

    step = stepwire.run(["python", "train.py"], nodes=2, ntasks=8)
    for line in step.logs(follow=True):
        print(line.task, line.text)

`stepwire.aio` has the same for asyncio, and `stepwire.dask` a cluster for dask-jobqueue.
"""

__version__ = "0.2.0"

__all__ = [
    "Comparison",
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
    "Usage",
    "UsageError",
    "Verdict",
    "Waited",
    "diff",
    "logs",
    "run",
    "submit",
    "usage",
    "wait",
    "why",
]

# Every srun loads this file, so it imports nothing until a name is used: not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stepwire import aio as aio
    from stepwire.schemas.errors import NotFound, StepwireError, UnknownOption, Unreachable, UsageError
    from stepwire.schemas.frames import Exit
    from stepwire.schemas.ids import StepKey
    from stepwire.srun.api.comparison import diff
    from stepwire.srun.api.diagnosis import why
    from stepwire.srun.api.jobs import Job, submit
    from stepwire.srun.api.steps import Step, run
    from stepwire.srun.api.types import JobInfo, Outcome
    from stepwire.srun.api.usage import usage
    from stepwire.srun.api.wait import wait
    from stepwire.srun.comparison.result import Comparison
    from stepwire.srun.diagnosis.verdict import Verdict
    from stepwire.srun.reading.events import Event, Frame, Gap, Line, Notice, StepEnd, TaskExit
    from stepwire.srun.reading.output import Logs, logs
    from stepwire.srun.usage.types import Usage
    from stepwire.srun.waiting.request import Waited
else:
    _HOMES = {
        "schemas.errors": ("NotFound", "StepwireError", "UnknownOption", "Unreachable", "UsageError"),
        "schemas.frames": ("Exit",),
        "schemas.ids": ("StepKey",),
        "srun.api.comparison": ("diff",),
        "srun.comparison.result": ("Comparison",),
        "srun.api.diagnosis": ("why",),
        "srun.api.jobs": ("Job", "submit"),
        "srun.api.steps": ("Step", "run"),
        "srun.api.types": ("JobInfo", "Outcome"),
        "srun.api.usage": ("usage",),
        "srun.api.wait": ("wait",),
        "srun.waiting.request": ("Waited",),
        "srun.usage.types": ("Usage",),
        "srun.diagnosis.verdict": ("Verdict",),
        "srun.reading.events": ("Event", "Frame", "Gap", "Line", "Notice", "StepEnd", "TaskExit"),
        "srun.reading.output": ("Logs", "logs"),
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("aio", "dask"):
            return import_module(f"stepwire.{name}")
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"stepwire.{module}"), name)
        raise AttributeError(f"module 'stepwire' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "aio"})
