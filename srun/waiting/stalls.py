"""When to ask the judge of hangs about a job that has journals. The hub's own timing is in `JobWatch`."""

import time
from collections.abc import Sequence

from stepwire.daemons.hub.silence import look_seconds, waits_for_reader
from stepwire.schemas.errands import ERRAND_SECONDS, Check, Remark
from stepwire.schemas.ids import StepKey
from stepwire.schemas.steps import StepState
from stepwire.srun.alarms.check import judge_job
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.gather.probes import probe_steps

DEFAULT_SECONDS = 1800.0


def own_limit(states: Sequence[StepState]) -> float | None:
    """A watchdog that cancels or requeues has the first turn."""
    limit = max((state.info.hang_seconds or 0 for state in states), default=0)
    acts = any(state.info.on_hang != "report" for state in states)
    return 2 * limit + ERRAND_SECONDS if limit and acts else limit or None


class Stall:
    """It lasts for as long as the same steps run. After a suspension, the time starts anew."""

    def __init__(self, backend: Backend, keys: list[StepKey], limit: float, *, alone: bool) -> None:
        self.keys, self.limit = keys, limit
        self._backend, self._alone = backend, alone
        self._check_at = 0.0
        self._looked = -float("inf")
        self._written = 0
        self._answered: set[StepKey] = set()
        self._postponed = False

    def restart(self) -> None:
        self._check_at, self._postponed = time.monotonic() + self.limit, False

    def advance(self, written: int) -> Remark | None:
        """Returns the judge's `quiet` or `hung`."""
        if time.monotonic() - self._looked >= look_seconds(self.limit, writing=written != self._written):
            self._written = written
            self._look()
        if time.monotonic() < self._check_at:
            return None
        check = Check(limit_seconds=self.limit, postponed=self._postponed)
        remarks = judge_job(self._backend, self.keys[0], check, acts=False, alone=self._alone)
        self.restart()
        for remark in remarks:
            if remark.kind == "progress":
                self._check_at -= remark.seconds
            elif remark.kind == "postpone":
                self._check_at, self._postponed = time.monotonic() + remark.seconds, True
            elif remark.kind in ("quiet", "hung"):
                return remark
        return None

    def _look(self) -> None:
        """It also starts the clocks by which a node knows for how long a task has been at rest."""
        for key, found in probe_steps(self._backend, self.keys, stacks=False, asked=False).items():
            probes = [] if isinstance(found, str) else found
            # Nodes that have stopped answering may be frozen along with the job.
            if waits_for_reader(probes) and (probes or key in self._answered):
                self.restart()
            self._answered.update([key] if probes else [])
        self._looked = time.monotonic()
