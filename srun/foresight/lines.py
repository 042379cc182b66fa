"""The lines of a step that may tell how far it has come: a bounded choice, from its start to its end."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.fabric.render.states import StateCutter
from stepwire.schemas import limits
from stepwire.schemas.frames import Batch, Output
from stepwire.schemas.ids import is_file
from stepwire.srun.foresight.marks import HINT

_END_BYTES = limits.MIB
_STRETCH_BYTES = 192 * limits.KIB
_STRETCHES = 6
_FRAME_BYTES = 2 * limits.MIB
_LINE_BYTES = 2000
_WRITERS = 3
_FORMS = 12
_LINES_OF_A_FORM = 400
_FIRST_LINES = 30
_NO_LETTERS = bytes(each for each in range(256) if not bytes([each]).isalpha())


class Line(Struct, gc=False):
    seconds: float
    """When the collector got it."""
    data: bytes
    """Empty where a part of the journal was passed over."""


def _stretches(reader: JournalReader, end: int) -> list[tuple[int, int]]:
    start = next((each.start for each in reader.segments() if not each.trimmed), 0)
    stride = (end - _END_BYTES - start) // _STRETCHES
    if stride <= _STRETCH_BYTES:
        return [(start, end)]
    starts = [start + index * stride for index in range(_STRETCHES)]
    return [*((each, each + _STRETCH_BYTES) for each in starts), (end - _END_BYTES, end)]


def _frames(reader: JournalReader, start: int, end: int) -> Iterator[tuple[float, Output]]:
    """From within a record, a reader finds its way to the next."""
    while start < end and (found := reader.read(start)):
        start = found.end
        if isinstance(found, Record) and isinstance(batch := found.content(), Batch):
            yield from ((found.time_ns / 1e9, each) for each in batch.frames if isinstance(each, Output))


def _thinned(lines: list[Line]) -> list[Line]:
    """Rare forms of line, such as an epoch's heading, stay whole among the states of a bar."""
    forms: dict[bytes, list[int]] = defaultdict(list)
    for index, line in enumerate(lines):
        form = line.data[:60].translate(None, _NO_LETTERS)[:8] if line.data else b" "
        forms[form if form in forms or len(forms) < _FORMS or not line.data else b""].append(index)
    kept = set(range(min(len(lines), _FIRST_LINES)))
    for own in forms.values():
        kept.update(own[:: len(own) // _LINES_OF_A_FORM + 1], own[-_FIRST_LINES:])
    return [lines[index] for index in sorted(kept)]


def telling_lines(reader: JournalReader, *, of_file: bool = False) -> list[list[Line]]:
    """For the first writer and the few busiest. A task's stdout and stderr are one writer.

    A log file's first lines are among them, since one of those may have the time of its start.
    """
    lines: dict[tuple[int, int], list[Line]] = defaultdict(list)
    end = reader.state_at()[1]
    for start, stop in [(0, end)] if of_file else _stretches(reader, end):
        cutters: dict[tuple[int, int], StateCutter] = defaultdict(StateCutter)
        last_seconds: dict[tuple[int, int], float] = {}
        for own in lines.values():
            own.append(Line(0, b""))
        for seconds, frame in _frames(reader, start, stop):
            stream = frame.stream, frame.rank or 0
            own = lines[stream[0] if is_file(stream[0]) else stream[0] & ~1, stream[1]]
            is_cut = stream not in cutters and start > 0 and frame.offset > 0
            # A bar's state ends only when the next one starts, but is as old as its own frame.
            held = cutters[stream].held_bytes and bytes(frame.data[:1]) == b"\r"
            states = cutters[stream].feed(frame.data).splitlines()[is_cut:]
            if len(frame.data) > _FRAME_BYTES:
                stride = len(frame.data) // _FRAME_BYTES + 1
                states = [*states[:_FIRST_LINES], *_every(states[_FIRST_LINES:], stride)]
            for index, state in enumerate(states):
                is_first = of_file and len(own) < _FIRST_LINES
                if 0 < len(state) <= _LINE_BYTES and (is_first or HINT.search(state)):
                    own.append(Line(last_seconds[stream] if held and not index else seconds, state))
            last_seconds[stream] = seconds
        for stream, cutter in cutters.items():
            if (state := cutter.current).rstrip().endswith(b"]") and len(state) <= _LINE_BYTES:
                writer = stream[0] if is_file(stream[0]) else stream[0] & ~1, stream[1]
                lines[writer].append(Line(last_seconds[stream], state))
    writers = sorted(each for each in lines if any(line.data for line in lines[each]))
    busiest = sorted(writers, key=lambda each: -len(lines[each]))[:_WRITERS]
    return [_thinned(lines[each]) for each in dict.fromkeys(writers[:1] + busiest)]


def _every(states: list[bytes], stride: int) -> Iterator[bytes]:
    last = len(states) - _LINES_OF_A_FORM
    return (each for n, each in enumerate(states) if n % stride == 0 or n > last or b"poch" in each[:40])
