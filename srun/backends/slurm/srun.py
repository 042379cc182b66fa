"""The srun command on top of a real Slurm. Input, signals, exit codes and their messages stay Slurm's."""

import os
import select
import signal
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from stepwire.daemons.host.home import slurm_root
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk, write_all
from stepwire.schemas.errors import UsageError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.schemas.text import printable
from stepwire.srun.backends.base import Summarize
from stepwire.srun.backends.slurm.command import (
    Unseen,
    plain_srun_arguments,
    real_flag,
    redirects_a_later_part,
    restore_rays_forwarding,
)
from stepwire.srun.backends.slurm.real_srun import Launched, plan_output
from stepwire.srun.options import Options
from stepwire.srun.options.invocation import current_directory, say
from stepwire.srun.site import exec_real

if TYPE_CHECKING:
    from stepwire.srun.backends.slurm.attendant import Attendant


def _only_asks_slurm(options: Options) -> bool:
    lists = any(
        real_flag(options, name) in ("list", "help")
        for name in ("mpi", "cpu-bind", "mem-bind", "hint", "gres")
    )
    return lists or not options.argv or real_flag(options, "test-only") is not None


def _left_to_slurm(options: Options) -> str | None:
    if options.pty:
        return "--pty gives its task a terminal of Slurm's"
    return "a later part of it has -o or -e" if redirects_a_later_part(options) else None


def is_for_slurm_alone(options: Options) -> bool:
    return _only_asks_slurm(options) or _left_to_slurm(options) is not None


def _become_plain_srun(options: Options, unseen_because: str = "") -> NoReturn:
    if options.detach:
        raise UsageError("this step cannot be on the fabric, which --detach needs: use sbatch")
    if unseen_because and not options.quiet:
        say("stepwire", f"this step will be in no journal: {unseen_because}")
    if unseen_because and options.jobid:
        from stepwire.srun.backends.slurm.unseen import note_unseen

        note_unseen(options.jobid, unseen_because)
    os.environb.update(options.set_env)
    restore_rays_forwarding(os.environb)
    exec_real("srun", plain_srun_arguments(options))


def _relay_terminal(pipe: int) -> None:
    """The real srun is in another session, where it would take keys from the foreground."""
    from stepwire.srun.console.attachment import InputSource

    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    terminal = InputSource(0)
    with suppress(OSError):
        while True:
            readable = select.select([] if terminal.in_background() else [0], [], [], 0.2)[0]
            if readable and not terminal.in_background():
                if (data := terminal.read(65536)) == b"":
                    break
                write_all(pipe, [data or b""])
    os.close(pipe)


def _take_over(launched: Launched, options: Options) -> None:
    from stepwire.srun.backends.slurm.launching import take_over

    take_over(launched, options)


def _attend(launched: Launched, options: Options, summarize: Summarize) -> int:
    stdin, keys = os.pipe() if os.isatty(0) else (0, None)
    if b"%" in (options.input or b""):
        stdin, keys = launched.idle_input(), None
    real = launched.start(stdin, partial(_take_over, launched, options))
    real.pass_signals_on()
    # Loaded only now, while Slurm launches.
    from stepwire.srun.backends.slurm.attendant import Attendant

    if keys is not None:
        threading.Thread(target=_relay_terminal, args=[keys], daemon=True).start()
    attendant = Attendant(launched)
    code = conclude(attendant, attendant.run(), options, summarize)
    real.close()
    launched.close()
    return code


def conclude(attendant: "Attendant", exit: Exit, options: Options, summarize: Summarize | None) -> int:
    """Says srun's last words, and returns its exit code."""
    code, key = exit.shell_code, attendant.reporter.news.step
    if attendant.failure:
        way_out = f"; `stepwire logs {key}` has the output" if key and not code else ""
        attendant.output.say(f"srun: error: {printable(attendant.failure)}{way_out}")
    elif attendant.endings.worth_a_summary and key and not (options.quiet or attendant.reporter.news.failing):
        if (
            summarize
            and attendant.merge
            and attendant.merge.state.info.task_count > 1
            and attendant.reporter.settled
        ):
            for line in summarize(Catalog(LocalDisk(f"{slurm_root()}/jobs")), key):
                attendant.output.screen.say(line)
    return 1 if attendant.failure else code


def _leave_to_slurm_if_needed(options: Options) -> None:
    if _only_asks_slurm(options):
        _become_plain_srun(options)
    if reason := _left_to_slurm(options):
        _become_plain_srun(options, reason)


def run_detached(options: Options) -> StepKey:
    from stepwire.srun.backends.slurm.launching import launch_by_fork

    _leave_to_slurm_if_needed(options)
    return launch_by_fork(options)


def run_attached(options: Options, summarize: Summarize) -> int:
    _leave_to_slurm_if_needed(options)
    cwd = current_directory()
    try:
        launched = Launched(options, plan_output(options, cwd, attached=True), os.environ, cwd)
    except Unseen as error:
        _become_plain_srun(options, printable(str(error)))
    return _attend(launched, options, summarize)
