"""Picking a script's own bytes out of its output file. Works per chunk, and has no file and no clock."""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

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


class EchoFilter:
    def __init__(self, offset: int) -> None:
        self.offset = offset
        """Of the first byte that is not yet judged."""
        self.expected: dict[str, deque[Chunk]] = {}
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
        self.expected.setdefault(writer, deque()).extend(chunks)

    def start_over(self) -> None:
        """The file was truncated."""
        self.offset, self._held, self._after_line, self.deadline = 0, b"", True, float("inf")

    def feed(self, data: bytes, now: float, *, last: bool = False) -> list[tuple[int, bytes]]:
        """Takes the file's next bytes, or none at its end. Returns the script's, each with its offset."""
        patient = not last and (bool(data) or now < self.deadline)
        text, at, own = self._held + data, 0, []
        found = {writer: self._next(chunks, text, 0, patient) for writer, chunks in self.expected.items()}
        stop = len(text)
        while places := [(place, writer) for writer, place in found.items() if place]:
            (start, partial, index), writer = min(places)
            chunks = self.expected[writer]
            if start >= at:
                if partial:
                    stop = start
                    break
                if start > at:
                    own.append((self.offset + at, text[at:start]))
                at = start + chunks[index].length
                for _ in range(index + 1):  # those before it will not come any more
                    chunks.popleft()
            found[writer] = self._next(chunks, text, at, patient)
        if stop > at:
            own.append((self.offset + at, text[at:stop]))
        if stop:
            self._after_line = stop == at or text[stop - 1] == 10
        self.offset, self._held = self.offset + stop, text[stop:]
        if data or not self._held:
            self.deadline = now + _PARTIAL_SECONDS if self._held else float("inf")
        if not data:
            for chunks in self.expected.values():
                while chunks and now - chunks[0].noted > _EXPIRY_SECONDS:
                    chunks.popleft()
        return own

    def _next(
        self, chunks: deque[Chunk], text: bytes, at: int, patient: bool
    ) -> tuple[int, bool, int] | None:
        """Where a writer's next chunk starts, whether its end is still to come, and which chunk it is.

        One that another writer has torn never matches, so a few later ones are tried as well.
        """
        if at >= len(text):
            return None
        oldest = islice(enumerate(chunks), _OLDEST_TRIED)
        newest = range(max(_OLDEST_TRIED, len(chunks) - _NEWEST_TRIED), len(chunks))
        for tried in (oldest, ((index, chunks[index]) for index in newest)):
            for index, chunk in tried:
                if (start := self._find(chunk, text, at, patient)) is not None:
                    return start, start + chunk.length > len(text), index
        return None

    def _find(self, chunk: Chunk, text: bytes, at: int, patient: bool) -> int | None:
        earliest = chunk.earliest - self.offset

        def may_start(start: int) -> bool:
            """What went through a pipe is not looked for in the middle of the script's lines."""
            after_line = text[start - 1] == 10 if start > at else bool(at) or self._after_line
            return after_line or start == earliest or not chunk.piped

        start = first = max(at, earliest)
        for _ in range(_FALSE_STARTS):
            if (start := text.find(chunk.prefix, start)) < 0:
                break
            if may_start(start):
                if start + chunk.length > len(text):
                    return start if patient else None
                if xxh3_64_intdigest(memoryview(text)[start : start + chunk.length]) == chunk.digest:
                    return start
            start += 1
        if patient:
            for start in range(max(first, len(text) - len(chunk.prefix) + 1), len(text)):
                if chunk.prefix.startswith(text[start:]) and may_start(start):
                    return start
        return None
