"""The loop of srun beside a real one: it writes the job's own output, and reports to the collector.

Output comes from the collector's node-local journal or, where that fails, through the real srun. So
neither the collector nor the state folder can hold it up.
"""

import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepwire.daemons.slurm.job_keeper import ensure_keeper
from stepwire.fabric.net import sockets
from stepwire.fabric.net.sockets import POLLIN, new_token
from stepwire.schemas.frames import Exit
from stepwire.schemas.messages import Order, Steer
from stepwire.schemas.steps import StepState
from stepwire.srun.backends.slurm.attended_step import AttendedStep
from stepwire.srun.backends.slurm.from_journal import FromJournal
from stepwire.srun.backends.slurm.from_slurm import FromSlurm
from stepwire.srun.backends.slurm.merge import Merge
from stepwire.srun.backends.slurm.real_srun import Launched

if TYPE_CHECKING:
    from stepwire.srun.backends.slurm.helper_step import HelperStep

_TICK_SECONDS = 0.25
_COLLECTOR_SECONDS = 4.0
"""How long the end waits for a silent collector, which is long enough for one to be started again."""
_ARCHIVE_SECONDS = 30.0
_ESCALATE_SECONDS = 3.0
_UNFORWARDED = (
    "forwarded files may lack lines: the helper step that reads them failed, or came after the tasks' end"
)
_OVERFLOW = "the collector was away for so long that output which took Slurm's own path is missing here"


class Attendant:
    def __init__(self, launched: Launched, *, successor: bool = False) -> None:
        """A `successor` goes on where an srun that was killed has stopped."""
        self._step = step = AttendedStep(launched)
        self.output, self.endings, self.reporter = step.output, step.endings, step.reporter
        self.on_turn: Callable[[], None] = lambda: None
        self._launched = launched
        self._journal = FromJournal(launched, step, successor=successor)
        self._slurm = FromSlurm(launched, step, self._journal, successor=successor)
        self._tick_at = self._keeper_at = time.monotonic() + _TICK_SECONDS
        self._escalate_at: float | None = None
        self._helper: HelperStep | None = None
        # A successor's would number its batches anew, beside one that may still run.
        self._may_start_helper = launched.may_have_helper and not successor

    @property
    def merge(self) -> Merge | None:
        return self._step.merge

    @property
    def failure(self) -> str:
        return self._step.failure

    @property
    def last_words(self) -> bytes:
        """The real srun's newest line."""
        return self._slurm.last_words

    def run(self) -> Exit:
        """Returns how the real srun ended, once the job's own output is complete."""
        while self._slurm.readers:
            self._turn()
        exit = self.endings.of_srun(self._launched.wait() or self._worst_exit())
        self._step.srun_ended = True
        self._finish_helper()
        self._report_end(exit)
        self._await_journal()
        if not self.reporter.settled:
            self._launched.folder.leave_exit(self._launched.token, exit)
        self.output.close()
        self._step.failure = self.failure or self.output.failure
        return exit

    def note(self, kind: str, text: str, tasks: list[int] | None = None) -> None:
        self._step.note(kind, text, tasks)

    def terminate(self) -> None:
        """Through the publishers, so that the journal stays whole. Slurm would kill them with the tasks."""
        self._escalate_at = self._escalate_at or time.monotonic() + _ESCALATE_SECONDS
        if self.merge:
            self.reporter.tell(
                Steer(new_token(), self.merge.state.info.key, Order("terminate", signal.SIGKILL))
            )

    def _turn(self) -> None:
        reporter, now = self.reporter, time.monotonic()
        reporter.send(now)
        watched: list[tuple[object, int]] = [(reporter.socket, POLLIN)]
        if self._journal.feed is not None:
            watched.append((self._journal.feed, POLLIN))
        if not reporter.is_busy(now):
            watched += [(fd, POLLIN) for fd in self._slurm.readers]
        ready = sockets.wait(watched, 0 if self._journal.behind else self._tick_at - now)
        if self._journal.feed in ready:
            self._journal.take_publications()
        self._journal.read_some()
        if reporter.socket in ready:
            reporter.receive(time.monotonic())
            self._journal.subscribe()
        for fd in self._slurm.readers.keys() & ready:
            self._slurm.read(fd)
        self._step.commit()
        if reporter.position is not None:
            reporter.position = self._step.position
        if (now := time.monotonic()) >= self._tick_at:
            self._tick_at = now + _TICK_SECONDS
            self._tick(now, quiet=not self._slurm.readers.keys() & ready)
        if self._may_start_helper and reporter.news.step:
            self._start_helper()
        self.on_turn()

    def _start_helper(self) -> None:
        launched = self._launched
        if self.merge and (launched.link.forwarding or self.reporter.news.probed):
            from stepwire.srun.backends.slurm.helper_step import HelperStep

            self._may_start_helper = False
            state = self.merge.state
            nodes = [source.node for source in state.sources]
            parts = self._slurm.nodes_by_job
            self._helper = HelperStep(state.info.key, nodes, parts, launched.link, launched.environ)

    def _finish_helper(self) -> None:
        self._may_start_helper = False
        complete = self._helper and self._helper.finish()
        if self._launched.link.forwarding and not (complete or self._launched.route.published):
            self.note("files", _UNFORWARDED)

    def _tick(self, now: float, quiet: bool) -> None:
        reporter, launched = self.reporter, self._launched
        if quiet and not self._journal.held_up:
            self._step.show([], time.time_ns())  # time passes for unfinished lines
        self._journal.suspect_loss()
        self._slurm.tick()
        if (
            quiet and self._slurm.readers and launched.has_ended()
        ):  # something that it started holds its pipes
            self._slurm.close()
        if reporter.overflowed and self.merge:
            reporter.overflowed = False
            self._note_overflow(self.merge.state)
        if now >= self._keeper_at:
            self._keeper_at = now + 4 * _TICK_SECONDS
            ensure_keeper(launched.folder)
        if reporter.news.terminating:
            self._escalate_at = self._escalate_at or now + _ESCALATE_SECONDS
        if self._escalate_at and now >= self._escalate_at:  # nodes without a publisher take no orders
            self._escalate_at = float("inf")
            launched.signal(signal.SIGTERM)

    def _await_journal(self) -> None:
        """All that nodes have sent is in the collector's folder by now, whatever becomes of the collector."""
        self._journal.catch_up(lambda delivery: False)
        reporter, began = self.reporter, time.monotonic()
        # A batch job's end waits for the state folder, so its steps need not. The summary is read from there.
        needs_archive = self.endings.worth_a_summary or not self._launched.folder.has_script()
        while not (reporter.settled and reporter.position is None):
            finished = self._journal.finished
            waited = time.monotonic() - began
            done = (finished and not (needs_archive and reporter.news.archiving)) or (
                reporter.news.failing and (finished or waited > 1)
            )
            if reporter.settled and (done or waited > _ARCHIVE_SECONDS):
                reporter.position = None
            elif (
                reporter.refused
                or min(waited, reporter.silent_seconds(time.monotonic())) > _COLLECTOR_SECONDS
            ):
                return
            elif not os.path.isdir(self._launched.folder.path):
                return
            self._turn()

    def _note_overflow(self, state: StepState) -> None:
        """The collector sees for itself what is missing of diverted batches."""
        tasks = [task for task, known in state.tasks.items() if known.source in self.reporter.unpublished]
        if tasks:
            self.note("cut", _OVERFLOW, tasks)

    def _report_end(self, exit: Exit) -> None:
        self._journal.catch_up(lambda delivery: False)
        self._step.commit()  # whoever sees the step's end may read its files
        if self.merge:
            self._step.report_exits(self.endings.rest(self.merge.state.tasks, exit))
        self.reporter.ending = self.reporter.ending or self.endings.verdict
        self.reporter.exit = exit

    def _worst_exit(self) -> Exit:
        return max(self.endings.exits.values(), key=lambda each: each.severity, default=Exit())
