"""Taking the real srun's output apart: Slurm's words, the tasks' output, and the nodes' packets. No I/O."""

import base64
import re

from msgspec import Struct

from stepwire.daemons.slurm.marks import END, PLAIN, START
from stepwire.schemas import limits
from stepwire.schemas.errors import Malformed
from stepwire.schemas.ids import STDERR, STDOUT, StepKey
from stepwire.schemas.messages import JoinStep
from stepwire.schemas.wire import Buffer

_PIECE_BYTES = 1024
_PACKET_BYTES = 2 * limits.BATCH_BYTES
_MARK = re.compile(b"[%b%b%b]" % (START, END, PLAIN))
_RUN_OF_ONE_TASK = re.compile(rb"( *([0-9]{1,9}): ).*\n(?:\1.*\n)*|.*\n")
_FULL_PIECE = re.compile(rb"(?m)^(.{%d})\n" % _PIECE_BYTES)
_NEXT_TASKS_MARK = re.compile(b"%b(?:H[a-z]+ [0-9]+ |B[A-Za-z0-9+/]{16})|%b\n" % (START, PLAIN))
_SRUN_LINE = re.compile(rb"(srun: .*\n)")


class Hello(Struct, frozen=True):
    """A node says who it is, and why it uses Slurm's path."""

    join: JoinStep
    why: str


class Diverted(Struct, frozen=True):
    batch: bytes


class TaskText(Struct, frozen=True):
    task: int
    channel: int
    data: bytes


class SlurmText(Struct, frozen=True):
    """Slurm's own words. Those of a node's slurmstepd come under a task's label."""

    channel: int
    data: bytes
    task: int | None = None


Piece = Hello | Diverted | TaskText | SlurmText


def parse_identity(launch: int, text: str) -> JoinStep:
    """From the line that task.sh makes of Slurm's variables."""
    try:
        job, step, attempt, nodes, size, source, array, index, tasks, node = text.split(" ", 9)
        return JoinStep(
            launch,
            StepKey(int(job), int(step), int(attempt)),
            int(nodes),
            int(size),
            int(source),
            node,
            [int(task) for task in tasks.split(",")],
            (int(array), int(index)) if array else None,
        )
    except ValueError:
        raise Malformed("the launcher did not tell a task its place in the step") from None


def batch_packet(batch: Buffer) -> bytes:
    return START + b"B" + base64.b64encode(batch) + END + b"\n"


class _Stream(Struct):
    plain: bool = False
    guessed: bool = False
    """It is taken for plain only until a mark comes."""
    packet: bytearray | None = None
    after_mark: bool = False
    """The newline that makes Slurm pass a mark on is still to come."""


class PathReader:
    """Reads one of the real srun's two pipes."""

    def __init__(
        self,
        launch: int,
        channel: int,
        *,
        labelled: bool,
        plain: bool = False,
        held: bool = False,
        resumed: bool = False,
    ) -> None:
        """Unless `labelled`, all is task 0's. With `plain`, no mark comes before the tasks' output.

        What was `held` comes task after task, and is taken for that of the last one to say hello.
        A pipe is `resumed` after another reader, who may have seen marks.
        """
        self._guessing = resumed and not plain
        self._held = held
        self._speaker = 0
        self._launch = launch
        self._channel = channel
        self._labelled = labelled
        self._plain = plain
        self._streams: dict[int, _Stream] = {}
        self._rest = b""

    def feed(self, data: bytes) -> list[Piece]:
        """Empty data means the end."""
        text, self._rest = self._rest + data, b""
        if data and (self._labelled or self._channel == STDERR):
            cut = text.rfind(b"\n") + 1
            if len(text) - cut < limits.LINE_BYTES and (
                self._labelled or b"srun: ".startswith(text[cut:][:6])
            ):
                text, self._rest = text[:cut], text[cut:]
        if self._labelled:
            return self._split_by_label(text)
        parts = _SRUN_LINE.split(text) if self._channel == STDERR else [text]
        pieces: list[Piece] = []
        for index, part in enumerate(parts):
            pieces += [SlurmText(STDERR, part)] if index % 2 else self._of_task(0, part)
        return pieces

    def _split_by_label(self, text: bytes) -> list[Piece]:
        pieces: list[Piece] = []
        for run in _RUN_OF_ONE_TASK.finditer(text):
            if label := run[1]:
                lines = run[0][len(label) :].replace(b"\n" + label, b"\n")
                # Slurm ends each full piece of a long line with a newline of its own.
                pieces += self._of_task(int(run[2]), _FULL_PIECE.sub(rb"\1", lines))
            else:
                pieces.append(SlurmText(self._channel, run[0]))
        if unfinished := text[text.rfind(b"\n") + 1 :]:
            pieces.append(SlurmText(self._channel, unfinished))
        return pieces

    def _of_task(self, task: int, data: bytes) -> list[Piece]:
        stream = self._streams.setdefault(task, _Stream(self._plain or self._guessing, self._guessing))
        pieces: list[Piece] = []
        while data:
            if stream.after_mark:
                stream.after_mark, data = False, data.removeprefix(b"\n")
            elif stream.plain:
                other = _NEXT_TASKS_MARK.search(data) if self._held or stream.guessed else None
                own, data = (data[: other.start()], data[other.start() :]) if other else (data, b"")
                pieces += [TaskText(self._speaker or task, self._channel, own)] if own else []
                stream.plain, stream.guessed = not other, stream.guessed and not other
            else:
                found = _MARK.search(data)
                before, data = (data[: found.start()], data[found.end() :]) if found else (data, b"")
                if stream.packet is None:
                    pieces += [SlurmText(self._channel, before, task)] if before else []
                elif len(stream.packet) < _PACKET_BYTES:
                    stream.packet += before
                if found:
                    pieces += self._at_mark(stream, found[0])
        return pieces

    def _at_mark(self, stream: _Stream, mark: bytes) -> list[Piece]:
        """A packet without its end is that of a publisher that was killed."""
        packet, stream.packet = stream.packet, bytearray() if mark == START else None
        stream.plain, stream.after_mark = mark == PLAIN, mark != START
        if mark != END or not packet or self._channel != STDOUT:
            return []
        text = packet.replace(b"\n", b"")
        try:
            if text[:1] == b"B":
                return [Diverted(base64.b64decode(text[1:]))]
            why, _, identity = text[1:].decode().partition(" ")
            join = parse_identity(self._launch, identity)
            self._speaker = join.tasks[0] if self._held else 0
            return [Hello(join, why)]
        except (ValueError, Malformed):
            return []
