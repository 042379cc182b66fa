"""The srun command on top of a real Slurm: the same printing, with input and scheduling left to Slurm."""

import os
import select
import signal
import threading
from typing import NoReturn

from msgspec.structs import replace

from stepwire.daemons.slurm.step_hub import NEVER_JOINED
from stepwire.fabric.disk import write_all
from stepwire.schemas.errors import UsageError
from stepwire.srun.backends.passing import exec_real
from stepwire.srun.backends.slurm.backend import SlurmBackend
from stepwire.srun.backends.slurm.command import plain_srun_arguments
from stepwire.srun.backends.slurm.launching import NotOnFabric, launch_by_fork, launch_task
from stepwire.srun.console.attachment import InputSource
from stepwire.srun.console.owner import Interrupted, Owner
from stepwire.srun.console.wiring import plan_streams
from stepwire.srun.options import Options, parse_command_line
from stepwire.srun.slurm.common import answer_help, current_directory, say
from stepwire.srun.slurm.srun import announce_detached, await_script_output, summarize


def _left_to_slurm(options: Options) -> str | None:
    if options.pty:
        return "--pty"
    for flag in ("--multi-prog", "--bcast"):  # both would take our shell for the program
        if any(word.startswith(flag.encode()) for word in options.passthrough):
            return flag
    return "a heterogeneous job" if b":" in options.argv else None


def _become_plain_srun(options: Options) -> NoReturn:
    if options.detach:
        raise UsageError("this step cannot be on the fabric, which --detach needs: use sbatch")
    os.environb.update(options.set_env)
    exec_real("srun", plain_srun_arguments(options))


def _relay_terminal(pipe: int) -> None:
    """The real srun is in another session, where it would take keys from the foreground."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    terminal = InputSource(0)
    try:
        while True:
            if (
                select.select([] if terminal.in_background() else [0], [], [], 0.2)[0]
                and not terminal.in_background()
            ):
                if (data := terminal.read(65536)) == b"":
                    break
                write_all(pipe, [data or b""])
    except OSError:
        pass
    os.close(pipe)


def main(argv: list[str]) -> int:
    options = parse_command_line("srun", argv, os.environ, foreign=True)
    if answer_help(options):
        return 0
    if reason := _left_to_slurm(options):
        if not options.quiet:
            say("srun", f"with {reason}, output takes Slurm's own path")
        _become_plain_srun(options)
    backend, cwd = SlurmBackend(), current_directory()
    plan = plan_streams(replace(options, input=b"none"), os.environ, cwd, attached=not options.detach)
    task = launch_task(options, plan.wiring, os.environ, cwd, relays=not options.detach)
    if options.detach:
        nothing = os.open(os.devnull, os.O_RDONLY)
        return announce_detached(launch_by_fork(task, nothing, lambda reason: None), options)
    stdin, keys = os.pipe() if os.isatty(0) else (0, None)
    owner = Owner(backend, plan, options.quiet, lambda: None)
    owner.session.excused_loss = NEVER_JOINED
    try:
        await_script_output(backend, plan)
        if keys is not None:
            threading.Thread(target=_relay_terminal, args=[keys], daemon=True).start()
        code = owner.follow(launch_by_fork(task, stdin, owner.waiting))
    except Interrupted as interrupted:
        return interrupted.exit_code
    except NotOnFabric as missed:
        if missed.answer.unusable:
            say("stepwire", f"warning: output takes Slurm's own path: {missed}")
            _become_plain_srun(options)
        if missed.answer.error:
            raise
        return missed.answer.exit_code
    summarize(backend, owner, options)
    return code
