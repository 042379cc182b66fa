"""The API for asyncio. Arguments and results are those of `stepwire`.

Cancelling `run` or `submit` leaves no job behind. Cancelling a wait or a read does not affect the job.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Generic, Literal, TypeVar, overload

from stepwire.schemas import limits
from stepwire.srun.api import comparison, diagnosis, jobs, steps
from stepwire.srun.api.arguments import Text
from stepwire.srun.api.threads import in_thread
from stepwire.srun.api.types import JobInfo, Outcome, RunOptions, SubmitOptions
from stepwire.srun.api.usage import usage as blocking_usage
from stepwire.srun.api.wait import wait as blocking_wait
from stepwire.srun.comparison.result import Comparison
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.reading import output
from stepwire.srun.reading.events import Event, Frame, Gap, Line
from stepwire.srun.reading.output import LogOptions
from stepwire.srun.reading.targets import Name
from stepwire.srun.usage.types import Usage
from stepwire.srun.waiting.request import Duration, Waited

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Job", "Logs", "Step", "diff", "logs", "run", "submit", "usage", "wait", "why"]

E = TypeVar("E", covariant=True)
_BATCH_BYTES = limits.MIB
_EVENT_BYTES = 256
_BATCH_SECONDS = 0.2


class Logs(Generic[E]):
    """For `async for`, in one task. No thread runs between reads, and a cancelled read loses nothing."""

    def __init__(self, open_logs: Callable[[], output.Logs[E]]) -> None:
        self._open = open_logs
        self._logs: output.Logs[E] | None = None
        self._ready: deque[E] = deque()
        self._ending: Exception | None = None

    def __aiter__(self) -> "Logs[E]":
        return self

    async def __anext__(self) -> E:
        while not self._ready:
            if self._ending:
                ending, self._ending = self._ending, StopAsyncIteration()
                raise ending
            await in_thread(self._fill)
        return self._ready.popleft()

    async def aclose(self) -> None:
        self._ready.clear()
        self._ending = StopAsyncIteration()
        if self._logs:
            self._logs.close()

    async def __aenter__(self) -> "Logs[E]":
        return self

    async def __aexit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        await self.aclose()

    def _fill(self) -> None:
        size, deadline = 0, monotonic() + _BATCH_SECONDS
        try:
            self._logs = self._logs or self._open()
            while size < _BATCH_BYTES and monotonic() < deadline and (event := self._logs.poll()) is not None:
                self._ready.append(event)
                size += _EVENT_BYTES + (len(event.data) if isinstance(event, Line | Frame) else 0)
        except StopIteration:
            self._ending = StopAsyncIteration()
        except Exception as error:  # raised after the events that came before it
            self._ending = error


@overload
def logs(
    job: Name = None,
    *,
    frames: Literal[False] = False,
    events: Literal[False] = False,
    **options: "Unpack[LogOptions]",
) -> Logs[Line | Gap]: ...
@overload
def logs(
    job: Name = None,
    *,
    frames: Literal[True],
    events: Literal[False] = False,
    **options: "Unpack[LogOptions]",
) -> Logs[Frame | Gap]: ...
@overload
def logs(
    job: Name = None, *, frames: bool = False, events: bool, **options: "Unpack[LogOptions]"
) -> Logs[Event]: ...
def logs(
    job: Name = None,
    *,
    frames: bool = False,
    events: bool = False,
    **options: "Unpack[LogOptions]",
) -> Logs[Event]:
    """As `stepwire.logs`, for `async for`. Mistakes in the arguments are raised by the first read."""
    return Logs(lambda: output.open_logs(job, frames, events, options))


class _Handle:
    blocking: steps.Step | jobs.Job

    def __repr__(self) -> str:
        return f"aio.{self.blocking!r}"

    async def signal(self, signal: int | str) -> None:
        await in_thread(lambda: self.blocking.signal(signal))

    async def cancel(self) -> None:
        await in_thread(self.blocking.cancel)

    def logs(self, **options: "Unpack[LogOptions]") -> Logs[Line | Gap]:
        return Logs(lambda: self.blocking.logs(**options))


class Step(_Handle):
    """As `stepwire.Step`, which `blocking` is."""

    def __init__(self, blocking: steps.Step) -> None:
        self.blocking: steps.Step = blocking
        self.id = blocking.id
        self.key = blocking.key

    async def poll(self) -> Outcome | None:
        return await in_thread(self.blocking.poll)

    async def wait(self, timeout: float | None = None) -> Outcome:
        return await in_thread(lambda: self.blocking.wait(timeout))


class Job(_Handle):
    """As `stepwire.Job`, which `blocking` is."""

    def __init__(self, job: int | jobs.Job) -> None:
        self.blocking: jobs.Job = jobs.Job(job) if isinstance(job, int) else job
        self.id = self.blocking.id

    async def info(self) -> JobInfo:
        return await in_thread(self.blocking.info)

    async def members(self) -> list[JobInfo]:
        return await in_thread(self.blocking.members)

    async def wait(self, timeout: float | None = None) -> JobInfo:
        return await in_thread(lambda: self.blocking.wait(timeout))


async def usage(
    job: Name = None, *, step: int | str | None = None, attempt: int | None = None, backend: str | None = None
) -> Usage:
    """As `stepwire.usage`."""
    return await in_thread(lambda: blocking_usage(job, step=step, attempt=attempt, backend=backend))


async def why(
    job: Name = None,
    *,
    step: int | str | None = None,
    attempt: int | None = None,
    stacks: bool | None = None,
    backend: str | None = None,
) -> Verdict:
    """As `stepwire.why`."""
    return await in_thread(
        lambda: diagnosis.why(job, step=step, attempt=attempt, stacks=stacks, backend=backend)
    )


async def wait(
    job: Name = None,
    *,
    events: str | Iterable[str] | None = None,
    grep: str | re.Pattern[str] | None = None,
    hang_after: Duration = None,
    timeout: Duration = None,
    backend: str | None = None,
) -> Waited:
    """As `stepwire.wait`."""
    return await in_thread(
        lambda: blocking_wait(
            job, events=events, grep=grep, hang_after=hang_after, timeout=timeout, backend=backend
        )
    )


async def diff(a: Name = None, b: Name = None, *, backend: str | None = None) -> Comparison:
    """As `stepwire.diff`."""
    return await in_thread(lambda: comparison.diff(a, b, backend=backend))


async def run(
    command: Sequence[Text], *, env: Mapping[str, str] | None = None, **options: "Unpack[RunOptions]"
) -> Step:
    """As `stepwire.run`."""
    return Step(await in_thread(lambda: steps.run(command, env=env, **options), undo=steps.Step.cancel))


async def submit(
    script: Text | None = None, *, env: Mapping[str, str] | None = None, **options: "Unpack[SubmitOptions]"
) -> Job:
    """As `stepwire.submit`."""
    return Job(await in_thread(lambda: jobs.submit(script, env=env, **options), undo=jobs.Job.cancel))
