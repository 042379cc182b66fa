"""Picking a script's own bytes out of its output file. Works per chunk, and has no file and no clock."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

_PARTIAL_SECONDS = 1.0
_EXPIRY_SECONDS = 30.0
_OLDEST_TRIED = 8
_NEWEST_TRIED = 32
_FALSE_STARTS = 64


class Chunk(Struct, frozen=True, gc=False):
    """What another writer has said that it is about to write."""

    number: int
    earliest: int
    """The file's size at that time."""
    length: int
    digest: int
    prefix: bytes
    piped: bool
    noted: float


class _Match(NamedTuple):
    start: int
    end: int
    """Beyond the text, if the rest of the chunk is still to come."""
    writer: str
    position: int
    """Among the writer's expected chunks."""


class _Search:
    """Finds chunks in one text. If `patient`, it stops at one that may be there only in part."""

    def __init__(self, text: bytes, locate: Callable[[int], int], patient: bool, after_line: bool) -> None:
        """`locate` turns an offset in the file into one in the text."""
        self.matches: list[_Match] = []
        self.between: list[tuple[int, int]] = []
        """Start and end of what lies before `stop` and is no chunk."""
        self.stop = len(text)
        self._text = text
        self._locate = locate
        self._patient = patient
        self._after_line = after_line
        self._at = 0

    def run(self, expected: dict[str, list[Chunk]]) -> None:
        found = {writer: self._next(writer, chunks, 0) for writer, chunks in expected.items()}
        while match := min(filter(None, found.values()), default=None):
            first = 0
            if match.start < self._at:  # inside another writer's chunk
                first = next((m.position + 1 for m in reversed(self.matches) if m.writer == match.writer), 0)
            elif match.end > len(self._text):
                self.stop = match.start
                break
            else:
                self._pass_to(match.start)
                self.matches.append(match)
                self._at, first = match.end, match.position + 1
            found[match.writer] = self._next(match.writer, expected[match.writer], first)
        self._pass_to(self.stop)

    def starts_line(self, start: int) -> bool:
        return self._text[start - 1] == 10 if start > self._at else bool(self._at) or self._after_line

    def _pass_to(self, end: int) -> None:
        if end > self._at:
            self.between.append((self._at, end))

    def _next(self, writer: str, chunks: list[Chunk], first: int) -> _Match | None:
        """A chunk that another writer has torn never matches, so a few later ones are tried as well."""
        oldest = range(first, min(len(chunks), first + _OLDEST_TRIED))
        for index in chain(oldest, range(max(oldest.stop, len(chunks) - _NEWEST_TRIED), len(chunks))):
            if (start := self._find(chunks[index])) is not None:
                return _Match(start, start + chunks[index].length, writer, index)
        return None

    def _find(self, chunk: Chunk) -> int | None:
        text, earliest = self._text, self._locate(chunk.earliest)

        def may_start(start: int) -> bool:
            """What went through a pipe is not looked for in the middle of the script's lines."""
            return not chunk.piped or start == earliest or self.starts_line(start)

        start = first = max(self._at, earliest)
        for _ in range(_FALSE_STARTS):
            if (start := text.find(chunk.prefix, start)) < 0:
                break
            if may_start(start):
                if start + chunk.length > len(text):
                    return start if self._patient else None
                if crc32(memoryview(text)[start : start + chunk.length]) == chunk.digest:
                    return start
            start += 1
        if self._patient:
            for start in range(max(first, len(text) - len(chunk.prefix) + 1), len(text)):
                if chunk.prefix.startswith(text[start:]) and may_start(start):
                    return start
        return None


class _Joined:
    """Pieces of a file, put end to end."""

    def __init__(self, text: bytes, offset: int, pieces: Sequence[tuple[int, int]]) -> None:
        self.text = b"".join(text[start:end] for start, end in pieces)
        self._offsets = [offset + start for start, _ in pieces]
        self._starts = list(accumulate((end - start for start, end in pieces), initial=0))

    def locate(self, offset: int) -> int:
        index = bisect_right(self._offsets, offset) - 1
        if index < 0:
            return 0
        return min(self._starts[index] + offset - self._offsets[index], self._starts[index + 1])

    def split(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """A part of the text, in pieces with their offsets in the file."""
        index = bisect_right(self._starts, start) - 1
        while start < end:
            cut = min(end, self._starts[index + 1])
            yield self._offsets[index] + start - self._starts[index], self.text[start:cut]
            start, index = cut, index + 1


class EchoFilter:
    def __init__(self, offset: int) -> None:
        self.offset = offset
        """Of the first byte that is not yet judged."""
        self.expected: dict[str, list[Chunk]] = {}
        """By writer, in the order of writing."""
        self.deadline = float("inf")
        """When to stop waiting for the rest of a chunk."""
        self._held = b""
        self._after_line = True

    @property
    def end(self) -> int:
        """Of the bytes that were fed."""
        return self.offset + len(self._held)

    def expect(self, writer: str, chunks: Iterable[Chunk]) -> None:
        """A chunk must be expected before its bytes are fed."""
        self.expected.setdefault(writer, []).extend(chunks)

    def start_over(self) -> None:
        """The file was truncated."""
        self.offset, self._held, self._after_line, self.deadline = 0, b"", True, float("inf")

    def feed(self, data: bytes, now: float, *, last: bool = False) -> list[tuple[int, bytes]]:
        """Takes the file's next bytes, or none at its end. Returns the script's, each with its offset."""
        patient = not last and (bool(data) or now < self.deadline)
        text = self._held + data
        # Direct chunks go first: each is one write, and may lie in the midst of one that tee has cut up.
        direct = _Search(text, lambda offset: offset - self.offset, patient, True)
        direct.run(self._pending(piped=False))
        rest = _Joined(text, self.offset, direct.between)
        piped = _Search(rest.text, rest.locate, patient, self._after_line)
        piped.run(self._pending(piped=True))
        stop = direct.stop
        if piped.stop < len(rest.text):
            stop = next(rest.split(piped.stop, piped.stop + 1))[0] - self.offset
        matches = [*(match for match in direct.matches if match.end <= stop), *piped.matches]
        for writer, position in {match.writer: match.position for match in matches}.items():
            del self.expected[writer][: position + 1]  # those that were skipped will not come any more
        self._after_line = piped.starts_line(piped.stop)
        self.offset, self._held = self.offset + stop, text[stop:]
        if data or not self._held:
            self.deadline = now + _PARTIAL_SECONDS if self._held else float("inf")
        if not data:
            for chunks in self.expected.values():
                del chunks[: bisect_right(chunks, now - _EXPIRY_SECONDS, key=lambda chunk: chunk.noted)]
        return [piece for start, end in piped.between for piece in rest.split(start, end)]

    def _pending(self, *, piped: bool) -> dict[str, list[Chunk]]:
        return {name: chunks for name, chunks in self.expected.items() if chunks and chunks[0].piped == piped}
