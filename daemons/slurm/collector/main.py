"""The one collector of a real Slurm's job on the host that calls srun. Its loop uses only local files."""

import os
import random
import time
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.deadline import do_on_thread
from stepwire.daemons.host.home import Home, host_name, user_name
from stepwire.daemons.hub.dispatch import VIEWERS, Call
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import HubStep
from stepwire.daemons.recording.recorder import Recorder
from stepwire.daemons.slurm.archive.archiver import Archiver
from stepwire.daemons.slurm.collector.job_details import add_job_details
from stepwire.daemons.slurm.collector.script_alarms import leave_alarm
from stepwire.daemons.slurm.collector.slurm_steps import SlurmSteps
from stepwire.daemons.slurm.collector.spool import SEGMENT_BYTES, Spool
from stepwire.daemons.slurm.job_folder import LISTENING, JobFolder, Listening, ScriptEnd
from stepwire.daemons.slurm.records import HubAddress
from stepwire.daemons.slurm.says.messages import Event, messages_in
from stepwire.daemons.slurm.site_config import srun_port_range
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import open_private, read_file, replace_file, write_all
from stepwire.fabric.net.keys import new_pair
from stepwire.schemas.contact import Identity
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit, Frame, TaskExited
from stepwire.schemas.ids import BATCH, FIRST_TAPPED_STEP
from stepwire.schemas.jobs import ArrayMember, Job, JobFacts, Share
from stepwire.schemas.messages import FabricStatus, GetStatus, JoinStep
from stepwire.schemas.runs import Invocation
from stepwire.schemas.status import DaemonStatus
from stepwire.schemas.stored import ENDED_BY_SLURM, JOB_FORMAT, EarlyEnd, StoredJob

_BY_SLURM = EarlyEnd("CANCELLED", ENDED_BY_SLURM)
_SCRIPT_ENDED = EarlyEnd("CANCELLED", "the job's script ended")
_STEP_CUT = "the job's script ended while this step ran on {}: as under plain Slurm, later output is not kept"
_SCRIPT_CUT = "the end of the script's output on {} could not be read: the job's output file has it"
_IDLE_SECONDS = 3.0
"""For an allocation, whose next srun may follow soon."""
_FOLLOWER_SECONDS = 3.0
_ENDING_JOB_SECONDS = 2.0
_LONE_STEP_SECONDS = 600.0
"""How long the state folder may fail before the journals are given up: with a job waiting, and without."""
_SLOW_FOLDER_SECONDS = 30.0
"""How long a job's end waits for a state folder that works, but slowly."""
_CLOSE_SECONDS = 2.0
_RECORDING_SECONDS = 1.0


class JobCollector:
    def __init__(self, folder: JobFolder) -> None:
        self._folder = folder
        self._setup = setup = folder.setup()
        spool = Home(folder.path)
        spool.runtime = folder.path
        settings = replace(
            setup.settings,
            node_silence_seconds=float("inf"),  # only Slurm says when a node is dead
            step_quota_bytes=min(setup.settings.step_quota_bytes, 8 * SEGMENT_BYTES),
        )
        self._hub = hub = Hub(spool, settings, folder.path)
        self._listening = self._listen()
        self._archiver = Archiver(folder.spool, setup.state, setup.settings)
        self._spool = Spool(folder.path, hub.step_table, self._archiver)
        self._steps = SlurmSteps(hub, folder, self._archiver, self._describe, setup.state)
        self._recorder = Recorder(hub, self._invocation_of, self._keep_file)
        self._began = time.monotonic()
        self._job: StoredJob | None = None
        self._script_end: ScriptEnd | None = None
        self._script_over_seconds = self._idle_seconds = self._trouble_seconds = self._behind_seconds = 0.0
        self._timer = processes.ResumeTimer()
        hub.readers[self._archiver.fd] = self._archived
        hub.on_tick.append(self._tick)
        hub.watchdog.job_record = lambda _: self._job.job if self._job else None
        hub.watchdog.errand_variables = {  # the job's own may be missing, as after --export=NONE
            b"STEPWIRE_HOME": os.path.dirname(setup.home),
            b"STEPWIRE_CLUSTER": os.fsencode(setup.cluster),
        }
        hub.step_table.on_event.append(self._recorded)
        hub.step_table.on_ended.append(self._ended)
        hub.dispatcher.on(GetStatus, self._status, VIEWERS)
        self._recover()

    def run(self) -> None:
        host = self._hub.step_table
        while self._hub.watchdog.busy or self._is_recording() or not self._may_leave():
            self._hub.turn()
            self._steps.advance()
            self._spool.offer(host.steps)
        self._recorder.close()
        self._archiver.close(0 if self._archiver.trouble else _CLOSE_SECONDS)
        self._keep_log()
        self._folder.remove()

    def _is_recording(self) -> bool:
        """Only a job that is over at once could end before its record is made."""
        return self._recorder.busy and time.monotonic() - self._began < _RECORDING_SECONDS

    def _invocation_of(self, step: HubStep) -> Invocation | None:
        record = self._folder.launch(step.stored.token)
        return record.invocation if record else None

    def _keep_file(self, job: int, name: str, data: bytes) -> None:
        self._archiver.keep_file(name, data)
        replace_file(f"{self._folder.spool}/{job}/{name}", data)  # for a successor

    def _listen(self) -> Listening:
        last = self._folder.listening()
        keys = last or Listening(contact=None, server=new_pair(), owner=new_pair(), node=new_pair())
        # Which nodes will come is Slurm's secret, so they share a key that can only publish.
        holders = {keys.owner.public: Identity("owner"), keys.node.public: Identity("node")}
        where, ports = self._setup.settings.listen or "*", [0, 0, 0]
        if allowed := self._setup.settings.ports or srun_port_range():
            ports = random.sample(range(allowed[0], allowed[1] + 1), max(0, allowed[1] + 1 - allowed[0]))
        if known := keys.contact:
            ports[:0] = [int(each.rpartition(":")[2]) for each in (known.control, known.ingest, known.feed)]
        try:
            contact = self._hub.listen(where, ports, keys.server, holders.get)
            listening = replace(keys, contact=contact, everywhere=where in ("*", "0.0.0.0"))
        except StepwireError as error:
            processes.log(str(error))
            listening = replace(keys, contact=None)
        if listening != last:
            replace_file(self._folder.listening_path, LISTENING.dumps(listening))
        return listening

    def _recover(self) -> None:
        catalog = Catalog(self._hub.step_table.disk)
        for job in catalog.job_ids():
            with suppress(StepwireError):
                self._record(catalog.stored_job(job))
        self._hub.step_table.recover()
        self._hub.loggers.recover()
        self._steps.recover()
        self._spool.recover()
        for step in list(self._hub.step_table.steps.values()):
            if step.outcome:
                self._ended(step)

    def _describe(self, join: JoinStep) -> JobFacts:
        key, setup, now_ns = join.step, self._setup, time.time_ns()
        array = join.array and ArrayMember(
            job=join.array[0], index=join.array[1], count=1, lowest=join.array[1], highest=join.array[1]
        )
        stored = self._job or StoredJob(
            job=Job(
                id=key.job,
                name=setup.name,
                user=user_name(),
                kind=setup.kind,
                state="RUNNING",
                attempt=key.attempt,
                array=array or None,
                submitted_ns=setup.submitted_ns or now_ns,
                started_ns=now_ns,
                time_limit_seconds=setup.time_limit_seconds,
            ),
            token=setup.token,
        )
        if self._job is None:
            add_job_details(stored.job, os.environ, setup.script.parent.pid if setup.script else None)
        if stored.job.id != key.job:
            raise StepwireError(f"this collector serves job {stored.job.id}")
        if key.step < FIRST_TAPPED_STEP:
            stored.next_step = max(stored.next_step, key.step + 1)
        self._record(stored)
        return JobFacts.of(stored.job)

    def _record(self, stored: StoredJob) -> None:
        self._job, listening = stored, self._listening
        with suppress(OSError):  # only a successor would miss it
            replace_file(f"{self._folder.spool}/{stored.job.id}/job", JOB_FORMAT.dumps(stored))
        remote = replace(listening.contact, keys=listening.owner) if listening.contact else self._hub.contact
        self._archiver.describe(stored, HubAddress(processes.this_process(), self._hub.contact, remote))

    def _recorded(self, step: HubStep, event: Frame) -> None:
        if step.key.step == BATCH:
            leave_alarm(self._folder, event)
        if isinstance(event, TaskExited) and step.key.step == BATCH:
            self._watch_script(0)
            if self._script_end and self._script_end.by_slurm:
                # The signals are those of scancel. Only Slurm's line in the script's output differs.
                lines = Catalog(self._hub.step_table.disk).last_lines(step.key)
                requeued = messages_in(lines, Event.REQUEUED)
                step.stored.verdict = replace(_BY_SLURM, state="REQUEUED") if requeued else _BY_SLURM

    def _ended(self, step: HubStep) -> None:
        if self._setup.kind != "srun" and step.key.step != BATCH:
            return
        assert step.outcome
        if self._job:
            job, outcome = self._job.job, step.outcome
            # REQUEUED is no job's state.
            job.state = _BY_SLURM.state if outcome.state == "REQUEUED" else outcome.state
            job.reason = outcome.reason
            job.exit, job.ended_ns = outcome.exit, outcome.ended_ns
            placements = step.state.placements()
            shares = tuple(Share(each.node, len(each.tasks), len(each.tasks)) for each in placements)
            job.shares = job.shares or shares
            self._spool.offer({step.key: step})  # first, so that the job's end is recorded after it
            self._record(self._job)

    def _archived(self) -> None:
        self._archiver.collect()
        self._spool.tidy()

    def _tick(self, seconds: float, now: float) -> None:
        self._timer.postpone()
        self._steps.tick()
        self._spool.tidy()
        self._watch_script(seconds)
        unused = not self._folder.launch_tokens()
        self._idle_seconds = self._idle_seconds + seconds if unused else 0
        self._behind_seconds += seconds if self._script_end and not self._spool.archived else 0
        waited_for = self._archiver.trouble and (self._script_end or unused)
        self._trouble_seconds = self._trouble_seconds + seconds if waited_for else 0

    def _watch_script(self, seconds: float) -> None:
        if (script := self._setup.script) is None:
            return
        end = self._script_end = self._script_end or self._folder.script_end()
        if end is None and not processes.is_alive(script.parent):
            end = self._script_end = ScriptEnd(Exit(signal=9), by_slurm=True)
        if end:
            os.utime(self._folder.path)  # tells the script's parent that waiting is of use
            self._script_over_seconds += seconds
            if not end.by_slurm:
                self._steps.end(_SCRIPT_ENDED, _STEP_CUT, Exit(signal=15), script=False)
            if self._script_over_seconds > _FOLLOWER_SECONDS:
                state = "FAILED" if end.exit.failed else "COMPLETED"
                verdict = _BY_SLURM if end.by_slurm else EarlyEnd(state)
                self._steps.end(verdict, _SCRIPT_CUT, end.exit, script=True)

    def _may_leave(self) -> bool:
        kind, steps = self._setup.kind, self._hub.step_table.steps.values()
        patience = _ENDING_JOB_SECONDS if kind == "sbatch" else _LONE_STEP_SECONDS
        if kind == "sbatch" and (end := self._script_end):
            # A step whose journal cannot be ended, or whose srun is stuck, must not keep the job.
            late = self._script_over_seconds > _FOLLOWER_SECONDS + _ENDING_JOB_SECONDS
            running = end.by_slurm and any(not (step.outcome or step.live.trouble) for step in steps)
            if running or (steps and not late):
                return False
            archived = self._spool.archived and (self._job is not None or late)
            return archived or self._trouble_seconds > patience or self._behind_seconds > _SLOW_FOLDER_SECONDS
        if kind == "sbatch" or not (self._spool.empty or self._trouble_seconds > patience):
            return False
        waited = self._idle_seconds >= _IDLE_SECONDS or (kind == "srun" and self._job is not None)
        if not waited or self._folder.launch_tokens() or (lock := self._folder.lock_out_users()) is None:
            return False
        if recorded := self._folder.launch_tokens():  # by an srun that has let go of the lock just now
            os.close(lock)
        return not recorded

    def _keep_log(self) -> None:
        if text := read_file(self._folder.log):
            home, flags = self._setup.state.home, os.O_WRONLY | os.O_APPEND
            do_on_thread(lambda: write_all(open_private(home().log, flags), [text]), 0.5)

    def _status(self, call: Call, request: GetStatus) -> FabricStatus:
        host, daemons = self._hub.step_table, [DaemonStatus("controller", host_name(), os.getpid())]
        running = [step for step in host.steps.values() if not step.outcome]
        daemons += [each for step in running for each in step.publishers()]
        steps = [step.status(host.collector.quota_bytes) for step in running]
        endpoints = [self._listening.contact.control] if self._listening.contact else []
        size = sum(step.live.writer.end for step in running)
        return FabricStatus(daemons, [], steps, size, self._hub.server.dropped, endpoints)


def run_collector(folder: JobFolder) -> None:
    processes.ignore_signals()
    try:
        collector = JobCollector(folder)
    except (OSError, StepwireError) as error:  # its folder is full or gone, and the keeper tries again
        processes.log(f"cannot start a collector: {error}")
        if folder.listening() is None or folder.lock_out_users() is not None:
            folder.remove()
    else:
        collector.run()
