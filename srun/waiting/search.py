"""The line of --grep, in what a job has written and in what it writes."""

import re
import time
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from stepwire.daemons.host.masking import Masker
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.render.states import StateCutter, matching_states, without_sequences
from stepwire.fabric.subscriber import Delivery, Gap
from stepwire.schemas import limits
from stepwire.schemas.frames import Output, StreamEnded
from stepwire.schemas.ids import StepKey, rank_of, stream_kind
from stepwire.schemas.text import printable
from stepwire.srun.diagnosis.gather.tails import read_ends
from stepwire.srun.needles import Needles
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.missing import missing_notes
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.sendable import SendableScreen
from stepwire.srun.reading.targets import Target

_SLICE_SECONDS = 1.0
_OPEN_SECONDS = 1.0
"""A line without its newline counts after so long, so that `ready$` does not find the start of `ready?`."""
_QUOTED_BYTES = 400
_LEADING_BYTES = 100
_WITHHELD = "(left out, as it was captured or discarded by its caller)"


class Match(Struct, frozen=True):
    step: StepKey
    stream: int
    worker: int | None
    line: bytes
    end: int
    """Of the record that completed it."""
    size: int
    """It is among so many bytes of its stream before that."""


class _Writer:
    def __init__(self) -> None:
        self.cutter = StateCutter()
        self.end = 0
        self.unsearched_since: float | None = None


class Search:
    """A line is what a terminal shows: without colours, and each state of a progress bar by itself."""

    def __init__(self, target: Target, pattern: re.Pattern[str], attempts: Mapping[int, int]) -> None:
        """`attempts` has the first of each job that counts."""
        self.match: Match | None = None
        self.finished = self.is_busy = False
        self.is_behind = True
        """It has not caught up once in its last moment of reading."""
        self.notes = missing_notes(target)
        self._target, self._pattern, self._attempts = target, pattern, attempts
        self._needles = Needles(pattern)
        self._following = Following(target, Selection(), follow=True, frames=True)
        self._news = iter(self._following)
        self._writers: dict[tuple[StepKey, int, int | None], _Writer] = {}
        self._held_bytes = 0

    def close(self) -> None:
        self._following.close()

    def advance(self) -> None:
        """Reads for a moment, or until nothing more has come."""
        deadline, self.is_busy, self.is_behind = time.monotonic() + _SLICE_SECONDS, False, True
        for news in self._news:
            if isinstance(news, Delivery):
                self._take(news)
            self.is_behind &= not self._following.caught_up
            if self.match or news is None:
                break
            if time.monotonic() > deadline:
                self.is_busy = True
                break
        else:
            self.finished, self.is_behind = True, False
        for origin, writer in self._writers.items():
            if (since := writer.unsearched_since) and not self.is_behind:
                if self.finished or time.monotonic() - since >= _OPEN_SECONDS:
                    writer.unsearched_since = None
                    self._search(origin, writer, writer.cutter.current, writer.cutter.held_bytes)

    def _take(self, delivery: Delivery) -> None:
        key = delivery.state.info.key
        for item in delivery.items if key.attempt >= self._attempts.get(key.job, 0) else ():
            if isinstance(item, Output):
                self._feed((key, item.stream, item.rank), item, delivery.end)
            elif isinstance(item, StreamEnded | Gap):
                for origin in [each for each in self._writers if each[:2] == (key, item.stream)]:
                    self._finish(origin)
                if isinstance(item, Gap):
                    self.notes = ["some output is missing, and was not searched: see `stepwire verify`"]
        while self._held_bytes > limits.UNFINISHED_LINES_BYTES:
            self._finish(max(self._writers, key=lambda each: self._writers[each].cutter.held_bytes))

    def _feed(self, origin: tuple[StepKey, int, int | None], frame: Output, end: int) -> None:
        writer = self._writers.get(origin) or self._writers.setdefault(origin, _Writer())
        held, writer.end = writer.cutter.held_bytes, end
        states = writer.cutter.feed(frame.data)
        self._held_bytes += writer.cutter.held_bytes - held
        self._search(origin, writer, states, held + len(frame.data))
        if not writer.cutter.held_bytes:
            del self._writers[origin]
        elif states or not writer.unsearched_since:
            writer.unsearched_since = time.monotonic()

    def _finish(self, origin: tuple[StepKey, int, int | None]) -> None:
        writer = self._writers.pop(origin)
        size = writer.cutter.held_bytes
        self._held_bytes -= size
        self._search(origin, writer, writer.cutter.finish(), size)

    def _search(
        self, origin: tuple[StepKey, int, int | None], writer: _Writer, text: bytes, size: int
    ) -> None:
        if self.match or not text:
            return
        if self._needles.may_match(text):
            if lines := matching_states(text, self._pattern):
                self.match = Match(*origin, lines[0], writer.end, size)

    def quote(self, match: Match, masker: Masker) -> dict[str, Any]:
        """As it may be sent on. Of a long line, the part around the match."""
        reader = self._target.catalog.reader(match.step)
        state = reader.state_at(match.end)[0]
        text = _WITHHELD
        if not state.info.privacy.withholds(match.stream):
            shown = match.line.decode(errors="replace")
            at = len(shown[: found.start()].encode()) if (found := self._pattern.search(shown)) else 0
            start = max(0, min(at - _LEADING_BYTES, len(match.line) - _QUOTED_BYTES))
            part = _masked(match, reader, masker)[start : start + _QUOTED_BYTES]
            text = "..." * (start > 0) + printable(part) + "..." * (start + len(part) < len(match.line))
        is_known = not (state.is_mixed(match.stream) or self._following.is_unlabelled(match.step))
        return {
            "text": text,
            "step": self._following.step_name(match.step),
            "rank": rank_of(match.stream, match.worker) if is_known else None,
            "stream": stream_kind(match.stream),
        }


def _masked(match: Match, reader: JournalReader, masker: Masker) -> bytes:
    """In its place, since only the lines around it give a line of a private key away."""
    exact, masked = (
        without_sequences(
            b"".join(frame.data for frame in read_ends(each, [match.stream], match.size, match.end))
        )
        for each in (reader, SendableScreen(masker).reader(reader))
    )
    start = exact.find(match.line) if len(exact) == len(masked) else -1
    return masker.mask(masked[start : start + len(match.line)] if start >= 0 else match.line)
