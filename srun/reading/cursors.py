"""Cursors: how far a reader has come in each step, as one word.

A cursor does not list unfinished lines, which would make it grow with the number of tasks. They are read
back from the journal on resuming.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from stepwire.schemas.errors import UsageError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.parsing import quoted

_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Block = tuple[_Count, _Count, _Count, int, _Count]
"""Neighbouring steps of neighbouring jobs: first job, jobs, attempt, first step, steps."""
_MOST_STEPS = 1_000_000


class Mark(Struct, array_like=True, omit_defaults=True):
    """A reader's place in one step."""

    start: _Count = 0
    """Where to subscribe. In a tail, where that ends."""
    position: _Count = 0
    item: _Count = 0
    """All before this item of the record at `position` has been handed out."""
    done: bool = False
    in_tail: bool = False
    handed_out: dict[_Count, _Count] = {}
    """For the streams whose current line has been handed out in part, the offset reached."""


class Scope(Struct, frozen=True, array_like=True):
    """What the first reader asked for."""

    job: int
    frames: bool
    tail: _Count | None
    since_ns: _Count


class Cursor(Struct):
    scope: Scope
    marks: dict[StepKey, Mark]


def _word(value: object) -> str:
    return urlsafe_b64encode(msgspec.msgpack.encode(value)).rstrip(b"=").decode()


def _unword(word: str) -> bytes:
    return urlsafe_b64decode(word.encode() + b"==")


def _blocks(keys: Iterable[StepKey]) -> list[list[int]]:
    runs: list[list[int]] = []
    for job, attempt, step in sorted((key.job, key.attempt, key.step) for key in keys):
        if runs and runs[-1][:3] == [job, 1, attempt] and runs[-1][3] + runs[-1][4] == step:
            runs[-1][4] += 1
        else:
            runs.append([job, 1, attempt, step, 1])
    blocks: list[list[int]] = []
    for run in runs:
        if blocks and blocks[-1][2:] == run[2:] and blocks[-1][0] + blocks[-1][1] == run[0]:
            blocks[-1][1] += 1
        else:
            blocks.append(run)
    return blocks


def _keys(block: _Block) -> Iterator[StepKey]:
    first_job, jobs, attempt, first_step, steps = block
    for job in range(first_job, first_job + jobs):
        for step in range(first_step, first_step + steps):
            yield StepKey(job, step, attempt)


class CursorWriter:
    """Steps with equal marks share an entry, so thousands of finished ones take a few bytes."""

    def __init__(self, scope: Scope, marks: Mapping[StepKey, Mark]) -> None:
        self._scope = scope
        self._marks = marks
        self._current: StepKey | None = None
        self._others = ""

    def moved(self, key: StepKey) -> None:
        if key != self._current:
            self._others = ""

    def write(self, key: StepKey | None) -> str:
        """`key` is the step that is moving. The part for all others is kept from call to call."""
        if key != self._current or not self._others:
            groups: dict[bytes, list[StepKey]] = {}
            for other, mark in self._marks.items():
                if other != key:
                    groups.setdefault(msgspec.msgpack.encode(mark), []).append(other)
            entries = [(msgspec.Raw(mark), _blocks(keys)) for mark, keys in groups.items()]
            self._current, self._others = key, _word((self._scope, entries))
        return f"{_word(key and (key, self._marks[key]))}.{self._others}"


def within_line(cursor: str, stream: int, offset: int) -> str:
    """The cursor, with this much of a stream of its moving step handed out."""
    return f"{stream}.{offset}.{cursor}"


def parse_cursor(text: object) -> Cursor:
    if not isinstance(text, str):
        raise UsageError(f"a cursor cannot be of type {type(text).__name__}: pass an event's `cursor`")
    try:
        *line, own, others = text.split(".")
        decode = msgspec.msgpack.decode
        scope, entries = decode(_unword(others), type=tuple[Scope, list[tuple[Mark, list[_Block]]]])
        if sum(max(1, each[1]) * max(1, each[4]) for _, blocks in entries for each in blocks) > _MOST_STEPS:
            raise ValueError
        marks = {
            key: msgspec.structs.replace(mark, handed_out=dict(mark.handed_out))
            for mark, blocks in entries
            for block in blocks
            for key in _keys(block)
        }
        if moving := decode(_unword(own), type=tuple[StepKey, Mark] | None):
            marks[moving[0]] = moving[1]
            if line:
                stream, offset = map(int, line)
                if not (0 <= stream < 2**62 and 0 <= offset < 2**62):
                    raise ValueError
                moving[1].handed_out[stream] = offset
    except (ValueError, msgspec.MsgspecError):
        raise UsageError(
            f"{quoted(text)} is not a cursor: pass the whole `cursor` of the last event that you handled"
        ) from None
    return Cursor(scope, marks)
