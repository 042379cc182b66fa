"""The parent of a real Slurm's batch script. It passes signals on, and lets the journal be completed.

The script writes to Slurm's files itself. Slurm kills all of a job's processes the moment that its first
one ends, so only a parent can keep the collector for the script's last lines.
"""

import fcntl
import os
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import host_name
from stepwire.daemons.host.lending import lend_to, only_ancestors_may_read
from stepwire.daemons.host.secrets import fingerprints, with_marks
from stepwire.daemons.host.stand_in import (
    CATCHABLE,
    WITNESS_PROGRAM,
    WITNESS_VARIABLE,
    StandIn,
    become,
    end_like,
)
from stepwire.daemons.node.echo import echo_folder, echo_variables, reopen_for_reading
from stepwire.daemons.node.python_hook import hook_pythons
from stepwire.daemons.node.site_copy import copy_site
from stepwire.daemons.node.spawn import script_command
from stepwire.daemons.slurm.batch import job_commands, spur
from stepwire.daemons.slurm.batch.job_keeper import ensure_keeper
from stepwire.daemons.slurm.job_folder import (
    SCRIPT_END,
    SCRIPT_LAUNCH,
    SETUP,
    JobFolder,
    JobSetup,
    LaunchRecord,
    ScriptEnd,
    ScriptSetup,
)
from stepwire.daemons.slurm.link import RAY_SILENCED, SCRIPTS, from_text, is_distant
from stepwire.daemons.slurm.site_config import tracks_by_process_group
from stepwire.fabric.journal.disk import read_file, remove_file, replace_file
from stepwire.schemas import wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH
from stepwire.schemas.runs import Invocation
from stepwire.schemas.specs import Forwarding, Guard
from stepwire.schemas.stored import Settings
from stepwire.schemas.text import printable

HOOK = f"{SCRIPTS}/batch_hook.sh"
TASK_VARIABLE = "SLURM_STEPWIRE_BATCH"
DISCARD_VARIABLE = "STEPWIRE_JOB_DISCARDS"
"""Names the pipes that stand in for /dev/null, to which a step's lines need not be written."""
TASK_MARK = b"#STEPWIRE-SETTINGS "
SCRIPT_MARK = b"#STEPWIRE: the submitted script follows\n"
_CHECK_SECONDS = 1.0
_TOGETHER_SECONDS = 1.0
_COLLECTOR_SILENCE_SECONDS = 4.0
_LEAVE_SECONDS = 0.5
_SENT_BY_KERNEL = 0x80


class BatchTask(Struct, frozen=True, kw_only=True):
    home: bytes
    settings: Settings
    forwarding: Forwarding
    variables: dict[bytes, bytes]
    token: int = 0
    submitted_ns: int = 0
    warn_silent_seconds: float | None = None
    guard: Guard = Guard()
    options: dict[bytes, bytes] = {}
    time_limit_seconds: float | None = None


class _Script(StandIn):
    def __init__(self, program: bytes, argv: list[bytes], environment: dict[bytes, bytes]) -> None:
        super().__init__()
        self.program, self.argv, self.environment = program, argv, environment
        self.bash_text: bytes | None = None
        """The script, if a bash runs it that reads keep_commands.sh first."""
        self.path = b""
        self.outputs: dict[int, int] = {}
        self._got: dict[int, float] = {}
        self._cancelled = False

    def become(self) -> NoReturn:
        self.unblock(self.outputs)
        become(self.argv, self.environment | {b"SLURM_TASK_PID": b"%d" % os.getpid()}, self.program)

    def start(self) -> None:
        """As under Slurm, the script leads its process group."""
        leads = not (tracks_by_process_group() or spur.on_spur())  # or it would escape from them
        self.add_witnesses(leads=leads, of_group=True)
        if self.fork(leads=leads):
            processes.die_with_parent()
            self.become()

    def wait(self, seconds: float) -> Exit | None:
        # Not sigtimedwait: in a job that is suspended beyond its deadline, Python makes a signal up.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        got = signal.sigwaitinfo(CATCHABLE)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if (got.si_signo, got.si_code) != (signal.SIGALRM, _SENT_BY_KERNEL):
            self._got[got.si_signo] = time.monotonic()
            self._cancelled |= spur.is_cancellation(got)
            if not (got.si_signo == signal.SIGCHLD and got.si_code > 0):  # news of our own children
                self.pass_on(got.si_signo)
        spur.reap_orphans(self.pid)
        if (returncode := self.poll()) is None:
            return None
        if self._cancelled and returncode < 0:
            spur.await_scripts_programs()
        return Exit.from_returncode(returncode)

    def is_ended_by_slurm(self) -> bool:
        """To end a job, Slurm sends SIGCONT and then SIGTERM. Any other SIGTERM comes alone."""
        times = self._got | dict.fromkeys(signal.sigpending(), time.monotonic())
        apart = times.get(signal.SIGTERM, float("inf")) - times.get(signal.SIGCONT, float("-inf"))
        return self._cancelled or abs(apart) < _TOGETHER_SECONDS


def _identity() -> str:
    """As task.sh words it."""
    get = os.environ.get
    job = f"{os.environ['SLURM_JOB_ID']} {BATCH} {get('SLURM_RESTART_COUNT') or 0}"
    array = f"{get('SLURM_ARRAY_JOB_ID', '')} {get('SLURM_ARRAY_TASK_ID', '')}"
    return f"{job} 1 1 0 {array} 0 {get('SLURMD_NODENAME') or host_name()}"


def _keep_commands(script: _Script, folder: JobFolder, task: BatchTask) -> None:
    environment = script.environment
    copy = job_commands.copy_to_node(folder.path, environment.get(b"PATH", b"")) if is_distant() else ""
    commands = job_commands.put_on_path(environment, os.environ["SLURM_JOB_ID"], task.home, copy)
    if commands is None:
        _warn("Stepwire's srun cannot be put on PATH on this node: write `stepwire srun`")
        return
    os.symlink(WITNESS_PROGRAM, alias := f"{folder.path}/srun")
    environment[WITNESS_VARIABLE.encode()] = os.fsencode(alias)
    if script.bash_text is not None:  # keep_commands.sh takes these out again
        environment[b"SLURM_STEPWIRE_COMMANDS"] = commands
        if job_commands.may_hide_slurms(script.bash_text):
            environment[b"SLURM_STEPWIRE_HIDE"] = b"1"


def _pipe_discarded(script: _Script, folder: JobFolder) -> None:
    """What the job's owner sends to /dev/null is still for the journal. We hold the pipes open."""
    for fd in (1, 2):
        if os.path.samestat(os.fstat(fd), os.stat(os.devnull)):
            os.mkfifo(folder.discard_path(fd), 0o600)
            os.open(folder.discard_path(fd), os.O_RDWR)
            script.outputs[fd] = os.open(folder.discard_path(fd), os.O_WRONLY)
    if script.outputs:
        script.environment[DISCARD_VARIABLE.encode()] = os.fsencode(folder.path)


def _invocation(script: _Script, task: BatchTask) -> Invocation:
    arguments = script.argv[script.argv.index(script.path) + 1 :] if script.path in script.argv else []
    return Invocation(
        options=task.options,
        argv=tuple(arguments),
        environment=script.environment,
        cwd=os.getcwdb(),
        script_path=script.path,
    )


def _set_up(script: _Script, folder: JobFolder, task: BatchTask) -> tuple[JobSetup, int]:
    """Returns the pipe whose closing tells the follower to look for the script's end."""
    name = printable(os.environ.get("SLURM_JOB_NAME", "batch"))[:1024]
    files = {fd: found for fd in (1, 2) if (found := reopen_for_reading(fd))}
    me = processes.this_process()
    setup = JobSetup(
        home=task.home,
        settings=task.settings,
        kind="sbatch",
        name=name,
        token=task.token,
        submitted_ns=task.submitted_ns,
        time_limit_seconds=task.time_limit_seconds,
        cluster=os.environ.get("SLURM_CLUSTER_NAME", "").lower(),
    )
    folder.remove()  # an earlier attempt's
    folder.enter(setup)
    launch = LaunchRecord(
        name="batch",
        launcher=me,
        warn_silent_seconds=task.warn_silent_seconds,
        guard=task.guard,
        privacy=fingerprints(script.environment, [*script.argv, *task.options.values()]),
        invocation=with_marks(_invocation(script, task)),
        context=task.guard.context(script.environment, os.getcwdb()),
    )
    folder.write_launch(SCRIPT_LAUNCH, launch)
    os.mkfifo(folder.script_lifeline, 0o600)
    _keep_commands(script, folder, task)
    _pipe_discarded(script, folder)
    script.environment |= echo_variables(echo_folder(folder.path), (1, 2))
    outputs = tuple(script.outputs.get(fd, fd) for fd in (1, 2))
    hook_pythons(script.argv, script.environment, outputs, copied_site=copy_site() if is_distant() else b"")
    starts = {fd: size for fd, (_, size) in files.items()}
    following = ScriptSetup(
        parent=me,
        identity=_identity(),
        starts=starts,
        discarded=tuple(script.outputs),
        forwarding=task.forwarding,
    )
    return replace(setup, script=following), os.open(folder.script_lifeline, os.O_RDWR)


def _await_collector(folder: JobFolder) -> None:
    """It touches its folder for as long as it has something to finish, and removes it at the end."""
    touched, deadline, keeper = 0, 0.0, os.open(folder.keeper_lock, os.O_RDWR)
    with suppress(FileNotFoundError):
        while (latest := os.stat(folder.path).st_mtime_ns) != touched or time.monotonic() < deadline:
            if latest != touched:
                touched, deadline = latest, time.monotonic() + _COLLECTOR_SILENCE_SECONDS
                ensure_keeper(folder)
            time.sleep(0.005)
    folder.remove()
    # If Slurm still finds a process of ours, it sleeps for a second.
    deadline = time.monotonic() + _LEAVE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.003)
        with suppress(BlockingIOError):
            fcntl.flock(keeper, fcntl.LOCK_EX | fcntl.LOCK_NB)
            deadline = min(deadline, time.monotonic() + 0.001)


def _warn(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"stepwire: warning: {printable(text)}\n".encode())


def _run(script: _Script, task: BatchTask) -> Exit:
    folder = JobFolder.of_job(task.home, os.environ["SLURM_JOB_ID"])
    plain = dict(script.environment)
    os.environb.update(restarts := spur.restart_variables(task.home, task.token))
    script.environment |= restarts
    try:
        setup, lifeline = _set_up(script, folder, task)
        replace_file(folder.setup_path, SETUP.dumps(setup))
        ensure_keeper(folder)
        if task.forwarding:
            folder.await_follower()  # it leaves out what the files hold when it starts
            if task.forwarding.ray and b"RAY_LOG_TO_DRIVER" not in script.environment:
                script.environment |= {b"RAY_LOG_TO_DRIVER": b"0", RAY_SILENCED: b"1"}
        script.start()
    except Exception as error:  # such as the ImportError of a package that is being replaced
        _warn(f"this job's output takes Slurm's own path only: {error}")
        folder.remove()
        script.environment, script.outputs = plain, {}
        script.become()
    if only_ancestors_may_read():
        lend_to(folder.follower)
    with suppress(OSError):
        replace_file(folder.script_pid_path, b"%d" % script.pid)
    while (exit := script.wait(_CHECK_SECONDS)) is None:
        with suppress(Exception):
            ensure_keeper(folder)
    with suppress(Exception):
        if os.path.isdir(folder.path):
            replace_file(
                folder.script_end_path, SCRIPT_END.dumps(ScriptEnd(exit, script.is_ended_by_slurm()))
            )
            os.close(lifeline)
            _await_collector(folder)
    folder.remove()
    return exit


def _extract_script(text: bytes, wrapper: str) -> str:
    """Into the place of our wrapper, where Slurm would have put it and will remove it."""
    try:
        os.chmod(wrapper, 0o700)
        with open(wrapper, "r+b") as file:  # the folder is root's
            file.write(text)
            file.truncate()
        return wrapper
    except OSError:
        import tempfile

        path = os.path.join(tempfile.gettempdir(), f"stepwire-script-{os.urandom(8).hex()}")
        replace_file(path, text, mode=0o700)
        return path


def main() -> None:
    """Arguments: --shell, bash and its own words; or a file that has the script in it, and the script's."""
    processes.set_title("batch")
    environment = processes.first_environment(os.getpid())  # as Slurm gave it
    settings = environment.pop(TASK_VARIABLE.encode(), b"")
    for name in (b"SLURM_STEPWIRE_PYTHON", b"SLURM_STEPWIRE_BOOT"):
        environment.pop(name, None)
    words, extracted, bash_text = [os.fsencode(word) for word in sys.argv[1:]], "", None
    if words[0] == b"--shell":
        program, argv = words[1], words[2:]
        path = next((word for word in argv[1:] if b"/" in word and os.path.isfile(word)), b"")
        bash_text = read_file(os.fsdecode(path)) or b""
        if environment.setdefault(b"SLURM_STEPWIRE_STARTED", b"plain") == b"login":
            argv.insert(1, b"--noprofile")
    else:
        head, _, text = (read_file(sys.argv[1]) or b"").partition(SCRIPT_MARK)
        # Under --export-file, and from the first release.
        settings = settings or head.rpartition(TASK_MARK)[2]
        extracted = _extract_script(text, sys.argv[1])
        path = os.fsencode(extracted)
        argv = [*script_command(text, path), *words[1:]]
        program = argv[0]
    task = None
    try:
        task = wire.Codec[BatchTask](BatchTask).decode(from_text(settings.decode()))
        environment |= task.variables
    except StepwireError as error:
        _warn(f"this job's output takes Slurm's own path only: {error}")
        environment[b"SLURM_STEPWIRE_NEXT"] = os.fsencode(job_commands.KEEP_COMMANDS)
    if (
        extracted
        and (keeping := environment.pop(b"SLURM_STEPWIRE_NEXT", b""))
        and b"bash" in text[:80].split(b"\n")[0]
    ):
        environment |= {b"STEPWIRE_BASH_ENV": environment[b"BASH_ENV"]} if b"BASH_ENV" in environment else {}
        environment[b"BASH_ENV"], bash_text = keeping, text
    script = _Script(program, argv, environment)
    script.bash_text, script.path = bash_text, path
    if task is None:
        script.become()
    exit = _run(script, task)
    if extracted not in ("", sys.argv[1]):
        remove_file(extracted)
    end_like(exit.code, exit.signal)
