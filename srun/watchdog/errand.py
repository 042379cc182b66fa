"""One errand of the watchdog: judge a job, look ahead, or tell the hooks and act on a hang or a failure."""

import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from stepwire.fabric.journal.disk import write_all
from stepwire.schemas import wire
from stepwire.schemas.errands import ERRAND_SECONDS, Check, Errand, Remark
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.evidence import saved_evidence
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.backends.base import Backend
from stepwire.srun.backends.choice import backend_called
from stepwire.srun.watchdog.hooks import run_hook

if TYPE_CHECKING:
    from stepwire.srun.watchdog.acting import Actor

_RULING_SECONDS = 60
"""For so long a failed job keeps its nodes, if the state folder or the controller does not answer."""
_REGROUPING_SECONDS = 90.0
"""An elastic torchrun notices a lost node after 15 s, and waits 30 s for others before it goes on."""
_JOURNAL_SECONDS = 10.0


def _print(remark: Remark) -> None:
    write_all(1, [msgspec.json.encode(remark), b"\n"])


def _remark(kind: str, text: str) -> None:
    _print(Remark(kind, printable(text)))


def _has_running_steps(backend: Backend, errand: Errand) -> bool:
    key, catalog = errand.step, backend.catalog()
    keys = [each for each in catalog.steps(key.job) if each != key] if key.step == BATCH else []
    return any(not catalog.state(each).outcome for each in keys if each.attempt == key.attempt)


def _await_journal(
    backend: Backend, step: StepKey, is_ready: Callable[[StepState, int], bool]
) -> tuple[StepState | None, bool]:
    """On Slurm, readers see a copy that is a moment behind. `is_ready` gets its state and its end.

    Returns the last state that could be read, and whether that was ready.
    """
    deadline, state = time.monotonic() + _JOURNAL_SECONDS, None
    while time.monotonic() < deadline:
        with suppress(StepwireError, OSError):
            state, end = backend.catalog().reader(step).state_at()
            if is_ready(state, end):
                return state, True
        time.sleep(0.1)
    return state, False


def _notify(backend: Backend, errand: Errand, state: StepState | None) -> None:
    from stepwire.srun.watchdog.payload import payload_of

    report = payload_of(backend, errand, state)
    variables = {"STEPWIRE_EVENT": errand.event, "STEPWIRE_EVENT_JOB": errand.job_name}
    for hook in errand.hooks:
        if trouble := run_hook(hook, variables, json.dumps(report).encode() + b"\n"):
            _remark("notify", f"step {errand.step}: the --notify command for the {errand.event} {trouble}")


def _check(backend: Backend, errand: Errand, check: Check) -> None:
    from stepwire.srun.alarms.check import judge_job

    for step, position in check.ends.items():
        if not _has_reached(backend, replace(errand.step, step=step), position):
            return  # what is missing may be progress
    remarks = judge_job(backend, errand.step, check, acts=errand.action != "report")
    alarms = any(remark.kind in ("quiet", "hung") for remark in remarks)
    if alarms and backend.is_suspended(errand.job_name):
        return
    if check.after_failure and any(remark.kind == "hung" for remark in remarks):
        return _end_if_stranded(backend, errand, check)
    for remark in remarks:
        _print(remark)


def _end_if_stranded(backend: Backend, errand: Errand, check: Check) -> None:
    from stepwire.srun.alarms.check import has_idle_launcher, is_hung

    if check.limit_seconds < _REGROUPING_SECONDS and has_idle_launcher(backend, errand.step):
        check = replace(check, limit_seconds=_REGROUPING_SECONDS)
    if is_hung(backend, errand.step, check):
        _actor(backend, errand).end_stranded_steps()


def _has_reached(backend: Backend, step: StepKey, position: int) -> bool:
    return _await_journal(backend, step, lambda state, end: end >= position)[1]


def _is_still_hung(backend: Backend, errand: Errand) -> bool:
    """A second look, since a hook takes time, and a first one may be unlucky."""
    from stepwire.srun.alarms.check import is_hung

    state = backend.catalog().state(errand.step)
    evidence = saved_evidence(state.notices)
    if not (errand.check and evidence and evidence.hung) or state.outcome:
        return False
    return is_hung(backend, errand.step, errand.check)


def _announce(backend: Backend, errand: Errand, text: str) -> None:
    """Waits for the hub to record it, since a step that has ended takes no notices."""
    said_ns = time.time_ns()

    def is_recorded(state: StepState, end: int) -> bool:
        noted = any(each.kind == "watchdog" and each.time_ns >= said_ns for each in state.notices)
        return noted or state.outcome is not None

    _remark("watchdog", text)
    _await_journal(backend, errand.step, is_recorded)


def _actor(backend: Backend, errand: Errand) -> "Actor":
    from stepwire.srun.watchdog.acting import Actor

    return Actor(backend, errand, partial(_announce, backend, errand), _remark)


def act(backend: Backend, errand: Errand) -> None:
    actor = _actor(backend, errand)
    if errand.action == "requeue" and actor.resume():
        return
    if errand.event == "ruling":
        actor.on_failure()
    elif _is_still_hung(backend, errand):
        actor.on_hang()
    else:
        doubt = "the job may be at work again, or its evidence is not saved"
        _remark("watchdog", f"step {errand.step} is left alone: {doubt}")


def run(errand: Errand) -> None:
    backend = backend_called(errand.backend)
    if errand.event == "check" and errand.check:
        return _check(backend, errand, errand.check)
    if errand.event == "foresight":
        from stepwire.srun.watchdog.foresight import look_ahead

        with suppress(StepwireError, OSError):  # nobody has asked for it, so its troubles are not told
            for remark in look_ahead(backend, errand):
                _print(remark)
        return

    def has_caught_up(state: StepState, end: int) -> bool:
        """Steps may outlast their script."""
        return end >= errand.end and not (errand.ended and _has_running_steps(backend, errand))

    state, _ = _await_journal(backend, errand.step, has_caught_up)
    if errand.event == "divergence":
        from stepwire.srun.diagnosis.diagnose import divergence_of

        if not (state and (text := divergence_of(backend.catalog(), errand.step))):
            return
        _remark("divergence", f"step {errand.step} has diverged: {text}")
    if errand.hooks:
        _notify(backend, errand, state)
    if errand.action != "report":
        act(backend, errand)


def main() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    errand = wire.Codec[Errand](Errand).decode(sys.stdin.buffer.read())
    signal.alarm(_RULING_SECONDS if errand.event == "ruling" else ERRAND_SECONDS)  # the hub may be gone
    try:
        run(errand)
    except (StepwireError, OSError) as error:
        _remark(
            "watchdog", f"step {errand.step}: the watchdog could not deal with the {errand.event}: {error}"
        )
