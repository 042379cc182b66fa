"""Reading what each task of a step said last."""

import re

from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.fabric.journal.tail import find_tail
from stepwire.schemas import limits
from stepwire.schemas.frames import Batch, Output
from stepwire.schemas.ids import STDERR, STDOUT, is_file, task_stream
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable

_STREAM_BYTES = 4 * limits.KIB
_BLANK_LINES = 4
_LINE_CHARACTERS = 500
_TERMINAL_CODE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


def read_last_words(reader: JournalReader, lines: int = 3) -> tuple[StepState, dict[int, list[str]]]:
    """The step's state, and up to `lines` printable lines of each task, oldest first.

    They come from stderr for a task that failed, and otherwise from the stream that it wrote to last.
    """
    state, end = reader.state_at()
    texts = _read_ends(reader, lines, STDOUT, end) | _read_ends(reader, lines, STDERR, end)
    words = {}
    for task, known in state.tasks.items():
        streams = task_stream(task, STDOUT), task_stream(task, STDERR)
        out, err = (visible_lines(texts.get(stream, b"")) for stream in streams)
        out_is_newer = out and (
            not err or state.streams[streams[0]].last_record > state.streams[streams[1]].last_record
        )
        if not out_is_newer or (err and known.exit and known.exit.code):
            chosen = err
        else:  # a task that was killed may have been stuck long after its last complaint
            chosen = err + out[-1:] if err and known.exit and known.exit.signal else out
        words[task] = chosen[-lines:]
    return state, words


def visible_lines(data: bytes) -> list[str]:
    """The lines that a terminal would be left showing, without the blank ones."""
    rows = (row.rstrip().rpartition(b"\r")[2] for row in _TERMINAL_CODE.sub(b"", data).split(b"\n"))
    return [printable(row.expandtabs(4))[:_LINE_CHARACTERS] for row in rows if row.strip()]


def _read_ends(reader: JournalReader, lines: int, channel: int, end: int) -> dict[int, bytes]:
    tail = find_tail(
        reader,
        lines + _BLANK_LINES,
        wanted=lambda state, stream: not is_file(stream) and stream & 1 == channel,
        before=end,
        max_bytes=_STREAM_BYTES,
    )
    texts: dict[int, bytes] = {}
    for position in tail.positions:
        record = reader.read(position)
        if isinstance(record, Record) and isinstance(batch := record.content(), Batch):
            for frame in batch.frames:
                if isinstance(frame, Output) and frame.stream in tail.starts:
                    skipped = max(0, tail.starts[frame.stream] - frame.offset)
                    texts[frame.stream] = texts.get(frame.stream, b"") + frame.data[skipped:]
    return texts
