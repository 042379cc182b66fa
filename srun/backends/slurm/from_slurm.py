"""The output that reaches srun through the real one: Slurm's words, and what nodes could not publish."""

import os
import re
import time
from contextlib import suppress

from stepwire.daemons.slurm.slurm_path import Diverted, Hello, PathReader, Piece, SlurmText, TaskText
from stepwire.fabric.journal.disk import write_all
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Batch, Exit, Output, SourceJoined, TaskExited
from stepwire.schemas.ids import LAUNCHER, task_stream
from stepwire.schemas.messages import JoinStep
from stepwire.schemas.steps import StepInfo
from stepwire.schemas.text import printable
from stepwire.srun.backends.slurm.attended_step import AttendedStep
from stepwire.srun.backends.slurm.endings import CANCELLATION, LINK_RESET, OUT_OF_MEMORY
from stepwire.srun.backends.slurm.from_journal import FromJournal
from stepwire.srun.backends.slurm.launch_log import LaunchLog
from stepwire.srun.backends.slurm.real_srun import Launched

_BATCH: wire.Codec[Batch] = wire.Codec(Batch)
_READ_BYTES = 64 * limits.KIB
_EARLY_BYTES = 4 * limits.MIB
_LAYOUT_TICKS = 8
_OUR_SHELLS_WARNING = re.compile(rb"(?m)^/bin/bash: warning: setlocale: .*\n")
_UNNAMED = "this step is in no journal: the real srun has not said which step it is"
_WARNINGS = {
    "missing": "Stepwire cannot be started on {}, whose output takes Slurm's own path",
    "pipes": "no socket can be made in the runtime folder of {}, whose output takes Slurm's own path",
    "unreachable": "{} cannot reach the collector, so its output takes Slurm's own path: "
    "set STEPWIRE_LISTEN to an interface, and STEPWIRE_PORTS to ports, that it can reach",
}
_KILLED = (
    "the publisher on {} was killed: lines that it held may be missing, and later ones take Slurm's path"
)


class FromSlurm:
    def __init__(
        self, launched: Launched, step: AttendedStep, journal: FromJournal, *, successor: bool
    ) -> None:
        route = launched.route
        self.readers = {
            fd: PathReader(
                launched.token,
                channel,
                labelled=route.labelled,
                plain=not route.published,
                held=route.held,
                resumed=successor,
            )
            for channel, fd in launched.pipes.items()
        }
        """By pipe, while that is open."""
        self.last_words = b""
        self._launched = launched
        self._step = step
        self._journal = journal
        self._greeted: set[tuple[int, str]] = set()
        self._warned = False
        self._log = None if route.published else LaunchLog(verbose=launched.verbose, quiet=launched.quiet)
        self._early: list[Piece] = []
        """What has come since the launch began, while the log has not given the whole layout."""
        self._early_bytes = self._ticks = self._known_nodes = 0

    @property
    def nodes_by_job(self) -> dict[int, set[str]]:
        return self._log.nodes_by_job if self._log else {}

    def tick(self) -> None:
        """A step whose nodes are slow to start it, as while they fetch an image, is placed all the same."""
        if self._log and self._early:
            self._ticks += 1
            at_rest = self._log.has_every_part and self._log.node_count == self._known_nodes
            self._known_nodes = self._log.node_count
            if at_rest or self._step.merge or self._ticks > _LAYOUT_TICKS:
                self._place_bare_tasks()

    def close(self) -> None:
        for fd in list(self.readers):
            self._receive(self.readers.pop(fd).feed(b""))
        if self._early:
            self._place_bare_tasks()
        if self._launched.route.held:  # Spur names no task that failed
            self._step.endings.exits |= self._journal.all_exits()

    def read(self, fd: int) -> None:
        data = os.read(fd, _READ_BYTES)
        if self._launched.route.mirrored:
            self._pass_on_unread(fd, data)
        else:
            self._receive(self.readers[fd].feed(data))
        if not data:
            del self.readers[fd]
        if not self.readers:
            self.close()

    def _receive(self, pieces: list[Piece]) -> None:
        if not self._log or (self._step.merge and not self._early):
            self._take_pieces(pieces)
            return
        for piece in pieces:
            if isinstance(piece, SlurmText):
                self._log.learn_layout(piece.data)
            if self._early or self._log.node_count or isinstance(piece, TaskText):
                self._early.append(piece)
                self._early_bytes += len(piece.data) if isinstance(piece, TaskText | SlurmText) else 0
            else:
                self._take_pieces([piece])
        if self._log.all_started or self._early_bytes > _EARLY_BYTES:
            self._place_bare_tasks()

    def _place_bare_tasks(self) -> None:
        assert self._log
        launched = self._launched
        attempt = launched.environ.get("SLURM_RESTART_COUNT", "") if launched.facts.id else ""
        joins = self._log.joins(launched.token, launched.facts, int(attempt) if attempt.isdecimal() else 0)
        for join in joins:
            self._place(join)
            self._step.reporter.unpublished.add(join.source)
        if not (self._step.merge or launched.quiet):
            self._step.output.say(f"stepwire: warning: {_UNNAMED}")
        early, self._early = self._early, []
        self._take_pieces(early)

    def _is_void(self, text: bytes) -> bool:
        """A node that leaves amid input resets its link, and Slurm kills those that we still hold."""
        endings = self._step.endings
        if self._launched.link.holds_tasks and LINK_RESET.search(text):
            if exits := self._journal.all_exits():
                endings.forego(exits)
        return endings.foregone and b"Exited with exit code" not in text

    def _pass_on_unread(self, fd: int, data: bytes) -> None:
        with suppress(OSError):
            write_all(2, [b"" if self._is_void(data) else data])
        for piece in self.readers[fd].feed(data):
            if isinstance(piece, SlurmText | TaskText):
                self._step.report_exits(self._step.endings.read(piece.data))
                self.last_words = piece.data

    def _take_pieces(self, pieces: list[Piece]) -> None:
        now_ns = time.time_ns()
        frames: list[Output] = []
        for piece in pieces:
            if isinstance(piece, TaskText) and not CANCELLATION.search(piece.data[-4096:]):
                frames.append(
                    Output(task_stream(piece.task, piece.channel), 0, now_ns, memoryview(piece.data))
                )
                continue
            self._take_plain_output(frames)
            frames = []
            if isinstance(piece, Hello):
                self._greet(piece)
            elif isinstance(piece, Diverted):
                self._take_diverted(piece.batch)
            elif isinstance(piece, TaskText):
                self._step.endings.read(piece.data)
                stream = task_stream(piece.task, piece.channel)
                self._take_plain_output([Output(stream, 0, now_ns, memoryview(piece.data))])
            else:
                self._take_slurms_words(piece, now_ns)
        self._take_plain_output(frames)

    def _take_plain_output(self, frames: list[Output]) -> None:
        if frames:
            self._step.begin_unnamed()
            workers = self._step.merge.state.workers.values() if self._step.merge else ()
            launchers = {worker.task for worker in workers}
            for frame in frames if launchers else ():  # on this path, their workers' lines are mixed
                frame.rank = LAUNCHER if frame.stream >> 1 in launchers else None
            self._step.show([*frames])
            self._step.report([*frames])

    def _greet(self, hello: Hello) -> None:
        join = hello.join
        if (join.source, hello.why) in self._greeted:
            return
        self._greeted.add((join.source, hello.why))
        self._place(join)
        if hello.why not in ("stalled", "unreachable"):
            self._step.reporter.unpublished.add(join.source)
        if hello.why == "killed":
            now_ns = time.time_ns()
            self._journal.catch_up(lambda delivery: delivery.time_ns > now_ns)
            self._step.note("cut", text := _KILLED.format(join.node), join.tasks)
            self._step.output.say(f"stepwire: warning: {printable(text)}")
        elif hello.why in _WARNINGS and not (self._warned or self._launched.quiet):
            self._warned = True
            self._step.output.say(f"stepwire: warning: {_WARNINGS[hello.why].format(printable(join.node))}")

    def _place(self, join: JoinStep) -> None:
        info = StepInfo(key=join.step, name="", task_count=join.task_count, started_ns=0)
        self._step.begin(info, join.source_count)
        assert self._step.merge
        self._step.show(self._step.merge.take(join.source, [SourceJoined(join.node, join.tasks, 0)]))
        self._step.reporter.add_join(join)

    def _take_diverted(self, message: bytes) -> None:
        with suppress(StepwireError):
            batch = _BATCH.decode(message)
            if merge := self._step.merge:
                if merge.is_ahead(batch):
                    self._journal.catch_up(lambda delivery: not merge.is_ahead(batch))
                self._step.show_new(batch.source, batch.frames)
            self._step.reporter.add_batch(message)

    def _take_slurms_words(self, words: SlurmText, now_ns: int) -> None:
        """They follow what the tasks wrote before."""
        text, log = words.data, self._log
        if words.task is not None:
            text = _OUR_SHELLS_WARNING.sub(b"", text)
        if not text or self._is_void(text):
            return
        if log:
            # A lone task's last line may be unfinished and still on its way, so its exit comes at the end.
            if (completed := log.completed(text)) and self._launched.route.labelled:
                self._step.report_exits(dict.fromkeys(completed, Exit()))
            if log.hides(text):
                return
        self._journal.catch_up(lambda delivery: delivery.time_ns > now_ns)
        failures = self._step.endings.read(text, log.task_offset if log else 0)
        self._step.show([TaskExited(task, exit, now_ns) for task, exit in failures.items()])
        self._step.report_exits(failures)
        if words.task is not None and self._step.merge:
            self._step.show([Output(task_stream(words.task, words.channel), 0, now_ns, memoryview(text))])
            self._step.note(
                "cancel" if CANCELLATION.search(text) else "slurm", printable(text.strip()), [words.task]
            )
        else:
            self._step.output.pass_on(words.channel + 1, text)
            self.last_words = text
            if OUT_OF_MEMORY in text:
                self._step.note("slurm", printable(text.strip()), sorted(failures))
