"""Publishes a batch script's output by following the job's files. The script does not depend on it."""

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from stepwire.daemons.host import processes
from stepwire.daemons.node.echo import ECHO_VARIABLE, Echo, echo_folder, reopen_for_reading
from stepwire.daemons.node.script_output import ScriptOutput
from stepwire.daemons.node.source import FileReader, Source
from stepwire.daemons.slurm.collector.script_alarms import AlarmCopier
from stepwire.daemons.slurm.job_folder import SCRIPT_LAUNCH, JobFolder, JobSetup, ScriptSetup
from stepwire.daemons.slurm.link import parse_identity
from stepwire.fabric.dropping import DroppingPublisher
from stepwire.fabric.journal import ledger
from stepwire.fabric.journal.disk import LocalDisk, read_file, replace_file, write_all
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.net.client import Client
from stepwire.fabric.publisher import Publisher
from stepwire.fabric.render.labels import Labels
from stepwire.fabric.render.lines import LineSink
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit, FileNamed, Frame, Notice, Output, StreamEnded
from stepwire.schemas.ids import STDERR, STDOUT, is_file, task_stream
from stepwire.schemas.messages import JoinStep, StepStarted
from stepwire.schemas.steps import Placement, StepInfo, StepState
from stepwire.schemas.wire import Buffer

_CHECK_SECONDS = 0.5
_JOIN_SECONDS = 2.0
_LAST_ALARMS_SECONDS = 0.02
_IN_FLIGHT_SECONDS = 0.3


class _ForwardedLines:
    """Appends the lines of forwarded files to the job's own."""

    def __init__(self, folder: JobFolder, script: ScriptSetup, join: JoinStep) -> None:
        info = StepInfo(key=join.step, name="batch", task_count=1, started_ns=0)
        self._state = ledger.first_state(info, [Placement(join.node, (0,))])
        self._labels = Labels("")
        self._fd = os.open(f"/proc/{script.parent.pid}/fd/1", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        self._echo = Echo.for_descriptor(self._fd, {ECHO_VARIABLE: echo_folder(folder.path)})
        self._sink = LineSink(self._write)

    def take(self, frame: Frame) -> None:
        if isinstance(frame, FileNamed):
            ledger.apply_frame(self._state, 0, frame, 0, 0)
        elif isinstance(frame, Output) and is_file(frame.stream):
            label = self._labels(self._state, frame.stream, frame.time_ns)
            self._sink.feed((self._state.info.key, frame.stream), frame.data, label, False)
        elif isinstance(frame, StreamEnded):
            self._sink.end((self._state.info.key, frame.stream))

    def _write(self, parts: Sequence[Buffer]) -> None:
        if self._echo:
            self._echo.note(parts)
        with suppress(OSError):  # the journal has them
            write_all(self._fd, parts)


def _journalled(folder: JobFolder, join: JoinStep) -> StepState | None:
    """What a follower that was killed has published."""
    if not os.path.isdir(f"{folder.spool}/{join.step.folder}"):
        return None
    with suppress(StepwireError), Client(folder.contact) as client:
        client.call(join, StepStarted, patience_seconds=_JOIN_SECONDS)
    time.sleep(_IN_FLIGHT_SECONDS)
    return JournalReader(LocalDisk(folder.spool), join.step).state_at()[0]


def _start(folder: JobFolder, setup: JobSetup, script: ScriptSetup) -> tuple[Source, ScriptOutput] | None:
    join = parse_identity(SCRIPT_LAUNCH, script.identity)
    before = _journalled(folder, join)
    if before and not before.sources[0].open:
        return None
    sizes = {stream: known.size for stream, known in before.streams.items()} if before else {}
    # A file keeps its bytes for as long as the collector takes. A pipe would hold the script up.
    kind = DroppingPublisher if script.discarded else Publisher
    publisher = kind(join.step, 0, time.monotonic())
    publisher.resume(before.sources[0].batches if before else 0, dict(sizes))
    opened = {fd: reopen_for_reading(fd, script.parent.pid) for fd in script.starts}
    files = {task_stream(0, fd - 1): (found[0], script.starts[fd]) for fd, found in opened.items() if found}
    output = ScriptOutput(files, echo_folder(folder.path), sizes)
    readers: list[FileReader] = [output]
    if script.forwarding:
        from stepwire.daemons.node.files.forwarder import Forwarder

        readers.append(Forwarder(script.forwarding, join.step.job, os.environb, os.fsdecode(setup.home)))
        publisher.on_frame = _ForwardedLines(folder, script, join).take
    source = Source(folder.contact, join.step, 0, join.node, [0], readers, publisher=publisher, join=join)
    piped = [task_stream(0, fd - 1) for fd in script.discarded]
    for fd, stream in zip(script.discarded, piped, strict=True):
        source.pipes.add(stream, os.open(folder.discard_path(fd), os.O_RDWR))
    for stream in {task_stream(0, STDOUT), task_stream(0, STDERR)} - {*output.streams, *piped}:
        publisher.end_stream(stream)
    if not (files or piped):
        text = "the job's output is no regular file, so the script's own lines are only there"
        publisher.add(Notice("cut", text, time.time_ns(), [0]))
    if before and (piped or script.forwarding):
        text = "the reader of the script's output was killed: lines of that moment may be missing"
        publisher.add(Notice("cut", text, time.time_ns(), [0]))
    return source, output


def follow_script(folder: JobFolder) -> None:
    processes.ignore_signals()
    setup, timer = folder.setup(), processes.ResumeTimer()
    assert setup.script
    lifeline = os.open(folder.script_lifeline, os.O_RDONLY | os.O_NONBLOCK)
    if started := _start(folder, setup, setup.script):
        source, output = started
        with suppress(OSError):
            replace_file(folder.follower_mark, b"")
        alarms = AlarmCopier(folder, setup.script.parent.pid)
        check_at: float | None = 0

        def check_now() -> None:
            """A byte stands for an alarm, and the pipe's end for the script's."""
            nonlocal check_at
            if not processes.read_available(lifeline):
                del source.readers[lifeline]
            check_at = check_at and 0

        source.readers[lifeline] = check_now
        while not source.done:
            timer.postpone()
            if check_at is not None and time.monotonic() >= check_at:
                check_at = time.monotonic() + _CHECK_SECONDS
                alarms.copy()
                if not source.pids and (pid := read_file(folder.script_pid_path)):
                    source.pids[0] = int(pid)
                if end := folder.script_end():
                    check_at = None
                    output.when_read(partial(_script_ended, source, end.exit))
            source.turn(time.monotonic() + _CHECK_SECONDS)
        while os.path.isdir(folder.path):  # the ruling on a failure comes after the script's end
            alarms.copy()
            time.sleep(_LAST_ALARMS_SECONDS)
    signal.pause()  # or the keeper would start another


def _script_ended(source: Source, exit: Exit) -> None:
    source.task_exited(0, exit)
    source.finish()
