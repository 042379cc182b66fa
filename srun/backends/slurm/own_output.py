"""The job's own output of one step: the caller's stdout and stderr, and the files of -o and -e."""

import os
from collections.abc import Callable
from contextlib import suppress

from stepwire.daemons.logger.files import WriteFailed
from stepwire.daemons.logger.progress import Progress, ProgressLog
from stepwire.daemons.logger.writer import FileWriter
from stepwire.fabric.journal.disk import write_all
from stepwire.fabric.render.labels import Labels
from stepwire.fabric.render.lines import Sink
from stepwire.fabric.render.printer import Printer
from stepwire.fabric.subscriber import Delivery, Item
from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey, is_file, is_stderr, task_of
from stepwire.schemas.patterns import is_per_node
from stepwire.schemas.steps import StepState
from stepwire.schemas.stored import LoggerTask
from stepwire.srun.console.screen import Screen
from stepwire.srun.console.wiring import Plan

_UNWRITTEN_BYTES = 8 * limits.MIB


class OwnOutput:
    def __init__(
        self, plan: Plan, on_error: Callable[[int, OSError], None], screen_log: ProgressLog | None
    ) -> None:
        """`screen_log` is for a successor that can write to the same stdout and stderr."""
        self._screen_log = screen_log
        self._screen_progress = screen_log.load() if screen_log else Progress()
        self.screen = Screen(on_error, self._screen_progress.merges)
        self.failure = ""
        """Why a file lacks output."""
        self._shown = plan.stdout, plan.stderr
        self._printer = Printer(self._route, Labels(plan.label_format), self._remark, lone=self._lone)
        self._files: FileWriter | None = None
        self._by_node = False

    def open_files(self, task: LoggerTask, progress_path: str) -> int | None:
        """Returns how far into the journal an srun that was killed had written them."""
        self._files = FileWriter(task, ProgressLog(progress_path))
        self._by_node = any(route and is_per_node(route) for route in (task.spec.stdout, task.spec.stderr))
        return self._files.progress.positions.get(task.step) if task.step else None

    def shown_position(self, key: StepKey) -> int | None:
        """How far into the journal an attendant that was killed had written the screen, if that is known."""
        return self._screen_progress.positions.get(key, 0) if self._screen_log else None

    def note_shown(self, key: StepKey, position: int) -> None:
        progress = self._screen_progress
        if self._screen_log and progress.positions.get(key, 0) != position:
            progress.number, progress.positions[key] = progress.number + 1, position
            progress.merges = self.screen.merges
            with suppress(OSError):  # at worst, a successor repeats more
                self._screen_log.store(progress)

    def begin(self, state: StepState) -> None:
        """Even a silent task gets its files. Raises WriteFailed if one cannot be opened."""
        files, self._files = self._files, None
        if files:
            files.open_files(state, list(state.tasks) if self._by_node else range(state.info.task_count))
            self._files = files

    def show(self, delivery: Delivery) -> None:
        self._printer.show(delivery)
        if self._files:
            try:
                self._files.take(delivery)
            except WriteFailed as error:
                self._give_up_files(error)

    def say(self, text: str) -> None:
        self.pass_on(2, f"{text}\n".encode(errors="backslashreplace"))

    def pass_on(self, fd: int, data: bytes) -> None:
        """Words that are in no step's journal. In a batch job's file, they count as the script's."""
        self.commit()
        sink = self.screen.stdout if fd == 1 else self.screen.stderr
        if os.isatty(fd):
            sink.remark(data)
            return
        sink.remark(b"")
        with suppress(OSError):
            write_all(fd, [data])

    def commit(self, *, last: bool = False) -> None:
        """A full disk may have room again, so what it refuses is kept for a while."""
        if self._files:
            try:
                self._files.commit()
                if last:
                    self._files.close()
            except WriteFailed as error:
                if last or self._files.pending_bytes > _UNWRITTEN_BYTES:
                    self._give_up_files(error)

    def close(self) -> None:
        self.screen.close()
        if self._files:
            self._files.finish()
        self.commit(last=True)

    def _give_up_files(self, error: WriteFailed) -> None:
        self._files, self.failure = None, str(error)

    def _route(self, state: StepState, stream: int) -> Sink | None:
        error = is_stderr(stream)
        sink = self.screen.stderr if error else self.screen.stdout
        return sink if self._shown[error].covers(task_of(stream)) else None

    def _lone(self, state: StepState, stream: int) -> bool:
        alone = state.info.task_count == 1 or self._shown[is_stderr(stream)].tasks == "one"
        return alone and not is_file(stream)

    def _remark(self, state: StepState, item: Item, text: str) -> None:
        self.say(f"srun: {text}")
