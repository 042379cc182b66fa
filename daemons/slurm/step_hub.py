"""A hub for one step of a real Slurm. It lives as long as the step, so a cluster needs no standing daemon."""

import os
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from stepwire.daemons import processes
from stepwire.daemons.home import Home, host_name, make_runtime_folder, runtime_root
from stepwire.daemons.hub.dispatch import NODES, VIEWERS, Call
from stepwire.daemons.hub.hosted import HostedStep
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.jobs.building import user_name
from stepwire.daemons.jobs.catalog import Catalog
from stepwire.daemons.slurm import records
from stepwire.fabric.disk import remove_file, remove_folder
from stepwire.fabric.net.keys import new_pair
from stepwire.fabric.net.sockets import new_token
from stepwire.schemas.contact import Identity
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import ArrayMember, Job, JobFacts, Share
from stepwire.schemas.messages import (
    FabricStatus,
    Forward,
    GetStatus,
    JoinStep,
    LoggerStarted,
    StepStarted,
    Waiting,
)
from stepwire.schemas.specs import Owner, StepSpec
from stepwire.schemas.status import DaemonStatus
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.stored import Settings, StoredStep, Verdict

NEVER_JOINED = "its output took Slurm's own path"
_CUT_SHORT = "Slurm ended its publisher before that had finished"
_STRAGGLER_SECONDS = 1.5
_FAREWELL_SECONDS = 5.0
_FORGET_SECONDS = 600.0


class StepHub:
    def __init__(
        self, home: Home, settings: Settings, spec: StepSpec, owner: Owner | None, kind: str
    ) -> None:
        """`kind` is the job's: srun if this step is all of it, sbatch for its script, and else salloc."""
        self._home = home
        self._settings = settings
        self._spec = spec
        self._owner = owner
        self._kind = kind
        self._folder = f"{runtime_root()}/step-{new_token():x}"
        make_runtime_folder(self._folder)
        home.runtime = self._folder
        # Only Slurm says when a node is dead.
        self.hub = hub = Hub(home, replace(settings, node_silence_seconds=float("inf")), self._folder)
        hub.host.recoverable = False
        keys, node_keys = new_pair(), new_pair()
        # Which nodes will come is Slurm's secret, so they share a key that can only publish.
        holders = {keys.public: Identity("owner"), node_keys.public: Identity("node")}
        ports = range(settings.ports[0], settings.ports[1] + 1) if settings.ports else None
        try:
            contact = hub.listen(
                settings.listen or "*",
                ports,
                new_pair(),
                holders.get,
            )
        except StepwireError:
            remove_folder(self._folder)
            raise
        self.contact = replace(contact, keys=keys)
        self.node_contact = replace(contact, keys=node_keys)
        self.step: HostedStep | None = None
        self.on_start: Callable[[HostedStep], None] = lambda step: None
        self.called_off = ""
        """Why the tasks must not run."""
        self._job: Job | None = None
        self._launcher_ended: float | None = None
        self._terminated = False
        hub.dispatcher.on(JoinStep, self._join, NODES)
        hub.dispatcher.on(Forward, self._forward, once=True)
        hub.dispatcher.on(GetStatus, self._status, VIEWERS)
        hub.host.on_ended.append(self._ended)

    def slurm_is_ending_the_job(self) -> None:
        """Slurm has sent us SIGTERM, as it has to everything in the job."""
        self._terminated = True
        if self.step:
            self.step.job_ending = True
            self.step.stored.verdict = self.step.stored.verdict or Verdict("CANCELLED", "ended by Slurm")

    def launcher_ended(self, exit: Exit | None) -> None:
        self._launcher_ended = time.monotonic()
        if self.step and exit:
            recorded = self.step.state.worst_exit()  # it tells a signal from a code, which srun's does not
            self.step.exit = recorded if recorded.shell_code == exit.shell_code else exit

    def serve(self, between_turns: Callable[[], None] = lambda: None) -> None:
        """Returns when the launcher has ended, the journal is complete, and nobody needs the hub."""
        unneeded_since = None
        while True:
            between_turns()
            now = time.monotonic()
            if self._launcher_ended is not None:
                if self.step is None:
                    return
                self._wind_up(self.step, now - self._launcher_ended)
                if self.step.outcome and not self.hub.loggers.loggers:
                    unneeded_since = unneeded_since or now
                    patience = _FAREWELL_SECONDS if self._terminated else _FORGET_SECONDS
                    if self.called_off or not self.hub.host.steps or now - unneeded_since > patience:
                        return
            self.hub.turn()

    def close(self) -> None:
        if self.step:
            remove_file(records.address_path(self._home, self.step.key))
        self.hub.close()
        remove_folder(self._folder)
        trash = self.hub.host.disk.trash
        try:
            records.sweep(self._home, self._settings, trash)
        except (OSError, StepwireError):
            pass  # the next hub will
        trash.close()

    def _wind_up(self, step: HostedStep, seconds: float) -> None:
        for index, source in enumerate(step.state.sources):
            if source.open and not source.joined_ns:
                self.hub.host.lose(step, index, NEVER_JOINED)
            elif source.open and seconds > _STRAGGLER_SECONDS:
                self.hub.host.lose(step, index, _CUT_SHORT)
        if step.held_open:
            step.held_open = False
            self.hub.host.try_end(step)

    def _join(self, call: Call, request: JoinStep) -> StepStarted | Waiting:
        step = self.step = self.step or self._open(request)
        if step.key != request.step:
            raise StepwireError(f"this collector serves step {step.key}")
        if not step.stored.launched:
            logger = self.hub.loggers.loggers.get(step.stored.logger)
            if step.stored.file_error:
                self.called_off = step.stored.file_error
                self.hub.host.terminate(step, Verdict("FAILED", self.called_off), signal.SIGKILL)
                raise NotFound(self.called_off)
            if logger and not logger.ready:
                return Waiting()
            step.stored.launched = True
            self.on_start(step)
        return StepStarted(step.key)

    def _open(self, request: JoinStep) -> HostedStep:
        key, home = request.step, self._home
        leads = self._kind == "srun" or (key.step == BATCH and not key.attempt)
        if os.path.exists(f"{home.jobs}/{key.folder}"):
            records.set_aside(home, str(key.job) if leads else key.folder)
        job = self._job = self._describe_job(request)
        info = StepInfo(
            key=key, name=self._spec.name, task_count=request.task_count, started_ns=time.time_ns()
        )
        stored = StoredStep(
            info=info,
            placements=[Placement()] * request.source_count,
            spec=self._spec,
            facts=JobFacts.of(job),
            owner=self._owner,
            detached=self._owner is None and key.step != BATCH,
            run="slurm",
            logger=new_token() if self._spec.logger else 0,
            started_clock=time.monotonic(),
        )
        step = self.hub.host.open(stored)
        step.held_open = True  # until the launcher has ended, whose exit code counts
        records.write_address(
            home, key, records.HubAddress(processes.this_process(), self.hub.contact, self.contact)
        )
        if self._spec.logger:
            self.hub.loggers.start(stored.facts, key, self._spec.logger, stored.logger)
        return step

    def _describe_job(self, request: JoinStep) -> Job:
        key = request.step
        try:
            job = Catalog(self.hub.host.disk).job(key.job)
        except StepwireError:
            job = Job(
                id=key.job,
                name=request.job_name,
                user=user_name(),
                kind=self._kind,
                submitted_ns=time.time_ns(),
            )
        if self._kind != "salloc" or job.state != "RUNNING" or job.attempt != key.attempt:
            if request.array:
                array, index = request.array
                job.array = ArrayMember(job=array, index=index, count=1, lowest=index, highest=index)
            job.state, job.attempt, job.started_ns, job.ended_ns = "RUNNING", key.attempt, time.time_ns(), 0
            records.write_job(self._home, job)
        return job

    def _ended(self, step: HostedStep) -> None:
        job, outcome = self._job, step.outcome
        if job and outcome and self._kind != "salloc":
            job.state, job.exit, job.ended_ns, job.reason = (
                outcome.state,
                outcome.exit,
                outcome.ended_ns,
                outcome.reason,
            )
            job.shares = tuple(
                Share(each.node, len(each.tasks), len(each.tasks)) for each in step.state.placements()
            )
            try:
                records.write_job(self._home, job)
            except OSError:
                pass  # readers work it out from the steps

    def _forward(self, call: Call, request: Forward) -> LoggerStarted:
        if self.step is None:
            raise NotFound("the step has not begun")
        facts = self.step.stored.facts
        return LoggerStarted(self.hub.loggers.start(facts, self.step.key, request.spec, request.token))

    def _status(self, call: Call, request: GetStatus) -> FabricStatus:
        daemons, steps = [DaemonStatus("controller", host_name(), os.getpid())], []
        if (step := self.step) and not step.outcome:
            steps.append(step.status(self.hub.host.collector.quota_bytes))
            daemons += [
                DaemonStatus("stepd", step.state.sources[source].node, pid)
                for source, pid in step.pids.items()
            ]
        daemons += [
            DaemonStatus("logger", host_name(), each.pid) for each in self.hub.loggers.loggers.values()
        ]
        size = sum(each.journal_bytes for each in steps)
        return FabricStatus(daemons, [], steps, size, self.hub.server.dropped, [self.contact.control])
