"""One attempt of one job, with all that is recorded of it."""

import re
import time
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from stepwire.daemons.store.runs import recorded_steps
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.runs import Checkout, StepRun
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.comparison.result import RunInfo
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.targets import Target

_MOST_STEPS = 24


def host_pattern(nodes: list[str]) -> re.Pattern[str]:
    names = "|".join(map(re.escape, sorted(set(nodes), key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<![A-Za-z0-9])(?:{names})(?![A-Za-z0-9])")


class Run:
    def __init__(self, target: Target) -> None:
        self.target, self.job, self.catalog = target, target.job, target.catalog
        self.is_plain = files_of(self.catalog, self.job.id) is not None
        self.is_earlier_attempt = target.attempt < self.job.attempt
        self._trouble = ""

    def __str__(self) -> str:
        if self.job.kind == "file":
            return printable(self.job.name)
        step = "" if self.target.step is None else f".{StepKey(0, self.target.step).step_name}"
        return self.job.display_id + step + f"@{self.target.attempt}" * self.target.one_attempt

    @cached_property
    def steps(self) -> list[StepRun]:
        """The script first."""
        try:
            found = [] if self.is_plain else self._records(self.job.id, self.target.attempt)
        except StepwireError as error:
            found, self._trouble = [], printable(str(error))
        return [each for each in found if self.target.step in (None, each.step)]

    def _records(self, job: int, attempt: int) -> list[StepRun]:
        found = {each.step: each for each in recorded_steps(self.catalog.files, job, attempt)}
        return [found[number] for number in sorted(found)]

    @property
    def why_unrecorded(self) -> str:
        if self.steps:
            return ""
        if self.job.kind == "file":
            return f"{self} is a log file"
        if self.is_plain:
            return f"job {self} ran without Stepwire"
        if self._trouble:
            return f"the record of job {self} cannot be read ({self._trouble})"
        if not self.job.started_ns:
            return f"job {self} has not started"
        if self.job.active:
            return f"job {self} has no record yet"
        return f"job {self} has no record, as under an earlier release or `tap`"

    @cached_property
    def checkouts(self) -> list[Checkout]:
        """The last is nearest to the program: a script may go to another repository before its steps."""
        return [self._with_arrays_look(each.checkout) for each in self.steps if each.checkout]

    def _with_arrays_look(self, own: Checkout) -> Checkout:
        array = self.job.array
        if own.dirty is None and array and array.index != array.lowest:
            with suppress(StepwireError):
                first = self.catalog.array_task(array.job, array.lowest)
                for seen in (each.checkout for each in self._records(first.id, first.attempt)):
                    if seen and (seen.root, seen.commit) == (own.root, own.commit):
                        return replace(seen, branch=own.branch)
        return own

    @cached_property
    def keys(self) -> list[StepKey]:
        """Of many steps, the first and the last."""
        keys, half = self.target.steps(), _MOST_STEPS // 2
        return keys if len(keys) <= _MOST_STEPS else keys[:half] + keys[-half:]

    @cached_property
    def states(self) -> list[StepState]:
        found = []
        for key in self.keys:
            with suppress(StepwireError):
                found.append(self.catalog.state(key))
        return found

    @cached_property
    def nodes(self) -> list[str]:
        if self.is_plain or (self.job.nodes and not self.is_earlier_attempt and self.target.step is None):
            return self.job.nodes
        return sorted({source.node for state in self.states for source in state.sources if source.node})

    def info(self) -> RunInfo:
        job = self.job
        state, started_ns, ended_ns = (
            job.state,
            job.started_ns,
            time.time_ns() if job.active else job.ended_ns,
        )
        if self.is_earlier_attempt or self.target.step is not None:
            own = [each for each in self.states if each.info.key.step in (BATCH, self.target.step)]
            state, started_ns = "REQUEUED" if self.is_earlier_attempt else state, 0
            for each in own[:1]:
                started_ns, ended_ns = (
                    each.info.started_ns,
                    each.outcome.ended_ns if each.outcome else ended_ns,
                )
                state = each.outcome.state if each.outcome and not self.is_earlier_attempt else state
        seconds = (ended_ns - started_ns) / 1e9 if 0 < started_ns <= ended_ns else None
        return RunInfo(str(self), printable(job.name), state, started_ns, seconds)
