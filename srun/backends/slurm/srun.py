"""The srun command on top of a real Slurm. Input, signals, exit codes and their messages stay Slurm's."""

import os
import select
import signal
import threading
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import NoReturn

from stepwire.daemons.host.home import slurm_root
from stepwire.daemons.host.stand_in import Witness
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk, write_all
from stepwire.schemas.errors import UsageError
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

# Those that the real srun answers. SIGHUP ends this process, and then --on-disconnect decides.
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1, signal.SIGUSR2)
_STUCK_SECONDS = 8.0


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


def _spare_discarded_output() -> None:
    """In a job whose output goes to /dev/null, the script's pipes are for its own lines."""
    folder = os.environ.get("STEPWIRE_JOB_DISCARDS")
    for fd in (1, 2) if folder else ():
        with suppress(OSError):
            if os.path.samestat(os.fstat(fd), os.stat(f"{folder}/discarded.{fd}")):
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


class _Signals:
    """Passes each on to the real srun, unless whoever sent it went through our children too."""

    def __init__(self, launched: Launched) -> None:
        self._launched = launched
        self._witness = Witness(own_session=True)
        self._ending = False
        for number in _PASSED_ON:
            signal.signal(number, self._pass_on)

    def close(self) -> None:
        for number in _PASSED_ON:
            signal.signal(number, signal.SIG_DFL)
        self._witness.close()

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        ending = number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
        if ending and self._launched.has_ended():
            os._exit(128 + number)  # only a slow reader keeps us, and the standby completes the journal
        if not self._witness.also_got(number):
            self._launched.signal(number)
        if ending and not self._ending:
            self._ending = True
            threading.Thread(target=self._leave_if_stuck, daemon=True).start()

    def _leave_if_stuck(self) -> None:
        """An srun that was told to end must do so, even if its reader never moves again."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        stuck_seconds = 0.0
        while stuck_seconds < _STUCK_SECONDS:
            threading.Event().wait(0.5)
            blocked = len(select.select([], [1, 2], [], 0)[1]) < 2
            stuck_seconds = stuck_seconds + 0.5 if blocked and self._launched.has_ended() else 0
        os._exit(128 + signal.SIGKILL)


def _take_over(launched: Launched, options: Options) -> None:
    from stepwire.srun.backends.slurm.launching import take_over

    take_over(launched, options)


def _attend(launched: Launched, options: Options, summarize: Summarize) -> int:
    stdin, keys = os.pipe() if os.isatty(0) else (0, None)
    if b"%" in (options.input or b""):
        stdin, keys = launched.idle_input(), None
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    launched.start(stdin, mask, partial(_take_over, launched, options))
    signals = _Signals(launched)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Loaded only now, while Slurm launches.
    from stepwire.srun.backends.slurm.attendant import Attendant

    if keys is not None:
        threading.Thread(target=_relay_terminal, args=[keys], daemon=True).start()
    attendant = Attendant(launched)
    code = attendant.run().shell_code
    key = attendant.reporter.news.step
    if attendant.failure:
        way_out = f"; `stepwire logs {key}` has the output" if key and not code else ""
        attendant.output.say(f"srun: error: {printable(attendant.failure)}{way_out}")
    elif attendant.endings.worth_a_summary and key and not (options.quiet or attendant.reporter.news.failing):
        if attendant.merge and attendant.merge.state.info.task_count > 1 and attendant.reporter.settled:
            for line in summarize(Catalog(LocalDisk(f"{slurm_root()}/jobs")), key):
                attendant.output.screen.say(line)
    signals.close()
    launched.close()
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
    _spare_discarded_output()
    try:
        launched = Launched(options, plan_output(options, cwd, attached=True), os.environ, cwd)
    except Unseen as error:
        _become_plain_srun(options, printable(str(error)))
    return _attend(launched, options, summarize)
