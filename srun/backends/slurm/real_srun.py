"""Starting a real srun, with its job's collector and a standby that attends to it if we are killed."""

import os
import re
import signal
import stat
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import slurm_root, user_name
from stepwire.daemons.host.settings import read_settings
from stepwire.daemons.slurm.job_folder import JobFolder, JobSetup, LaunchRecord
from stepwire.daemons.slurm.job_keeper import ensure_keeper
from stepwire.daemons.slurm.link import NodeLink
from stepwire.daemons.slurm.ports import tracks_by_process_group
from stepwire.fabric.net.sockets import new_token
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import STDERR, STDOUT
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.specs import Owner
from stepwire.srun.backends.slurm.command import (
    Unseen,
    choose_route,
    real_flag,
    real_srun,
    step_name,
)
from stepwire.srun.backends.slurm.srun_parent import RealSrun
from stepwire.srun.console.wiring import Plan, plan_streams
from stepwire.srun.options import Options, forwarding
from stepwire.srun.options.guard import guard_of
from stepwire.srun.options.privacy import privacy_of
from stepwire.srun.site import in_own_job

_SLURMS_INPUT_BYTES = 512 * 1024


def plan_output(options: Options, cwd: bytes, *, attached: bool) -> Plan:
    """Raises if a file whose name is known already cannot be opened. Input is the real srun's."""
    plan = plan_streams(replace(options, input=b"none"), {}, cwd, attached=attached)
    for route in (plan.wiring.logger.stdout, plan.wiring.logger.stderr) if plan.wiring.logger else ():
        path = os.path.join(route.base, route.pattern) if route else b"%"
        if not re.search(rb"[%\\]", path) and (
            os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)
        ):
            from stepwire.daemons.logger.files import OutputFile

            OutputFile(path, truncate=False, keep_open=False, environ={})
    return plan


def _job_facts(options: Options, environ: Mapping[str, str], job: int | None, name: str) -> JobFacts:
    array, index = environ.get("SLURM_ARRAY_JOB_ID", ""), environ.get("SLURM_ARRAY_TASK_ID", "")
    in_array = job is not None and array.isdecimal() and index.isdecimal()
    job_name = os.fsencode(environ.get("SLURM_JOB_NAME", "")).decode(errors="replace")[:1024]
    return JobFacts(
        id=job or 0,
        name=(job_name if job else "") or name,
        user=user_name(),
        sluid=environ.get("SLURM_JOB_SLUID", "") if job else "",
        array_job=int(array) if in_array else None,
        array_index=int(index) if in_array else None,
    )


def _may_get_much_input(options: Options) -> bool:
    """More than Slurm buffers, for all tasks."""
    name = options.input or b"all"
    if name == b"none" or name.isdigit() or b"%" in name:
        return False
    try:
        status = os.fstat(0) if name == b"all" else os.stat(name)
    except OSError:
        return False
    is_stream = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
    return is_stream or status.st_size > _SLURMS_INPUT_BYTES


def spare_discarded_output() -> None:
    """In a job whose output goes to /dev/null, the script's pipes are for its own lines."""
    folder = os.environ.get("STEPWIRE_JOB_DISCARDS")
    for fd in (1, 2) if folder else ():
        with suppress(OSError):
            if os.path.samestat(os.fstat(fd), os.stat(f"{folder}/discarded.{fd}")):
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


class Launched:
    """Made before the launch, which `start` does."""

    def __init__(
        self, options: Options, plan: Plan, environ: Mapping[str, str], cwd: bytes, token: int = 0
    ) -> None:
        """`token` is that of a launch that has happened already."""
        job = None if in_own_job(environ) else options.jobid
        self._privacy = privacy_of(options, environ, attached=plan.wiring.attached)
        if plan.wiring.attached:
            spare_discarded_output()
        self.plan = plan
        self.quiet = options.quiet
        self.token = token or new_token() | 2
        self.route = choose_route(options, plan.wiring.logger, environ)
        self.verbose = real_flag(options, "verbose") is not None or "SLURM_DEBUG" in environ
        self.may_have_helper = not self.route.published
        self.environ = environ
        self.pipes: dict[int, int] = {}
        """The reading ends of the real srun's stdout and stderr."""
        self._options = options
        self._guard = guard_of(options)
        self._context = self._guard.context({os.fsencode(k): os.fsencode(v) for k, v in environ.items()}, cwd)
        self._name = step_name(options, job is not None)
        self.facts = _job_facts(options, environ, job, self._name)
        home = os.fsencode(slurm_root())
        settings = read_settings(environ)
        self.folder = JobFolder.of_job(home, str(job or f"launch {self.token}"))
        self.progress_path = self.folder.progress_path(self.token)
        setup = JobSetup(
            home=home,
            settings=settings,
            kind="salloc" if job else "srun",
            name=self.facts.name,
            submitted_ns=0 if job else time.time_ns(),
        )
        contact, everywhere = self.folder.contact, False
        try:
            self._lock = self.folder.enter(setup)
            ensure_keeper(self.folder)
            if (listening := self.folder.await_listening()).contact:
                contact, everywhere = replace(listening.contact, keys=listening.node), listening.everywhere
        except (OSError, StepwireError) as error:
            if not token:
                raise Unseen(str(error)) from None
        self.link = link = NodeLink(
            launch=self.token,
            contact=contact,
            home=home,
            collector_node=environ.get("SLURMD_NODENAME", ""),
            local_contact=self.folder.contact,
            forwarding=replace(forwarding(options, cwd), never=plan.wiring.never_forward),
            listens_everywhere=everywhere,
            mirrored=self.route.mirrored,
            holds_tasks=self.route.published and not self.route.held and _may_get_much_input(options),
            kills_on_bad_exit=options.kill_on_bad_exit,
            wait_seconds=options.wait_seconds,
            tasks_may_leave_group=not (self.route.held or tracks_by_process_group()),
        )
        piped = [STDERR] if self.route.mirrored else [STDOUT, STDERR]
        self.command = *real_srun(options, self.route, link, environ), piped
        self.keeps_screen = False
        """Whoever takes over can write to the caller's stdout and stderr too."""
        self._process: Owner | None = None
        self._standby = self._lifeline = 0
        self._other_attendant = 0
        self._returncode: Callable[[], int | None] = lambda: None

    def start(self, stdin: int, take_over: Callable[[], None]) -> RealSrun:
        """`take_over` runs in the standby, should this process die."""
        argv, environment, piped = self.command
        real = RealSrun(argv, environment, stdin, piped)
        self.pipes, self._process = real.pipes, processes.identify(real.pid)
        with suppress(OSError):  # the job goes on without a standby, and without a journal
            self._start_standby(take_over)
        self._other_attendant, self._returncode = self._standby, real.wait
        self.record(detached=not self.plan.wiring.owned)
        return real

    def adopt(
        self, pid: int, pipes: dict[int, int], parent: int, returncode: Callable[[], int | None]
    ) -> None:
        """In place of `start`, for a real srun whose parent is a thin one."""
        self.pipes, self._process = pipes, processes.identify(pid)
        self._other_attendant, self._returncode, self.keeps_screen = parent, returncode, True
        self.record(detached=False)

    def idle_input(self) -> int:
        """Slurm 22.05's slurmstepd crashes if srun's input ends while tasks read from files of their own.

        This pipe's reader is its writer too, so it does not end even if we are killed.
        """
        if b"%" not in (self._options.input or b""):
            return 0
        return os.open(f"/proc/self/fd/{os.pipe()[0]}", os.O_RDWR)

    def record(self, *, detached: bool) -> None:
        assert self._process
        attendants = [os.getpid(), *([self._other_attendant] if self._other_attendant else [])]
        record = LaunchRecord(
            name=self._name,
            launcher=self._process,
            attendants=tuple(map(processes.identify, attendants)),
            prints=not self.route.mirrored,
            detached=detached,
            holds_tasks=self.link.holds_tasks,
            may_have_helper=self.may_have_helper,
            warn_silent_seconds=self._options.warn_silent,
            guard=self._guard,
            context=self._context,
            privacy=self._privacy,
        )
        with suppress(OSError):
            self.folder.write_launch(self.token, record)

    def signal(self, number: int) -> None:
        if self._process and not self.has_ended():
            processes.signal_all([self._process.pid], number)

    def has_ended(self) -> bool:
        return self._process is None or not processes.is_alive(self._process)

    def wait(self) -> Exit | None:
        """None once the real srun's parent is gone."""
        returncode = self._returncode()
        return None if returncode is None else Exit.from_returncode(returncode)

    def close(self) -> None:
        if self._standby:
            os.kill(self._standby, signal.SIGKILL)
            os.waitpid(self._standby, 0)
        os.close(self._lock)

    def _start_standby(self, take_over: Callable[[], None]) -> None:
        theirs, self._lifeline = os.pipe()

        def stand_by() -> None:
            processes.ignore_signals()
            processes.let_go_of_caller()
            os.read(theirs, 1)
            take_over()

        self._standby = processes.fork("standby", stand_by, keep=[theirs, self._lock, *self.pipes.values()])
        os.close(theirs)
