"""What a page keeps of one log: its start, its end, and what surrounds errors and quoted lines. No I/O."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from stepwire.schemas import limits
from stepwire.srun.error_lines import error_places

_MARGIN_BYTES = 2 * limits.KIB
"""Kept beyond each cut until the text is masked, so that no secret is seen in part only."""
_CONTEXT_BYTES = 4 * limits.KIB
_LEAST_CONTEXT_BYTES = 512
_FAVOURED_BYTES = 64 * limits.KIB
_SEARCHED_BYTES = 32 * limits.KIB
_THOROUGH_BYTES = limits.MIB
_MARKS = 512
_REPEATS = 64
_BYTES_PER_MARK = 128
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)

_Range = tuple[int, int]


class Piece(NamedTuple):
    offset: int
    line: int
    """How many come before it."""
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data)

    def part(self, first: int, stop: int) -> "Piece":
        first, stop = max(0, first - self.offset), max(0, stop - self.offset)
        return Piece(self.offset + first, self.line + self.data.count(b"\n", 0, first), self.data[first:stop])


def _joined(ranges: Iterable[_Range]) -> list[_Range]:
    found: list[_Range] = []
    for first, stop in sorted(ranges):
        if found and first <= found[-1][1]:
            found[-1] = found[-1][0], max(stop, found[-1][1])
        else:
            found.append((first, stop))
    return found


def _places(data: bytes, text: bytes) -> Iterable[int]:
    at = -1
    while (at := data.find(text, at + 1)) >= 0:
        yield at


class Excerpt:
    """Its `room` is the size of its start and end together. What it keeps besides grows with that."""

    def __init__(self, quotes: Sequence[bytes] = ()) -> None:
        self.size = self.held_bytes = 0
        self.is_favoured = False
        """It gets more room than the others."""
        self.pieces: list[Piece] = []
        self.errors: dict[int, bool] = {}
        """For the offset of each, whether it repeats an earlier one."""
        self.quoted: dict[bytes, _Range] = {}
        """Where each quote stands first and last."""
        self.error_slots = 0
        self._quotes = quotes
        self._lines = self._searched = 0
        self._unsearched: list[bytes] = []
        self._slots: list[tuple[int, int]] = []
        self._forms: set[bytes] = set()
        self._has_more_errors = False
        self._ranked: list[int] | None = None

    def add(self, lines: bytes, slot: int) -> None:
        """`slot` is their place on the timeline."""
        self._unsearched.append(lines)
        self._slots.append((self.size, slot))
        self.size += len(lines)
        self.held_bytes += len(lines)
        if self.size - self._searched > _SEARCHED_BYTES or len(self._slots) > _MARKS:
            self.search()

    def thin(self, room: int) -> None:
        """Drops what no page with this room or less would show."""
        self.search()
        # An error that is yet to come needs the lines before it.
        wanted = [*self._wanted(room), (self.size - self._context(room), self.size)]
        self._keep(_joined((first - _MARGIN_BYTES, stop + _MARGIN_BYTES) for first, stop in wanted))

    def mask(self, mask: Callable[[bytes], bytes]) -> None:
        self.pieces = [each._replace(data=mask(each.data)) for each in self.pieces]

    def size_in(self, room: int) -> int:
        self.search()
        return sum(min(stop, self.size) - max(first, 0) for first, stop in self._wanted(room))

    def shown(self, room: int) -> list[Piece]:
        """In whole lines, unless they are very long. It must have been thinned."""
        found, wanted = [], self._wanted(room)
        for piece in self.pieces:
            safe_first = piece.offset + _MARGIN_BYTES * (piece.offset > 0)
            safe_stop = piece.end - _MARGIN_BYTES * (piece.end < self.size)
            for first, stop in wanted:
                if (first := max(first, safe_first)) < (stop := min(stop, safe_stop)):
                    found.append(self._in_lines(piece, first - piece.offset, stop - piece.offset))
        return found

    def lacks_errors(self, shown: Sequence[Piece]) -> bool:
        starts = [each.offset for each in shown]
        is_cut = sum(len(each.data) for each in shown) < self.size
        return (is_cut and self._has_more_errors) or any(
            not (index := bisect_right(starts, at)) or at >= shown[index - 1].end for at in self.errors
        )

    def _in_lines(self, piece: Piece, first: int, stop: int) -> Piece:
        data, reach = piece.data, (stop - first) // 3
        if first:
            first = data.find(b"\n", first - 1, first + reach) + 1 or first
        if piece.offset + stop < self.size:
            stop = data.rfind(b"\n", stop - reach, stop) + 1 or stop
        return piece.part(piece.offset + first, piece.offset + stop)

    def _context(self, room: int) -> int:
        return (
            _CONTEXT_BYTES if self.is_favoured else max(_LEAST_CONTEXT_BYTES, min(_CONTEXT_BYTES, room * 2))
        )

    def _wanted(self, room: int) -> list[_Range]:
        room = max(room * 4, _FAVOURED_BYTES) if self.is_favoured else room
        context, marks = self._context(room), self._ranked_marks()[: room // _BYTES_PER_MARK]
        ends = [(0, room // 4), (self.size - room * 3 // 4, self.size)]
        return _joined([*ends, *((at - context, at + context) for at in marks)])

    def _ranked_marks(self) -> list[int]:
        """Quotes, new errors, and then repeats. Among equals, the first and the last count most."""
        if self._ranked is None:
            places = sorted(self.errors)
            depths = {at: min(index + 1, len(places) - index - 1) for index, at in enumerate(places)}
            places.sort(key=lambda at: (self.errors[at], depths[at]))
            self._has_more_errors |= len(places) > _MARKS
            self.errors = {at: self.errors[at] for at in places[:_MARKS]}
            quoted = [at for first, last in self.quoted.values() for at in (last, first)]
            self._ranked = [*dict.fromkeys([*quoted, *self.errors])]
        return self._ranked

    def search(self) -> None:
        """Through the newest lines, for errors and quotes."""
        if not self._unsearched:
            return
        data, start = b"".join(self._unsearched), self._searched
        self.pieces.append(Piece(start, self._lines, data))
        for quote in self._quotes:
            if (first := data.find(quote)) >= 0:
                first = self.quoted[quote][0] if quote in self.quoted else start + first
                self.quoted[quote], self._ranked = (first, start + data.rfind(quote)), None
        if forms := error_places(data, thorough=start < _THOROUGH_BYTES):
            self._note_errors(forms, b"\n" + data.translate(_ZEROED), start)
        self._searched, self._lines = self.size, self._lines + data.count(b"\n")
        self._unsearched, self._slots = [], []

    def _note_errors(self, forms: Iterable[bytes], zeroed: bytes, start: int) -> None:
        for form in forms:
            kind = form.translate(None, b"0 ")[:80]
            places = [*islice(_places(zeroed, b"\n" + form), _REPEATS)]
            self._has_more_errors |= len(places) == _REPEATS
            for at in places:
                self.errors[start + at] = kind in self._forms
                self._forms.update([kind] if len(self._forms) < _MARKS else [])
                index = bisect_right(self._slots, start + at, key=lambda each: each[0]) - 1
                self.error_slots |= 1 << self._slots[index][1]
        self._ranked = None
        if len(self.errors) > 2 * _MARKS:
            self._ranked_marks()

    def _keep(self, ranges: list[_Range]) -> None:
        rows: list[list[Piece]] = []
        index = 0
        for piece in self.pieces:
            while index < len(ranges) and ranges[index][1] <= piece.offset:
                index += 1
            for first, stop in islice(ranges, index, None):
                if first >= piece.end:
                    break
                part = piece.part(first, stop)
                if rows and rows[-1][-1].end == part.offset:
                    rows[-1].append(part)
                else:
                    rows.append([part])
        self.pieces = [row[0]._replace(data=b"".join(each.data for each in row)) for row in rows]
        self.held_bytes = sum(len(each.data) for each in self.pieces)


def room_for(excerpts: Sequence[Excerpt], total_bytes: int, most: int) -> int:
    """The largest with which all fit, to a fiftieth. What a short log does not need goes to the long ones."""
    low, high = 0, most
    if sum(each.size_in(most) for each in excerpts) <= total_bytes:
        return most
    while high - low > max(16, low // 50):
        middle = int(((low + 16) * high) ** 0.5) if high > 4 * (low + 16) else (low + high) // 2
        fits = sum(each.size_in(middle) for each in excerpts) <= total_bytes
        low, high = (middle, high) if fits else (low, middle)
    return low
