"""What a real sbatch runs in place of the user's script: the script, with its output on the fabric."""

import os
import signal
import sys
import tempfile
import time
from functools import partial

from msgspec import Struct

from stepwire.daemons import processes
from stepwire.daemons.home import Home, host_name
from stepwire.daemons.node.bypass import warn
from stepwire.daemons.node.forwarder import Forwarder
from stepwire.daemons.node.job_output import job_output_variables
from stepwire.daemons.node.source import Source
from stepwire.daemons.node.spawn import script_command
from stepwire.daemons.node.wrapped import WrappedTask, become, end_like
from stepwire.daemons.slurm.link import from_text, job_number, join_request
from stepwire.daemons.slurm.records import live_hubs
from stepwire.daemons.slurm.step_hub import StepHub
from stepwire.fabric.disk import read_file, remove_file, replace_file
from stepwire.fabric.net.client import Client
from stepwire.schemas import wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import BATCH
from stepwire.schemas.messages import StepStarted
from stepwire.schemas.specs import FileRoute, Forwarding, LoggerSpec, Process, StepSpec
from stepwire.schemas.stored import Settings
from stepwire.schemas.text import printable

TASK_MARK = b"#STEPWIRE-SETTINGS "
SCRIPT_MARK = b"#STEPWIRE: the submitted script follows\n"
_JOIN_SECONDS = 20.0
_STEPS_SECONDS = 20.0
_HUB_SECONDS = 60.0


class BatchTask(Struct, frozen=True, kw_only=True):
    home: bytes
    settings: Settings
    forwarding: Forwarding
    variables: dict[bytes, bytes]
    commands: bytes
    """A folder with our srun in it."""


def _serve(task: BatchTask, spec: StepSpec, contact_pipe: int, lifeline: int) -> None:
    signals = processes.signal_pipe(
        [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT]
    )
    try:
        home = Home(os.fsdecode(task.home))
        home.prepare()
        hub = StepHub(home, task.settings, spec, None, "sbatch")
    except (StepwireError, OSError) as error:
        warn(printable(f"this job's output takes Slurm's own path: {error}"))
        return

    processes.log_to(home.log)

    def script_ended() -> None:
        del hub.hub.readers[lifeline]
        hub.launcher_ended(None)

    def signalled() -> None:
        if signal.SIGTERM in processes.read_available(signals):
            hub.slurm_is_ending_the_job()

    hub.hub.readers |= {lifeline: script_ended, signals: signalled}
    os.write(contact_pipe, wire.pack(hub.hub.contact))
    os.close(contact_pipe)
    hub.serve()
    hub.close()


def _await(pids: set[int], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(processes.start_time(pid) for pid in pids) and time.monotonic() < deadline:
        time.sleep(0.01)


def _end_background_steps(home: Home, hub: int) -> None:
    """Slurm is about to kill them. Ending them now lets their hubs complete the journals."""
    ours = processes.family([os.getpid()]) - processes.family([hub]) - {os.getpid()}
    hubs = ours & live_hubs(home, job_number())
    processes.signal_all(hubs, signal.SIGHUP)
    _await(hubs, _STEPS_SECONDS)


def _run(task: BatchTask, argv: list[bytes], environment: dict[bytes, bytes], script_path: str) -> None:
    """Returns only if the script has to run without the fabric."""
    paths = [b"/proc/%d/fd/%d" % (os.getpid(), fd) for fd in (1, 2)]
    stdout, stderr = (FileRoute(pattern=path, literal=True, append=True) for path in paths)
    spec = StepSpec(name="batch", process=Process(), logger=LoggerSpec(stdout=stdout, stderr=stderr))
    (contact_out, contact_in), (lifeline_out, lifeline_in) = os.pipe(), os.pipe()
    hub = processes.fork(
        "hub", partial(_serve, task, spec, contact_in, lifeline_out), keep=[contact_in, lifeline_out]
    )
    os.close(contact_in)
    os.close(lifeline_out)
    if not (answer := os.read(contact_out, 65536)):
        return
    contact = wire.Codec[Contact](Contact).unpack(answer)
    request = join_request(BATCH, 1, 1, printable(os.environ.get("SLURM_JOB_NAME", "batch"))[:1024])
    try:
        with Client(contact) as client:
            step = client.call(request, StepStarted, patience_seconds=_JOIN_SECONDS).step
    except StepwireError as error:
        warn(printable(f"this job's output takes Slurm's own path: {error}"))
        return
    processes.become_subreaper()
    forwarder = (
        Forwarder(task.forwarding, step.job, environment, os.fsdecode(task.home)) if task.forwarding else None
    )
    script = WrappedTask(0, merge_stderr=os.path.samestat(os.fstat(1), os.fstat(2)))
    environment = environment | job_output_variables(script.theirs, paths)
    if task.forwarding.ray:
        environment.setdefault(b"RAY_LOG_TO_DRIVER", b"0")
    node = os.environ.get("SLURMD_NODENAME") or host_name()
    exit = script.run(
        argv, environment, lambda: Source(contact, step, 0, node, [0], [forwarder] if forwarder else [])
    )
    _end_background_steps(Home(os.fsdecode(task.home)), hub)
    os.close(lifeline_in)
    _await({hub}, _HUB_SECONDS)
    # Once we are gone, a Slurm that tracks processes by their parents would lose sight of these.
    processes.signal_all(processes.family([os.getpid()]) - {os.getpid()}, signal.SIGKILL)
    remove_file(script_path)
    end_like(exit)


def main() -> None:
    """Arguments: the file that Slurm runs, and the script's own."""
    head, _, script = (read_file(sys.argv[1]) or b"").partition(SCRIPT_MARK)
    task = wire.Codec[BatchTask](BatchTask).decode(from_text(head.rpartition(TASK_MARK)[2].decode()))
    # Beside Slurm's own copy, it is removed with the job.
    path = os.path.join(os.path.dirname(sys.argv[1]), "stepwire_script")
    try:
        replace_file(path, script, mode=0o700)
    except OSError:
        path = os.path.join(tempfile.gettempdir(), f"stepwire-script-{os.urandom(8).hex()}")
        replace_file(path, script, mode=0o700)
    argv = [*script_command(script, os.fsencode(path)), *map(os.fsencode, sys.argv[2:])]
    environment = processes.first_environment(os.getpid()) | task.variables  # as Slurm gave it
    environment[b"PATH"] = task.commands + b":" + environment.get(b"PATH", os.fsencode(os.defpath))
    _run(task, argv, environment, path)
    become(argv, environment)
