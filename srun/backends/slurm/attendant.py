"""The loop of srun beside a real one: it writes the job's own output, and reports to the collector.

Output comes from the collector's node-local journal or, where that fails, through the real srun. So
neither the collector nor the state folder can hold it up.
"""

import errno
import os
import signal
import stat
import time
from collections.abc import Callable
from contextlib import suppress

import zmq
from msgspec.structs import replace

from stepwire.daemons.logger.files import WriteFailed
from stepwire.daemons.slurm.job_keeper import ensure_keeper
from stepwire.daemons.slurm.slurm_path import Diverted, Hello, PathReader, Piece, SlurmText, TaskText
from stepwire.fabric.disk import LocalDisk, write_all
from stepwire.fabric.journal import ledger
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.net import sockets
from stepwire.fabric.net.sockets import POLLIN, new_token
from stepwire.fabric.subscriber import Delivery, Item, Subscriber
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Batch, Exit, Frame, Notice, Output, SourceJoined, TaskExited
from stepwire.schemas.ids import COLLECTOR, STDERR, STDOUT, StepKey, task_stream
from stepwire.schemas.messages import JoinStep, Order, Steer
from stepwire.schemas.steps import Placement, StepInfo, StepState
from stepwire.schemas.stored import LoggerTask
from stepwire.schemas.text import printable
from stepwire.srun.backends.slurm.endings import CANCELLATION, OUT_OF_MEMORY, Endings
from stepwire.srun.backends.slurm.merge import Merge
from stepwire.srun.backends.slurm.own_output import OwnOutput
from stepwire.srun.backends.slurm.real_srun import Launched
from stepwire.srun.backends.slurm.reporting import Reporter

_BATCH: wire.Codec[Batch] = wire.Codec(Batch)
_TICK_SECONDS = 0.25
_READ_BYTES = 64 * limits.KIB
_CATCH_UP_BYTES = limits.MIB
_COLLECTOR_SECONDS = 4.0
"""How long the end waits for a silent collector, which is long enough for one to be started again."""
_ARCHIVE_SECONDS = 30.0
_ESCALATE_SECONDS = 3.0
_ALWAYS_SAID = ("silent", "files")
_OWN_NOTICES = ("slurm", "cancel", "disconnect")
_WARNINGS = {
    "missing": "Stepwire cannot be started on {}, whose output takes Slurm's own path",
    "pipes": "no socket can be made in the runtime folder of {}, whose output takes Slurm's own path",
    "unreachable": "{} cannot reach the collector, so its output takes Slurm's own path: "
    "set STEPWIRE_LISTEN to an interface, and STEPWIRE_PORTS to ports, that it can reach",
}
_KILLED = (
    "the publisher on {} was killed: lines that it held may be missing, and later ones take Slurm's path"
)
_OVERFLOW = "the collector was away for so long that output which took Slurm's own path is missing here"


class Attendant:
    def __init__(self, launched: Launched, *, successor: bool = False) -> None:
        """A `successor` goes on where an srun that was killed has stopped."""
        self.output = OwnOutput(launched.plan, self._write_failed)
        self.endings = Endings()
        self.reporter = Reporter(launched.folder.contact, launched.token)
        self.on_turn: Callable[[], None] = lambda: None
        self.merge: Merge | None = None
        self.last_words = b""
        """The real srun's newest line."""
        self.failure = ""
        self._launched = launched
        self._successor = successor
        self._readers = {
            fd: PathReader(launched.token, channel, labelled=launched.route.labelled, plain=successor)
            for channel, fd in launched.pipes.items()
        }
        self._subscriber: Subscriber | None = None
        self._feed: sockets.Socket | None = None
        self._start_position: int | None = None
        self._said: set[str] = set()
        self._greeted: set[tuple[int, str]] = set()
        self._closed_channels: set[int] = set()
        self._tick_at = self._keeper_at = time.monotonic() + _TICK_SECONDS
        self._escalate_at: float | None = None
        self._exit: Exit | None = None

    def run(self) -> Exit:
        """Returns how the real srun ended, once the job's own output is complete."""
        while self._readers:
            self._turn()
        self._exit = exit = self.endings.of_srun(self._launched.wait() or self._worst_exit())
        self._report_end(exit)
        self._await_journal()
        self.output.close()
        self.failure = self.failure or self.output.failure
        return exit

    def note(self, kind: str, text: str, tasks: list[int] | None = None) -> None:
        self._report([Notice(kind, text[: limits.NOTICE_CHARACTERS // 2], time.time_ns(), tasks or [])])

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
        if self._feed is not None:
            watched.append((self._feed, POLLIN))
        if not reporter.is_busy(now):
            watched += [(fd, POLLIN) for fd in self._readers]
        behind = self._subscriber and self._subscriber.behind
        ready = sockets.wait(watched, 0 if behind else self._tick_at - now)
        if self._feed in ready:
            self._take_publications()
        if self._subscriber and self._subscriber.behind:
            stop = self._subscriber.position + _CATCH_UP_BYTES
            self._read_journal(lambda delivery: delivery.end >= stop)
        if reporter.socket in ready:
            reporter.receive(time.monotonic())
            self._subscribe()
        for fd in self._readers.keys() & ready:
            self._read_pipe(fd)
        self.output.commit()
        if self._subscriber and reporter.position is not None:
            reporter.position = self._subscriber.position
        if (now := time.monotonic()) >= self._tick_at:
            self._tick_at = now + _TICK_SECONDS
            self._tick(now, quiet=not self._readers.keys() & ready)
        self.on_turn()

    def _tick(self, now: float, quiet: bool) -> None:
        reporter, launched = self.reporter, self._launched
        if quiet and not self._is_held_up():
            self._show([], time.time_ns())  # time passes for unfinished lines
        if self._subscriber:
            self._subscriber.doubt()
        if quiet and self._readers and launched.has_ended():  # something that it started holds its pipes
            for fd in list(self._readers):
                self._take_pieces(self._readers.pop(fd).feed(b""))
        if reporter.overflowed and self.merge:
            reporter.overflowed = False
            self._note_overflow(self.merge.state)
        if now >= self._keeper_at:
            self._keeper_at = now + 4 * _TICK_SECONDS
            ensure_keeper(launched.folder)
        if self.merge and not self.endings.aborted:  # a task that is saving its state must not meet SIGPIPE
            for action in [("close_stdout", "close_stderr")[each] for each in self._closed_channels]:
                if action not in self._said and reporter.silent_seconds(now) < 2:
                    self._said.add(action)
                    reporter.tell(Steer(new_token(), self.merge.state.info.key, Order(action)))
        if reporter.news.terminating:
            self._escalate_at = self._escalate_at or now + _ESCALATE_SECONDS
        if self._escalate_at and now >= self._escalate_at:  # nodes without a publisher take no orders
            self._escalate_at = float("inf")
            launched.signal(signal.SIGTERM)

    def _is_held_up(self) -> bool:
        subscriber = self._subscriber
        return bool(
            subscriber and (subscriber.behind or (subscriber.heartbeat and subscriber.heartbeat.stalled))
        )

    # The journal

    def _subscribe(self) -> None:
        key = self.reporter.news.step
        if key is None or self._feed is not None:
            return
        folder = self._launched.folder
        try:
            reader = JournalReader(LocalDisk(folder.spool), key)
            first = reader.state_at(0)[0]
            self._begin(first.info, len(first.sources))
            start = 0
            if self._successor:
                start = reader.state_at()[1] if self._start_position is None else self._start_position
                self._resume(reader.state_at(start)[0])
            self._subscriber = Subscriber(reader, start)
        except StepwireError:
            return
        self._feed, _ = sockets.connect(zmq.SUB, folder.contact.feed, folder.contact)
        self._feed.set(zmq.SUBSCRIBE, key.topic)

    def _resume(self, state: StepState) -> None:
        assert self.merge
        self.merge.state = state
        self.endings.exits |= {task: known.exit for task, known in state.tasks.items() if known.exit}
        for source, known in enumerate(state.sources):
            if known.joined_ns and not known.batches:
                self.reporter.unpublished.add(source)

    def _take_publications(self) -> None:
        assert self._feed is not None
        for _ in range(128):
            if (frame := sockets.receive(self._feed)) is None or self._subscriber is None:
                return
            payload = frame.buffer[len(self._subscriber.key.topic) :]
            with suppress(StepwireError):
                if delivery := self._subscriber.offer(payload):
                    self._take_delivery(delivery)

    def _read_journal(self, enough: Callable[[Delivery], bool]) -> None:
        try:
            while self._subscriber and (delivery := self._subscriber.take()):
                self._take_delivery(delivery)
                if enough(delivery):
                    return
        except StepwireError:
            self._subscriber = None  # its folder is gone, and the nodes will turn to Slurm's path

    def _catch_up(self, enough: Callable[[Delivery], bool]) -> None:
        self.reporter.receive(time.monotonic())
        self._subscribe()
        if self._subscriber:
            self._subscriber.doubt()
            self._read_journal(enough)

    def _take_delivery(self, delivery: Delivery) -> None:
        if self.merge and delivery.items:
            items = self.merge.take(delivery.source, delivery.items)
            self._show([item for item in items if self._is_for_the_caller(item)], delivery.time_ns)

    def _is_for_the_caller(self, item: Item) -> bool:
        """Trouble with the journal costs the job's own output nothing, so it is told to a person only."""
        if not isinstance(item, Notice):
            return not self._launched.route.mirrored
        if item.kind == "cut":
            unexpected = not (self.endings.forced or self.reporter.unpublished)
            first = unexpected and self._exit is not None and "cut" not in self._said
            self._said |= {"cut"} if first else set()
            return first
        if item.kind in _OWN_NOTICES or item.text in self._said:
            return False
        self._said.add(item.text if item.kind == "files" else "")
        return item.kind in _ALWAYS_SAID or os.isatty(2)

    def _await_journal(self) -> None:
        """All that nodes have sent is in the collector's folder by now, whatever becomes of the collector."""
        self._catch_up(lambda delivery: False)
        reporter, began = self.reporter, time.monotonic()
        while not (reporter.settled and reporter.position is None):
            finished = self._subscriber is None or self._subscriber.finished
            waited = time.monotonic() - began
            done = (finished and not reporter.news.archiving) or (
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

    # Slurm's path

    def _read_pipe(self, fd: int) -> None:
        data = os.read(fd, _READ_BYTES)
        if self._launched.route.mirrored:
            self._pass_on_unread(fd, data)
        else:
            self._take_pieces(self._readers[fd].feed(data))
        if not data:
            del self._readers[fd]

    def _pass_on_unread(self, fd: int, data: bytes) -> None:
        with suppress(OSError):
            write_all(2, [data])
        for piece in self._readers[fd].feed(data):
            if isinstance(piece, SlurmText | TaskText):
                self._report_exits(self.endings.read(piece.data))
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
                self.endings.read(piece.data)
                stream = task_stream(piece.task, piece.channel)
                self._take_plain_output([Output(stream, 0, now_ns, memoryview(piece.data))])
            else:
                self._take_slurms_words(piece, now_ns)
        self._take_plain_output(frames)

    def _take_plain_output(self, frames: list[Output]) -> None:
        if frames:
            self._begin_unnamed()
            self._show([*frames])
            self._report([*frames])

    def _greet(self, hello: Hello) -> None:
        join = hello.join
        if (join.source, hello.why) in self._greeted:
            return
        self._greeted.add((join.source, hello.why))
        self._place(join)
        if hello.why not in ("stalled", "unreachable"):
            self.reporter.unpublished.add(join.source)
        if hello.why == "killed":
            now_ns = time.time_ns()
            self._catch_up(lambda delivery: delivery.time_ns > now_ns)
            self.note("cut", text := _KILLED.format(join.node), join.tasks)
            self.output.say(f"stepwire: warning: {printable(text)}")
        elif hello.why in _WARNINGS and not ("warning" in self._said or self._launched.quiet):
            self._said.add("warning")
            self.output.say(f"stepwire: warning: {_WARNINGS[hello.why].format(printable(join.node))}")

    def _place(self, join: JoinStep) -> None:
        info = StepInfo(key=join.step, name="", task_count=join.task_count, started_ns=0)
        self._begin(info, join.source_count)
        assert self.merge
        self._show(self.merge.take(join.source, [SourceJoined(join.node, join.tasks, 0)]))
        self.reporter.add_join(join)

    def _take_diverted(self, message: bytes) -> None:
        with suppress(StepwireError):
            batch = _BATCH.decode(message)
            if merge := self.merge:
                if merge.is_ahead(batch):
                    self._catch_up(lambda delivery: not merge.is_ahead(batch))
                self._show(
                    [each for each in merge.take(batch.source, batch.frames) if self._is_for_the_caller(each)]
                )
            self.reporter.add_batch(message)

    def _take_slurms_words(self, words: SlurmText, now_ns: int) -> None:
        """They follow what the tasks wrote before."""
        text = words.data
        self._catch_up(lambda delivery: delivery.time_ns > now_ns)
        failures = self.endings.read(text)
        self._show([TaskExited(task, exit, now_ns) for task, exit in failures.items()])
        self._report_exits(failures)
        if words.task is not None and self.merge:
            self._show([Output(task_stream(words.task, words.channel), 0, now_ns, memoryview(text))])
            self.note(
                "cancel" if CANCELLATION.search(text) else "slurm", printable(text.strip()), [words.task]
            )
        else:
            self.output.pass_on(words.channel + 1, text)
            self.last_words = text
            if OUT_OF_MEMORY in text:
                self.note("slurm", printable(text.strip()), sorted(failures))

    # The step

    def _begin(self, info: StepInfo, source_count: int) -> None:
        if self.merge:
            return
        launched = self._launched
        self.merge = Merge(ledger.first_state(info, [Placement()] * source_count))
        if (spec := launched.plan.wiring.logger) and not launched.route.mirrored:
            facts = replace(launched.facts, id=info.key.job, attempt=info.key.attempt)
            task = LoggerTask(id=launched.token, facts=facts, step=info.key, spec=spec, contact=None)
            try:
                self._start_position = self.output.open_files(task, launched.progress_path)
                self.output.begin(self.merge.state)
            except WriteFailed as error:
                self.failure = str(error)
                launched.signal(signal.SIGTERM)

    def _begin_unnamed(self) -> None:
        """For a launcher whose tasks do not know their step. Their output is still the job's."""
        key = StepKey(self._launched.facts.id, 0)
        self._begin(StepInfo(key=key, name="", task_count=1 + self._launched.route.labelled, started_ns=0), 1)

    def _show(self, items: list[Item], time_ns: int = 0) -> None:
        if self.merge:
            position = self._subscriber.position if self._subscriber else 0
            self.output.show(Delivery(self.merge.state, position, position, time_ns, items, COLLECTOR))

    def _report(self, frames: list[Frame]) -> None:
        if self.merge:
            self.reporter.add_frames(self.merge.state.info.key, frames)

    def _report_exits(self, exits: dict[int, Exit]) -> None:
        self._report([TaskExited(task, exit, time.time_ns()) for task, exit in exits.items()])

    def _note_overflow(self, state: StepState) -> None:
        """The collector sees for itself what is missing of diverted batches."""
        tasks = [task for task, known in state.tasks.items() if known.source in self.reporter.unpublished]
        if tasks:
            self.note("cut", _OVERFLOW, tasks)

    def _report_end(self, exit: Exit) -> None:
        self._catch_up(lambda delivery: False)
        self.output.commit()  # whoever sees the step's end may read its files
        if self.merge:
            self._report_exits(self.endings.rest(self.merge.state.tasks, exit))
        self.reporter.ending = self.reporter.ending or self.endings.verdict
        self.reporter.exit = exit

    def _worst_exit(self) -> Exit:
        return max(self.endings.exits.values(), key=lambda each: each.severity, default=Exit())

    def _write_failed(self, fd: int, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self._closed_channels |= {STDOUT, STDERR} if self.output.screen.shared else {fd - 1}
        elif error.errno == errno.EIO and stat.S_ISCHR(os.fstat(fd).st_mode):
            os._exit(128 + signal.SIGHUP)  # the terminal is gone: --on-disconnect decides
        else:
            self.failure = f"cannot write standard {'output' if fd == 1 else 'error'}: {error.strerror}"
