"""A step as its srun knows it: what has been shown of it, and what the collector is told."""

import errno
import os
import signal
import stat
import time
from collections.abc import Iterable

from msgspec.structs import replace

from stepwire.daemons.logger.files import WriteFailed
from stepwire.daemons.logger.progress import ProgressLog
from stepwire.fabric.journal import ledger
from stepwire.fabric.subscriber import Delivery, Item
from stepwire.schemas import limits
from stepwire.schemas.errands import ALARM_KINDS
from stepwire.schemas.frames import Exit, Frame, Notice, TaskExited
from stepwire.schemas.ids import COLLECTOR, StepKey
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.stored import LoggerTask
from stepwire.srun.backends.slurm.endings import Endings
from stepwire.srun.backends.slurm.merge import Merge
from stepwire.srun.backends.slurm.own_output import OwnOutput
from stepwire.srun.backends.slurm.real_srun import Launched
from stepwire.srun.backends.slurm.reporting import SrunReporter

_ALWAYS_SAID = (*ALARM_KINDS, "files")
_OWN_NOTICES = ("slurm", "cancel", "disconnect")


class AttendedStep:
    def __init__(self, launched: Launched) -> None:
        screen_log = ProgressLog(f"{launched.progress_path}.screen") if launched.keeps_screen else None
        self.output = OwnOutput(launched.plan, self._write_failed, screen_log)
        self.endings = Endings()
        self.reporter = SrunReporter(launched.folder.contact, launched.token)
        self.merge: Merge | None = None
        self.position = 0
        """How far the journal has been read."""
        self.written_position: int | None = None
        """How far an srun that was killed had written the files."""
        self.srun_ended = False
        self.failure = ""
        self._launched = launched
        self._said: set[str] = set()

    def begin(self, info: StepInfo, source_count: int) -> None:
        if self.merge:
            return
        launched = self._launched
        self.merge = Merge(ledger.first_state(info, [Placement()] * source_count))
        if (spec := launched.plan.wiring.logger) and not launched.route.mirrored:
            facts = replace(launched.facts, id=info.key.job, attempt=info.key.attempt)
            task = LoggerTask(id=launched.token, facts=facts, step=info.key, spec=spec, contact=None)
            try:
                self.written_position = self.output.open_files(task, launched.progress_path)
                self.output.begin(self.merge.state)
            except WriteFailed as error:
                self.failure = str(error)
                launched.signal(signal.SIGTERM)

    def begin_unnamed(self) -> None:
        """For a launcher whose tasks do not know their step. Their output is still the job's."""
        key = StepKey(self._launched.facts.id, 0)
        self.begin(StepInfo(key=key, name="", task_count=1 + self._launched.route.labelled, started_ns=0), 1)

    def commit(self) -> None:
        self.output.commit()
        if self.merge:
            self.output.note_shown(self.merge.state.info.key, self.position)

    def show(self, items: list[Item], time_ns: int = 0) -> None:
        if self.merge:
            self.output.show(
                Delivery(self.merge.state, self.position, self.position, time_ns, items, COLLECTOR)
            )

    def show_new(self, source: int, items: Iterable[Item], time_ns: int = 0) -> None:
        """Of what may come both by the journal and by Slurm's path."""
        if self.merge:
            self.show(
                [each for each in self.merge.take(source, items) if self._is_for_the_caller(each)], time_ns
            )

    def note(self, kind: str, text: str, tasks: list[int] | None = None) -> None:
        self.report([Notice(kind, text[: limits.NOTICE_CHARACTERS // 2], time.time_ns(), tasks or [])])

    def report(self, frames: list[Frame]) -> None:
        if self.merge:
            self.reporter.add_frames(self.merge.state.info.key, frames)

    def report_exits(self, exits: dict[int, Exit]) -> None:
        self.report([TaskExited(task, exit, time.time_ns()) for task, exit in exits.items()])

    def _is_for_the_caller(self, item: Item) -> bool:
        """Trouble with the journal costs the job's own output nothing, so it is told to a person only."""
        if not isinstance(item, Notice):
            return not self._launched.route.mirrored
        if item.kind == "cut":
            unexpected = not (self.endings.forced or self.reporter.unpublished)
            first = unexpected and self.srun_ended and "cut" not in self._said
            self._said |= {"cut"} if first else set()
            return first
        if item.kind in _OWN_NOTICES or item.text in self._said:
            return False
        self._said.add(item.text if item.kind == "files" else "")
        return item.kind in _ALWAYS_SAID or os.isatty(2)

    def _write_failed(self, fd: int, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            return  # as under Slurm, the tasks run on to their end
        if error.errno == errno.EIO and stat.S_ISCHR(os.fstat(fd).st_mode):
            os._exit(128 + signal.SIGHUP)  # the terminal is gone: --on-disconnect decides
        else:
            self.failure = f"cannot write standard {'output' if fd == 1 else 'error'}: {error.strerror}"
