"""The end of what one writer wrote to one stream, with the times at which it did."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise

from stepwire.schemas import escapes
from stepwire.schemas.text import printable

Writer = tuple[int, int | None, int]
"""A task, the rank of its worker if a worker wrote, and the channel."""

_TERMINAL_CODE = re.compile(escapes.SEQUENCE)
_OPEN_BAR = re.compile(r"\[\d[\d:]*<[^\]\n]{1,300}\](?: *\Z|(?=\S))")
"""A progress bar leaves its line open, and the next message joins it."""
_LINE_CHARACTERS = 500


class Transcript:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self.starts: list[int] = []
        self.times_ns: list[int] = []
        self.size = 0

    def add(self, text: str, time_ns: int) -> None:
        """A line that is drawn again after a carriage return counts as a new one."""
        if any(each in text for each in "\x1b\x07\x08\x0e\x0f"):  # far faster than the pattern
            text = _TERMINAL_CODE.sub("", text)
        text = text.replace("\r", "\n").replace("\xa0", " ")
        text = _OPEN_BAR.sub("\\g<0>\n", text) if "<" in text else text
        self._pieces.append(text)
        self.starts.append(self.size)
        self.times_ns.append(time_ns)
        self.size += len(text)

    @property
    def text(self) -> str:
        if len(self._pieces) != 1:
            self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def split(self, cut: int) -> tuple["Transcript", "Transcript"]:
        """What stands before an offset, and the rest."""
        before, after = Transcript(), Transcript()
        for (start, end), time_ns in zip(pairwise([*self.starts, self.size]), self.times_ns, strict=True):
            if start < cut:
                before.add(self.text[start : min(end, cut)], time_ns)
            if end > cut:
                after.add(self.text[max(start, cut) : end], time_ns)
        return before, after

    def pieces(self, start: int, end: int) -> Iterator[tuple[str, int]]:
        """The text between two offsets as it arrived, with the times."""
        index = bisect_right(self.starts, start)
        while start < end:
            stop = min(end, self.starts[index]) if index < len(self.starts) else end
            yield self.text[start:stop], self.times_ns[index - 1]
            start, index = stop, index + 1

    def since(self, time_ns: int) -> "Transcript":
        first = bisect_left(self.times_ns, time_ns)
        return self.split([*self.starts, self.size][first])[1] if first else self

    def time_at(self, offset: int) -> int:
        return self.times_ns[max(0, bisect_right(self.starts, offset) - 1)]

    def line_around(self, offset: int) -> tuple[int, int]:
        end = self.text.find("\n", offset)
        return self.text.rfind("\n", 0, offset) + 1, self.size if end < 0 else end

    def lines(self) -> Iterator[tuple[str, int]]:
        offset = 0
        for line in self.text.split("\n"):
            if line:
                yield line, self.time_at(offset)
            offset += len(line) + 1

    def lines_before(self, end: int, count: int) -> list[str]:
        """The last few that are not blank."""
        rows = self.text[max(0, end - count * _LINE_CHARACTERS) : end].split("\n")
        return [shown(row) for row in [row for row in rows if row.strip()][-count:]]


def shown(line: str) -> str:
    return printable(line.rstrip()[:_LINE_CHARACTERS].expandtabs(4))
