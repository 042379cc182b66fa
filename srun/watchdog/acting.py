"""Doing what --on-hang and --on-failure ask. An errand that is killed here can be run again."""

import signal
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from stepwire.daemons.store.rulings import keep_ruling, ruling_on, rulings_on
from stepwire.schemas.errands import ERRAND_SECONDS, Errand
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.hostlist import compress
from stepwire.schemas.story import Ruling, Trouble
from stepwire.schemas.text import counted
from stepwire.srun.backends.base import Backend
from stepwire.srun.reading.targets import resolve
from stepwire.srun.story.rule import rule, suspects
from stepwire.srun.story.trouble import trouble_of


class Actor:
    def __init__(
        self,
        backend: Backend,
        errand: Errand,
        announce: Callable[[str], None],
        remark: Callable[[str, str], None],
    ) -> None:
        """`announce` returns once its text is in the journal. `remark` takes a kind, and does not wait."""
        self._backend, self._errand = backend, errand
        self._announce, self._remark = announce, remark
        self._key, self._name = errand.step, errand.job_name

    def resume(self) -> bool:
        """Completes the requeue that an errand before us has begun, if there is one."""
        ruling = ruling_on(self._backend.catalog().files, self._key.job, self._key.attempt)
        return bool(ruling and ruling.action == "requeue" and self._requeue(ruling).action == "requeue")

    def on_failure(self) -> None:
        """The script has failed, and its end is kept from the scheduler."""
        ruling = self._requeue_if_worthwhile()
        if ruling and ruling.action != "requeue":
            self._keep(ruling)
            self._announce(f"job {self._name} is not requeued, as {ruling.reason}{self._advice(ruling)}")

    def on_hang(self) -> None:
        errand, advice = self._errand, ""
        if errand.action == "requeue":
            if not (ruling := self._requeue_if_worthwhile()) or ruling.action == "requeue":
                return
            advice = self._advice(ruling)
        else:
            ruling = self._cancellation("it hung")
        self._keep(replace(ruling, action="cancel", target="job" if errand.whole_job else "step"))
        target = f"job {self._name}" if errand.whole_job else f"step {self._key}"
        reason = ruling.reason if errand.action == "requeue" else "--on-hang=cancel"
        self._announce(f"cancelling {target} ({reason}){advice}")
        if errand.action == "requeue" and not self._is_ours():  # a requeue may have been slow to show
            return
        if errand.whole_job:
            self._backend.cancel_named(self._key.job, self._name)
        else:
            self._backend.cancel(self._key.job, self._key.step)

    def end_stranded_steps(self) -> None:
        """Only the steps: their script may have a use for the failure."""
        key, reason = self._key, "a task had failed and the others only waited"
        others = [step for step in self._errand.running if step != key.step]
        named = f"step {key}" + (f" and {counted(len(others), 'other step')}" if others else "")
        self._keep(replace(self._cancellation(reason), target="step"))
        self._announce(f"cancelling {named}: {reason} (--on-failure={self._errand.action})")
        self._backend.cancel(key.job, key.step)
        for step in others:
            with suppress(StepwireError):  # it may have followed the first by itself
                self._backend.cancel(key.job, step)

    def _trouble(self) -> Trouble:
        target = resolve(self._name, self._errand.backend, attempt=self._key.attempt)
        return trouble_of(replace(target, whole_array=False), stacks=self._errand.event == "hang")

    def _cancellation(self, reason: str) -> Ruling:
        trouble = Trouble(kind="unknown")
        with suppress(StepwireError, OSError):  # only the story needs it
            trouble = self._trouble()
        return Ruling(attempt=self._key.attempt, trouble=trouble, action="cancel", reason=reason)

    def _is_ours(self) -> bool:
        standing = self._backend.standing(self._key, self._name)
        return standing.is_running and standing.attempt == self._key.attempt

    def _requeue_if_worthwhile(self) -> Ruling | None:
        """None if somebody else has ended or requeued the attempt."""
        backend, key, most = self._backend, self._key, self._errand.max_requeues
        trouble, standing = self._trouble(), backend.standing(key, self._name)
        if not standing.is_running or standing.attempt != key.attempt:
            return None
        rulings = rulings_on(backend.catalog().files, key.job)
        earlier = [each for each in rulings if each.action == "requeue" and each.attempt < key.attempt]
        ruling = rule(trouble, earlier, standing, most)
        if ruling.excluded:
            objection = backend.objection(key, self._name, suspects(trouble, earlier, standing))
            ruling = rule(trouble, earlier, standing, most, objection)
        if ruling.action != "requeue":
            return ruling
        self._keep(ruling)
        # Requeues that cannot be stored are not counted, so then all attempts are.
        if key.attempt >= most and ruling_on(backend.catalog().files, key.job, key.attempt) != ruling:
            reason = "the state folder cannot keep count of its requeues"
            return replace(ruling, action="none", reason=reason, excluded=())
        without = f" without {compress(ruling.excluded)}" if ruling.excluded else ""
        said = "; ".join(filter(None, [trouble.summary, ruling.reason]))
        self._announce(f"requeueing job {self._name}{without} ({len(earlier) + 1} of {most}): {said}")
        return self._requeue(ruling)

    def _requeue(self, ruling: Ruling) -> Ruling:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the requeue ends the job that we are part of
        signal.alarm(ERRAND_SECONDS)
        try:
            trouble = self._backend.requeue(self._key, self._name, ruling.excluded)
        except StepwireError as error:
            return replace(ruling, action="none", reason=f"its requeue failed: {error}", excluded=())
        self._remark("requeued", "")
        if trouble:
            reason = f"{compress(ruling.excluded)} could not be left out: {trouble}"
            self._remark("watchdog", reason)
            ruling = replace(ruling, reason=reason, excluded=())
        self._keep(ruling := replace(ruling, done=True))
        return ruling

    def _keep(self, ruling: Ruling) -> None:
        keep_ruling(self._backend.home, self._key.job, ruling)

    def _advice(self, ruling: Ruling) -> str:
        steps = [*ruling.trouble.advice[:2], f"stepwire why {self._name}"]
        return f": {ruling.trouble.summary}; next: {'; '.join(dict.fromkeys(steps))}"
