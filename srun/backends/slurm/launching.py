"""Starting a step's launcher process, and waiting for the step to get its id."""

import os
import select
import socket
import sys
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from stepwire.daemons import processes
from stepwire.daemons.home import Home
from stepwire.daemons.settings import read_settings
from stepwire.daemons.slurm.launcher import Answer, LaunchTask, run_launcher
from stepwire.daemons.slurm.link import bootstrap
from stepwire.schemas import wire
from stepwire.schemas.errors import StepwireError, UsageError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.specs import Input, Process, StepSpec
from stepwire.srun.backends.base import Wiring
from stepwire.srun.backends.choice import in_own_job
from stepwire.srun.backends.slurm.command import emptied_now, named_descriptors, real_srun, step_name
from stepwire.srun.options import Options, forwarding


class NotOnFabric(StepwireError):
    """The real srun has come and gone without any node joining."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(
            answer.error or f"the real srun ended with {answer.exit_code}, and no node reached the collector"
        )
        self.answer = answer


def launch_task(
    options: Options, wiring: Wiring, environ: Mapping[str, str], cwd: bytes, relays: bool
) -> LaunchTask:
    if not options.argv:
        raise UsageError("no command given; put it after the options, as in `srun -n2 hostname`")
    in_job = options.jobid is not None and not in_own_job(environ)
    logger = emptied_now(wiring.logger) if wiring.logger else None
    argv, environment = real_srun(options, logger, environ)
    spec = StepSpec(
        name=step_name(options, in_job),
        process=Process(argv=argv, environment=environment),
        input=Input(mode="file" if b"%" in (options.input or b"") else "none"),
        logger=logger,
        forwarding=replace(forwarding(options, cwd), never=wiring.never_forward),
        unbuffered=options.unbuffered,
        warn_silent_seconds=options.warn_silent,
        on_disconnect=options.on_disconnect,
        pinned=wiring.pinned,
    )
    job_name = environment.get(b"SLURM_JOB_NAME", b"").decode(errors="replace")[:1024] if in_job else ""
    return LaunchTask(
        home=os.fsencode(Home.slurm().root),
        settings=read_settings(environ),
        spec=spec,
        owner=processes.this_process() if wiring.owned else None,
        job_name=job_name or spec.name,
        in_job=in_job,
        descriptors=named_descriptors(options) if relays else (),
        relays=relays,
    )


def launch_by_fork(task: LaunchTask, stdin: int, on_wait: Callable[[str], None]) -> StepKey:
    """For the srun command, which has no threads yet and no time for another interpreter."""
    ours, theirs = socket.socketpair()

    def run() -> None:
        os.dup2(stdin, 0)
        if stdin:
            os.close(stdin)
        run_launcher(task, theirs.fileno())

    with ours:
        with theirs:
            processes.fork("hub", run, keep=[theirs.fileno(), stdin, *task.descriptors])
        return _await_step(ours, on_wait)


def launch_afresh(task: LaunchTask, on_wait: Callable[[str], None]) -> StepKey:
    """For programs that use the Python API."""
    import subprocess

    ours, theirs = socket.socketpair()
    command = [sys.executable, "-E", "-c", bootstrap("stepwire.daemons.slurm.launcher")]
    with ours:
        with theirs:
            starter = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
        with starter:
            data = wire.pack(task)
            ours.sendall(len(data).to_bytes(4, "little") + data)
        return _await_step(ours, on_wait)


def _await_step(link: socket.socket, on_wait: Callable[[str], None]) -> StepKey:
    """The queue is Slurm's, and so is the deadline."""
    waiter = select.poll()
    waiter.register(link, select.POLLIN)
    while not waiter.poll(200):
        on_wait("")
    if not (data := link.recv(65536)):
        raise StepwireError("the step's collector was killed before the step began")
    answer = wire.Codec[Answer](Answer).unpack(data)
    if answer.step is None:
        raise NotOnFabric(answer)
    return answer.step
