"""A step as its hub knows it."""

import time
from collections.abc import Callable
from enum import Enum

from stepwire.daemons.hub.dispatch import Call
from stepwire.fabric.collector import LiveStep
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH
from stepwire.schemas.status import DaemonStatus, StepStatus
from stepwire.schemas.steps import Outcome
from stepwire.schemas.stored import StoredStep

OWNER_PIN = 0


class Phase(Enum):
    RUNNING = "its sources may still send"
    SYNCING = "all sources are through, and the journal is on its way to the disk"
    SYNCED = "only the end record is missing"
    ENDED = "it has its outcome, and stays while readers pin its journal"
    RELEASED = "the hub has forgotten it"


# A step whose journal cannot be written ends early, from any phase.
_NEXT_PHASES = {
    Phase.RUNNING: (Phase.SYNCING, Phase.ENDED),
    Phase.SYNCING: (Phase.SYNCED, Phase.ENDED),
    Phase.SYNCED: (Phase.ENDED,),
    Phase.ENDED: (Phase.RELEASED,),
    Phase.RELEASED: (),
}


class HubStep:
    def __init__(self, stored: StoredStep, live: LiveStep) -> None:
        self.stored = stored
        self.live = live
        self.key = live.key
        self.state = live.state
        self.spec = stored.spec
        self.outcome: Outcome | None = live.state.outcome
        self.phase = Phase.ENDED if self.outcome else Phase.RUNNING
        self.open_to_joiners = bool(stored.run)
        """Its sources come by themselves or never, and the loss of one is not ours to act on."""
        self.source_on = {placement.node: source for source, placement in enumerate(stored.placements)}
        self.routes: dict[int, bytes] = {}
        """The connection of each attached source."""
        self.ready_for_probe: Callable[[], bool] = lambda: True
        """Set where something must first be started on the nodes."""
        self.pids: dict[int, int] = {}
        self.senders: dict[int, bytes] = {}
        self.silences = [0.0] * len(live.inflows)
        self.owner_silence = 0.0
        self.trouble_seconds = 0.0
        self.promised_ranks: set[int] = set()
        self.given_up: set[int] = set()
        self.unsynced: set[str] = set()
        self.sealed_at = live.writer.end
        """Where the end record begins, once there is one."""
        self.job_ending = False
        self.cancelled_ns = 0
        """When its tasks were told to stop. The notice of that comes after their last words and exits."""
        self.cancelled = False
        """By somebody who now waits for its end."""
        self.ending_seconds = 0.0
        self.unstalled_ns = 0
        self.warned_silent: dict[int, int] = {}
        """For each task reported as silent, when it had last been heard."""
        self.kept_open = False
        """Whoever set this has more to record before the end."""
        self.exit: Exit | None = None
        """Set where the launcher knows better than the journal."""
        self.requeues = stored.spec.guard if stored.spec.guard.on_failure == "requeue" else None
        """Of a script: the options by which its failure may be requeued, until that has been ruled on."""

    @property
    def awaits_ruling(self) -> bool:
        """A script has failed by itself. Until its journal ends, nobody takes its job for ended."""
        if not self.requeues or self.key.step != BATCH or self.outcome:
            return False
        verdict, task = self.stored.verdict, self.state.tasks.get(0)
        return bool(task and task.exit and task.exit.failed and (not verdict or verdict.state == "FAILED"))

    def enter(self, phase: Phase) -> bool:
        """False, with no change, where that phase cannot follow the present one."""
        if allowed := phase in _NEXT_PHASES[self.phase]:
            self.phase = phase
        return allowed

    def check_sender(self, call: Call, source: int) -> None:
        identity = call.peer.identity
        if source >= len(self.state.sources):
            raise StepwireError(f"step {self.key} has no source {source}")
        if identity.role == "node" and identity.name not in ("", self.state.sources[source].node):
            raise StepwireError("a node's key speaks for that node only")

    def decide_outcome(self) -> Outcome:
        exit, verdict = self.exit or self.state.worst_exit(), self.stored.verdict
        if verdict and not exit.failed and not self.stored.launched:
            exit = Exit(code=1)
        state = verdict.state if verdict else "FAILED" if exit.failed else "COMPLETED"
        return Outcome(
            state=state, exit=exit, ended_ns=time.time_ns(), reason=verdict.reason if verdict else ""
        )

    def publishers(self) -> list[DaemonStatus]:
        sources = ((self.state.sources[index], pid) for index, pid in self.pids.items())
        return [DaemonStatus("stepd", source.node, pid) for source, pid in sources if source.open]

    def status(self, quota_bytes: int) -> StepStatus:
        writer = self.live.writer
        return StepStatus(
            key=self.key,
            name=self.state.info.name,
            nodes=list(dict.fromkeys(source.node for source in self.state.sources if source.node)),
            task_count=self.state.info.task_count,
            started_ns=self.state.info.started_ns,
            time_limit_seconds=self.spec.time_limit_seconds,
            detached=self.stored.detached,
            viewers=self.live.viewers,
            journal_bytes=writer.size_bytes,
            unread_bytes=self.live.unread_bytes,
            quota_bytes=quota_bytes,
            stalled=self.live.stalled,
        )
