"""Stepwire: live, lossless output for cluster jobs.

    step = stepwire.run(["python", "train.py"], nodes=2, ntasks=8)
    for line in step.logs(follow=True):
        print(line.task, line.text)

`stepwire.aio` has the same for asyncio, and `stepwire.dask` a cluster for dask-jobqueue.
"""

__version__ = "0.1.0"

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

# Every srun loads this file, so it imports nothing until a name is used: not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from stepwire import aio as aio
    from stepwire.srun.api.public import (
        Event,
        Exit,
        Frame,
        Gap,
        Job,
        JobInfo,
        Line,
        Logs,
        NotFound,
        Notice,
        Outcome,
        Step,
        StepEnd,
        StepKey,
        StepwireError,
        TaskExit,
        UnknownOption,
        Unreachable,
        UsageError,
        Verdict,
        logs,
        run,
        submit,
        why,
    )
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("aio", "dask"):
            return import_module(f"stepwire.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'stepwire' has no attribute {name!r}")
        globals()[name] = getattr(import_module("stepwire.srun.api.public"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "aio"})
