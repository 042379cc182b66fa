"""salloc: holds an allocation for as long as a command, or a shell, runs in it."""

import os
import signal
import subprocess
import threading
from contextlib import suppress

from stepwire.daemons.host import processes
from stepwire.fabric.net.client import new_token
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.messages import AwaitJob, Done, JobReport, ReleaseJob, Submit, Submitted
from stepwire.schemas.text import printable
from stepwire.srun.api.arguments import give_notices
from stepwire.srun.backends.local.backend import connect
from stepwire.srun.options.invocation import answer_help, current_directory, say
from stepwire.srun.options.parse import parse_command_line
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.process import task_environment
from stepwire.srun.options.specs import job_spec
from stepwire.srun.shims import with_own_commands

_HANGUP_GRACE_SECONDS = 5.0


def main(argv: list[str]) -> int:
    options = parse_command_line("salloc", argv, os.environ)
    if answer_help(options, "local"):
        return 0

    def tell(text: str) -> None:
        if not options.quiet:
            say("salloc", text)

    give_notices(options, "local", lambda text: say("salloc", text))
    spec = job_spec(options, os.environ, current_directory())
    with connect() as client:
        job = client.call(Submit(new_token(), spec, processes.this_process()), Submitted).job
        queued: list[str] = []

        def waiting(reason: str) -> None:
            if reason and not queued:
                queued.append(reason)
                tell(f"job {job} queued and waiting for resources ({reason})")

        report = client.call(AwaitJob(job), JobReport, on_wait=waiting)
        if report.job.state != "RUNNING":
            raise StepwireError(f"job {job} was {report.job.state.lower()} while it waited")
        tell(f"Granted job allocation {job}")
        exit = Exit(code=1)
        try:
            environment = task_environment(options, with_own_commands(os.environ), new_job=True)
            exit = _run(options, job, spec.work_dir, environment | report.environment)
        finally:
            tell(f"Relinquishing job allocation {job}")
            client.call(ReleaseJob(job, exit), Done)
        client.call(AwaitJob(job, finished=True), JobReport)
    return exit.shell_code


def _run(options: Options, job: int, cwd: bytes, environment: dict[bytes, bytes]) -> Exit:
    command = options.argv or (os.fsencode(os.environ.get("SHELL") or "/bin/sh"),)
    try:
        child = subprocess.Popen(command, cwd=cwd, env=environment, close_fds=False)
    except OSError as error:
        raise StepwireError(
            f"cannot run {printable(error.filename or command[0])}: {error.strerror}"
        ) from None
    # The terminal sends its signals to the command too. Those meant for us alone are passed on.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: None)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: child.send_signal(number))
    threading.Thread(target=_end_with_job, args=[job, child], daemon=True).start()
    return Exit.from_returncode(child.wait())


def _end_with_job(job: int, child: "subprocess.Popen[bytes]") -> None:
    with suppress(StepwireError), connect(start=False) as client:
        client.call(AwaitJob(job, finished=True), JobReport, patience_seconds=limits.LINK_PATIENCE_SECONDS)
    if child.poll() is None:
        say("salloc", f"Job allocation {job} has been revoked.")
        doomed = processes.family([child.pid])
        processes.signal_all(doomed, signal.SIGHUP)
        try:
            child.wait(_HANGUP_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            processes.signal_all(processes.family([child.pid]), signal.SIGKILL)
