"""All that srun does before the launch: it finds the job's collector, and records the step for it."""

import os
import re
import stat
import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.forks import Line
from stepwire.daemons.host.home import slurm_root, user_name
from stepwire.daemons.host.secrets import with_marks
from stepwire.daemons.host.settings import read_settings
from stepwire.daemons.node.echo import is_followed
from stepwire.daemons.slurm.batch.job_keeper import ensure_keeper
from stepwire.daemons.slurm.job_folder import JobFolder, JobSetup, LaunchRecord
from stepwire.daemons.slurm.launch_folder import LaunchFolder
from stepwire.daemons.slurm.link import NodeLink
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import STDOUT
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.runs import Invocation
from stepwire.schemas.specs import NO_TASK, FileRoute, LoggerSpec, Owner
from stepwire.srun.backends.choice import backend_name
from stepwire.srun.backends.slurm.job_state.cluster import cluster_name
from stepwire.srun.backends.slurm.run.command import (
    CannotJournal,
    choose_route,
    has_unread_flag,
    make_folder,
    real_flag,
    real_srun,
    redirects_a_later_part,
    step_name,
)
from stepwire.srun.backends.slurm.run.launch import Prepared
from stepwire.srun.console.wiring import plan_streams
from stepwire.srun.options.guard import guard_of
from stepwire.srun.options.parse import parse_command_line
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.privacy import privacy_of
from stepwire.srun.options.process import work_dir
from stepwire.srun.options.specs import forwarding
from stepwire.srun.options.table import scanner_of
from stepwire.srun.site import in_own_job

_SLURMS_INPUT_BYTES = 512 * 1024
_SLURMS_UMASK = 0o022


def only_asks_slurm(options: Options) -> bool:
    lists = any(
        real_flag(options, name) in ("list", "help")
        for name in ("mpi", "cpu-bind", "mem-bind", "hint", "gres", "runtime")
    )
    return lists or not options.argv or real_flag(options, "test-only") is not None


def why_left_to_slurm(options: Options) -> str | None:
    if options.pty or has_unread_flag(options, "--pty?="):
        return "--pty gives its task a terminal of Slurm's"
    if real_flag(options, "async") is not None:
        return "--async leaves it without an srun"
    if not (real_flag(options, "jobid") or "0").isdecimal():
        return "--jobid does not give its job's plain number"
    return "a later part of it has -o or -e" if redirects_a_later_part(options) else None


def _job_facts(environ: Mapping[str, str], job: int | None, name: str) -> JobFacts:
    array, index = environ.get("SLURM_ARRAY_JOB_ID", ""), environ.get("SLURM_ARRAY_TASK_ID", "")
    in_array = job is not None and array.isdecimal() and index.isdecimal()
    job_name = os.fsencode(environ.get("SLURM_JOB_NAME", "")).decode(errors="replace")[:1024]
    attempt = environ.get("SLURM_RESTART_COUNT", "")
    return JobFacts(
        id=job or 0,
        name=(job_name if job else "") or name,
        user=user_name(),
        attempt=int(attempt) if job and attempt.isdecimal() else 0,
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


def _check_writable(route: FileRoute) -> None:
    """Raises if a file whose name is known already cannot be opened."""
    path = os.path.join(route.base, route.pattern)
    if not re.search(rb"[%\\]", path) and (
        os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)
    ):
        from stepwire.daemons.logger.files import OutputFile

        mask = os.umask(0)
        os.umask(mask | _SLURMS_UMASK)
        try:
            OutputFile(path, truncate=False, keep_open=False, environ={})
        finally:
            os.umask(mask)


class Preparation:
    """Raises CannotJournal if the step cannot be journalled. Until `record`, it has touched nothing."""

    def __init__(self, options: Options, cwd: bytes, *, attached: bool) -> None:
        environ = os.environ
        self.options, self._cwd, self._attached = options, cwd, attached
        self.plan = plan_streams(replace(options, input=b"none"), {}, cwd, attached=attached)
        self.route = choose_route(options, self.plan.wiring.logger, environ)
        if self.route.on_spur and self.route.labelled:  # only Spur can tell a node's tasks apart
            self.plan = plan_streams(replace(options, input=b"none", label=False), {}, cwd, attached=attached)
        self.forwarding = replace(forwarding(options, cwd), never=self.plan.wiring.never_forward)
        self.prints = attached and (self.route.carried or bool(self.forwarding))
        """srun subscribes to the step."""
        self._job = None if in_own_job(environ) else options.jobid
        self._name = step_name(options, self._job is not None)
        self.facts = _job_facts(environ, self._job, self._name)
        token = int.from_bytes(os.urandom(7), "little") | 2
        self.folder = JobFolder.of_job(os.fsencode(slurm_root()), str(self._job or f"launch {token}"))
        self.launch = LaunchFolder(self.folder.path, token)

    def record(self, srun: Owner, owner: Owner | None) -> Prepared:
        """`srun` is the process that will launch. When `owner` is gone, --on-disconnect applies."""
        options, environ, files = self.options, os.environ, self.plan.wiring.logger
        guard, settings = guard_of(options), read_settings(environ)
        self.privacy = privacy_of(options, environ, attached=self._attached, srun=srun.pid)
        for route in filter(None, (files.stdout, files.stderr) if files else ()):
            if self.route.carried:
                _check_writable(route)
            else:
                make_folder(os.path.join(route.base, route.pattern), self._job)
        setup = JobSetup(
            home=os.fsencode(slurm_root()),
            settings=settings,
            kind="salloc" if self._job else "srun",
            name=self.facts.name,
            cluster=cluster_name(),
            submitted_ns=0 if self._job else time.time_ns(),
        )
        # A script that kills its srun means the step, whose CPUs the next one would wait for.
        by_script = self._attached and self.folder.has_script()
        action = options.on_disconnect or ("cancel" if by_script else "detach")
        record = LaunchRecord(
            name=self._name,
            launcher=srun,
            owner=owner,
            on_disconnect=action if self._attached else "cancel",
            facts=self.facts,
            parented=self.route.parented,
            carried=self.route.carried,
            prints=self.prints,
            logger=self._logger(files),
            errors=files.stderr if files and not self.route.carried else None,
            quiet=options.quiet,
            on_terminal=self._attached and os.isatty(2),
            holds_tasks=self.route.parented and not self.route.on_spur and _may_get_much_input(options),
            warn_silent_seconds=options.warn_silent,
            time_limit_seconds=options.time if self._job else None,
            guard=guard,
            context=guard.context(dict(os.environb), self._cwd),
            privacy=self.privacy,
            invocation=with_marks(self._invocation()),
        )
        try:
            with open(self.folder.enter(setup), "rb"):
                ensure_keeper(self.folder)
                self.link = self._link(setup, record)
                self.folder.write_launch(self.launch.token, record)
            os.mkfifo(self.launch.news_path, 0o600)
            is_watched = STDOUT not in self.privacy.withheld
            argv, environment = real_srun(options, self.route, self.link, self.launch, is_watched=is_watched)
        except (OSError, StepwireError) as error:
            self.folder.forget_launch(self.launch.token)
            raise CannotJournal(str(error)) from None
        idle_input = b"%" in (options.input or b"")
        outlives_us = action == "detach"
        return self.folder.path, self.launch.token, argv, environment, self._piped(), outlives_us, idle_input

    def _invocation(self) -> Invocation:
        options = self.options
        return Invocation(
            options=options.given,
            argv=options.argv,
            environment=dict(os.environb) | dict(options.set_env),
            cwd=work_dir(options, self._cwd),
        )

    def _link(self, setup: JobSetup, record: LaunchRecord) -> NodeLink:
        listening = self.folder.await_listening()
        return NodeLink(
            launch=self.launch.token,
            contact=replace(listening.contact, keys=listening.node)
            if listening.contact
            else self.folder.contact,
            home=setup.home,
            collector_node=os.environ.get("SLURMD_NODENAME", ""),
            local_contact=self.folder.contact,
            forwarding=self.forwarding,
            listens_everywhere=bool(listening.contact) and listening.everywhere,
            carried=self.route.carried,
            holds_tasks=record.holds_tasks,
            kills_on_bad_exit=self.options.kill_on_bad_exit,
            wait_seconds=self.options.wait_seconds,
        )

    def _logger(self, files: LoggerSpec | None) -> LoggerSpec | None:
        """Where Slurm writes the files, ours only appends what is forwarded."""
        if files is None:
            return None
        files = replace(files, umask=files.umask | _SLURMS_UMASK)
        if self.route.carried:
            return files
        if not (self.forwarding and files.stdout):
            return None
        appended = replace(files.stdout, append=True)
        return replace(files, stdout=appended, stderr=None, only_task=NO_TASK, remarks=False)

    def _piped(self) -> list[list[int]]:
        """We always read stderr, for Slurm's words. A file of the step's own stays the real srun's stdout."""
        stdout = os.fstat(1)
        is_null = os.path.samestat(stdout, os.stat(os.devnull))
        if os.path.sameopenfile(1, 2) and not (self.route.carried or is_null):
            return [[1, 2]]  # only one pipe keeps their order
        # The follower of a job's file has to be told which bytes are a step's, also behind `tee`.
        is_own_file = is_null or (stat.S_ISREG(stdout.st_mode) and not is_followed(stdout, os.environ))
        is_plain = self.route.parented and not (self.route.carried or self.prints)
        return [[2]] if is_own_file and is_plain else [[1], [2]]


def _prepare_if_plain(argv: list[str], pid: int) -> Prepared | None:
    options = parse_command_line("srun", argv, os.environ, foreign=True)
    if options.help or options.version or options.detach or backend_name(options.backend) != "slurm":
        return None
    if only_asks_slurm(options) or why_left_to_slurm(options):
        return None
    preparation = Preparation(options, os.getcwdb(), attached=True)
    if preparation.prints or preparation.route.carried or not preparation.route.parented:
        return None
    srun = processes.identify(pid)
    return preparation.record(srun, srun)


def serve(line: Line, arguments: tuple[list[str], int]) -> None:
    """In a copy of the job's keeper; see in_job.py. It says nothing of a mistake, which srun meets too."""
    with suppress(Exception):
        line.send(_prepare_if_plain(*arguments))


scanner_of("srun")  # built once in the keeper, for all of its copies
