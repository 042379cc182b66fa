"""Steps that have no terminal: detached from the start, or once their srun is gone."""

import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import slurm_root
from stepwire.daemons.host.stand_in import inherited_descriptors
from stepwire.daemons.slurm.link import bootstrap
from stepwire.schemas import wire
from stepwire.schemas.errors import StepwireError, UsageError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.specs import Owner
from stepwire.schemas.text import printable
from stepwire.srun.backends.slurm.attendant import Attendant
from stepwire.srun.backends.slurm.real_srun import Launched, plan_output
from stepwire.srun.options import Options

_LOSS = "THE LOSS OF ITS SRUN (--on-disconnect=cancel)"


class _Request(Struct, frozen=True):
    options: Options
    owner: Owner | None
    """The step ends when this process does."""


class _Answer(Struct, frozen=True):
    step: StepKey | None = None
    error: str = ""


def _cancel_for_loss(attendant: Attendant, launched: Launched) -> None:
    attendant.reporter.ending = "CANCELLED", _LOSS.lower()
    if merge := attendant.merge:
        from stepwire.daemons.hub.step_table import cancel_notice

        attendant.note("cancel", cancel_notice(merge.state.info.key, merge.state.sources[0].node, _LOSS))
    attendant.terminate()


def announce_loss(attendant: Attendant, launched: Launched, options: Options) -> None:
    """The step's srun has died, and --on-disconnect decides."""
    launched.record(detached=True)
    # A script that kills its srun means the step, whose CPUs the next one would wait for.
    by_script = launched.folder.has_script() and not (options.detach or launched.has_ended())
    cancels = options.on_disconnect == "cancel" if options.on_disconnect else by_script

    def announce() -> None:
        if attendant.merge is None:
            if attendant.reporter.settled:
                launched.signal(signal.SIGTERM)  # nobody knows of a step that is still queued
            return
        attendant.on_turn = lambda: None
        key = attendant.merge.state.info.key
        if cancels:
            _cancel_for_loss(attendant, launched)
        elif not (options.detach or launched.has_ended()):
            attendant.note(
                "disconnect", f"the srun of step {key} is gone and the step runs on: `stepwire sattach {key}`"
            )

    attendant.on_turn = announce


def take_over(launched: Launched, options: Options) -> None:
    """The body of a standby whose srun has died."""
    attendant = Attendant(launched, successor=True)
    announce_loss(attendant, launched, options)
    attendant.run()


def _run_detached(request: _Request, caller: socket.socket) -> None:
    """Answers once viewers can find the step, or it has failed to start."""
    options, answered, owner = request.options, False, request.owner

    def answer(result: _Answer) -> None:
        nonlocal answered
        answered = True
        with suppress(OSError), caller:
            caller.sendall(wire.pack(result))

    def watch() -> None:
        nonlocal owner
        news = attendant.reporter.news
        if not answered and news.step and news.listed and not attendant.failure:
            answer(_Answer(news.step))
        elif not answered and select.select([caller], [], [], 0)[0]:  # it gave up while the job was queued
            answer(_Answer())
            launched.signal(signal.SIGTERM)
        if owner and attendant.merge and not processes.is_alive(owner):
            owner = None
            _cancel_for_loss(attendant, launched)

    processes.let_go_of_caller()
    try:
        cwd = os.getcwdb()
        plan = plan_output(options, cwd, attached=False)
        plan = replace(plan, wiring=replace(plan.wiring, owned=owner is not None))
        launched = Launched(options, plan, os.environ, cwd)
        launched.start(launched.idle_input(), partial(take_over, launched, options))
    except (StepwireError, OSError) as error:
        answer(_Answer(error=printable(str(error))))
        return
    processes.ignore_signals()
    attendant = Attendant(launched)
    attendant.on_turn = watch
    exit = attendant.run()
    if not answered:
        said = printable(attendant.last_words.strip().rpartition(b"\n")[2].removeprefix(b"srun: error: "))
        step = None if attendant.failure else attendant.reporter.news.step
        unseen = f"the real srun ended with {exit.shell_code}, and nothing was heard of its step"
        answer(_Answer(step, printable(attendant.failure) or said or unseen))
    launched.close()


def _await_step(link: socket.socket, on_wait: Callable[[str], None]) -> StepKey:
    """The queue is Slurm's, and so is the deadline."""
    waiter = select.poll()
    waiter.register(link, select.POLLIN)
    while not waiter.poll(200):
        on_wait("")
    if not (data := link.recv(65536)):
        raise StepwireError("the step's srun was killed before the step began")
    answer = wire.Codec[_Answer](_Answer).unpack(data)
    if answer.step is None:
        raise StepwireError(answer.error)
    return answer.step


def launch_by_fork(options: Options) -> StepKey:
    """For the srun command, which has no threads yet and no time for another interpreter."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            run = partial(_run_detached, _Request(options, None), theirs)
            processes.fork("srun", run, keep=[theirs.fileno(), *_named(options, inherited_descriptors())])
        return _await_step(ours, lambda reason: None)


def _named(options: Options, fds: list[int]) -> list[int]:
    """Those that the command line names, as `<(...)` does. Nobody's pipe must wait for a detached step."""
    return [fd for fd in fds if any(word.endswith(b"/dev/fd/%d" % fd) for word in options.passthrough)]


def launch_afresh(
    options: Options, owned: bool, environ: Mapping[str, str], on_wait: Callable[[str], None]
) -> StepKey:
    """For programs that use the Python API, which cannot safely fork."""
    import subprocess

    if not options.argv:
        raise UsageError("no command given; put it after the options, as in `srun -n2 hostname`")
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-E", "-c", bootstrap(__name__)]
    # The caller's own settings say where it will look for the step, whatever the tasks are to get.
    own = {name: text for name, text in os.environ.items() if name.startswith(("STEPWIRE_", "SLURM_CONF"))}
    places = {"PATH": os.environ.get("PATH", os.defpath)} if "PATH" not in environ else {}
    with ours:
        with theirs:
            starter = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={**places, **environ, **own, "STEPWIRE_HOME": os.path.dirname(slurm_root())},
            )
        with starter:
            data = wire.pack(
                _Request(replace(options, detach=True), processes.this_process() if owned else None)
            )
            ours.sendall(len(data).to_bytes(4, "little") + data)
        return _await_step(ours, on_wait)


def main() -> None:
    """The request comes on stdin, which is also the way back."""
    processes.undo_locale_coercion()
    caller = socket.socket(fileno=os.dup(0))
    size = int.from_bytes(os.read(0, 4), "little")
    request = wire.Codec[_Request](_Request).unpack(sys.stdin.buffer.read(size))
    processes.fork("srun", partial(_run_detached, request, caller), keep=[caller.fileno()])
