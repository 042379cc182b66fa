"""One job under --hang-after or --on-failure: when to look at it, and when to have an errand judge it."""

import re
from collections.abc import Callable, Sequence
from itertools import islice

from stepwire.daemons.hub.silence import Silence, waits_for_reader
from stepwire.daemons.hub.step import HubStep
from stepwire.fabric.net.sockets import new_token
from stepwire.schemas.errands import Check, Finding
from stepwire.schemas.ids import BATCH
from stepwire.schemas.messages import Probe, ProbeReport, Waiting

_AWAY_SECONDS = 5.0
_PROBES_AT_ONCE = 16
_FIRST_STRANDED_SECONDS = 15.0
_MOST_STRANDED_SECONDS = 300.0
"""For how long all must have waited, after a task has failed, before its step is ended."""
_MPI_DAEMON = re.compile(r"(orted|prted)$|hydra_")


def is_observable(step: HubStep) -> bool:
    """Whether its output would reach us now."""
    live = step.live
    unheard = max(step.silences, default=0) >= _AWAY_SECONDS
    present = any(source.joined_ns and source.open for source in step.state.sources)
    return present and not (live.stalled or live.trouble or unheard or step.stored.verdict)


def is_heard(step: HubStep) -> bool:
    """Output that takes Slurm's path has no heartbeats."""
    sources = enumerate(step.state.sources)
    return not step.routes or any(
        each.joined_ns and each.open and not step.silences[n] for n, each in sources
    )


def watched_among(steps: Sequence[HubStep]) -> list[HubStep]:
    """Those of a job's running steps whose options count, the largest first. A script's do between steps."""
    scripts = [step for step in steps if step.key.step == BATCH and step.spec.guard.hang_seconds]
    launched = [step for step in steps if step.key.step != BATCH]
    if scripts:  # mpirun discards what the srun of its daemons says, and so our notices
        launched = [step for step in launched if not _MPI_DAEMON.match(step.state.info.name)]
    watched = [step for step in launched or scripts if step.spec.guard.hang_seconds]
    return sorted(watched, key=lambda step: -step.state.info.task_count)


class JobWatch:
    """It lasts for as long as the same steps run: the start or the end of one is progress."""

    def __init__(self, steps: Sequence[HubStep], *, after_failure: bool = False) -> None:
        self.steps, self.after_failure = steps, after_failure
        self.watched = watched_among(steps)
        limits = (step.spec.guard.hang_seconds or 0 for step in self.watched)
        self.limit = _FIRST_STRANDED_SECONDS if after_failure else max(limits)
        self.silence = Silence()
        self.told: Finding | None = None
        self._postponed = False
        self._check_at_seconds = self.limit
        self._looks: dict[HubStep, Probe] = {}
        self._waits_for_reader = False
        self._end = 0
        self._grown_seconds = 0.0

    def advance(self, seconds: float, gather: Callable[[Probe], ProbeReport | Waiting]) -> bool:
        """Returns whether it is time for a check."""
        end = sum(step.live.writer.end for step in self.steps)
        self._grown_seconds, self._end = 0 if end != self._end else self._grown_seconds + seconds, end
        counts = all(map(is_observable, self.steps))
        if not self.silence.advance(seconds, counts=counts, heard=any(map(is_heard, self.steps))):
            self._looks = {}
            return False
        if not self._looks and self.silence.wants_look(self.limit, writing=self._grown_seconds < 2):
            self._looks = {step: Probe(step.key, new_token()) for step in self.steps}
            self._waits_for_reader = False
        for step, probe in list(islice(self._looks.items(), _PROBES_AT_ONCE)):
            if isinstance(report := gather(probe), ProbeReport):
                del self._looks[step]
                # Without a publisher nobody can answer. The errand then asks Slurm.
                self._waits_for_reader |= bool(step.routes) and waits_for_reader(report.tasks)
                if not self._looks:
                    self.silence.looked(self._waits_for_reader)
        return self.silence.seconds >= self._check_at_seconds and not self._waits_for_reader

    def begin_check(self) -> Check:
        self._check_at_seconds = self.silence.seconds + self.limit
        return Check(
            limit_seconds=self.limit,
            paused_seconds=self.silence.paused_seconds,
            ends={step.key.step: step.live.writer.end for step in self.steps},
            told=self.told,
            postponed=self._postponed,
            after_failure=self.after_failure,
        )

    def progressed(self, seconds_ago: float) -> None:
        self.silence.progressed(seconds_ago)
        self._check_at_seconds, self.told, self._postponed = self.limit, None, False

    def be_patient(self) -> None:
        """Tasks that go on working without the failed one are checked ever less often."""
        self.limit = min(_MOST_STRANDED_SECONDS, self.limit * 1.25)

    def postpone(self, seconds: float) -> None:
        self._check_at_seconds, self._postponed = self.silence.seconds + seconds, True
