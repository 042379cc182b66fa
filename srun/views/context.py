"""The lines around a match, as grep's -A and -B give them, but within each stream. No I/O."""

import re
from collections import deque
from collections.abc import Hashable, Iterator

from stepwire.schemas import limits

_SEPARATOR = b"--\n"


class _Stream:
    def __init__(self) -> None:
        self.held: deque[bytes] = deque()
        self.owed = 0
        """Lines that are still to follow the last match."""
        self.skipped = True


class Context:
    def __init__(self, pattern: re.Pattern[str], before: int, after: int) -> None:
        self._pattern = pattern
        self._before, self._after = before, after
        self._streams: dict[Hashable, _Stream] = {}
        self._held_bytes = 0
        self._has_shown = False

    def feed(self, name: Hashable, text: str, line: bytes) -> Iterator[bytes]:
        """Yields what is to be printed now. `line` is `text` as it would be printed."""
        stream = self._streams.get(name) or self._streams.setdefault(name, _Stream())
        if self._pattern.search(text):
            if stream.skipped and self._has_shown:
                yield _SEPARATOR
            self._held_bytes -= sum(map(len, stream.held))
            yield from stream.held
            yield line
            stream.held.clear()
            stream.owed, stream.skipped, self._has_shown = self._after, False, True
        elif stream.owed:
            stream.owed -= 1
            yield line
        else:
            stream.held.append(line)
            self._held_bytes += len(line)
            while stream.held and (len(stream.held) > self._before or self._held_bytes > limits.RECORD_BYTES):
                self._held_bytes -= len(stream.held.popleft())
                stream.skipped = True
