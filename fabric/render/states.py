"""A line that redraws itself, such as a progress bar, as the states that it goes through."""

import re

from stepwire.fabric.render.lines import whole_characters
from stepwire.schemas import escapes, limits
from stepwire.schemas.wire import Buffer

_TO_FIRST_COLUMN = re.compile(escapes.TO_FIRST_COLUMN.encode())
SEQUENCE = re.compile(escapes.SEQUENCE.encode())
_REDRAWN_LINE = re.compile(rb"^.*\r.*$", re.MULTILINE)


def without_sequences(data: bytes) -> bytes:
    """Without colours and cursor movements. Each redraw starts after a carriage return."""
    if b"\x1b" in data or b"\x08" in data or b"\x07" in data:
        data = SEQUENCE.sub(b"", _TO_FIRST_COLUMN.sub(b"\r", data))
    return data.replace(b"\r\n", b"\n") if b"\r" in data else data


def last_state(line: bytes) -> bytes:
    """A bar wipes itself with spaces, which is no state."""
    if b"\r" not in line:
        return line
    return line.rstrip(b"\r ").rpartition(b"\r")[2]


def last_states(text: bytes) -> bytes:
    return _REDRAWN_LINE.sub(lambda line: last_state(line[0]), text) if b"\r" in text else text


def matching_states(text: bytes, pattern: re.Pattern[str]) -> list[bytes]:
    return [
        each for each in text.splitlines() if each.strip() and pattern.search(each.decode(errors="replace"))
    ]


class StateCutter:
    """Cuts one stream where a state ends. It holds the newest state only, however long the line gets."""

    def __init__(self) -> None:
        self._held = bytearray()

    @property
    def held_bytes(self) -> int:
        return len(self._held)

    @property
    def current(self) -> bytes:
        """The state that has not ended yet."""
        return without_sequences(bytes(self._held))

    def feed(self, data: Buffer) -> bytes:
        """The states that this completes, without sequences. Each ends in a newline or a carriage return."""
        text, held = bytes(data), self._held
        cut = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if not cut and len(held) + len(text) <= limits.LINE_BYTES:
            held += text
            return b""
        if cut:
            self._held = bytearray(text[cut:])
            return without_sequences(bytes(held) + text[:cut])
        held += text
        size = whole_characters(held)
        self._held = held[size:]
        done = without_sequences(bytes(held[:size]))
        return done + (b"\r" if b"\r" in done else b"\n")

    def finish(self) -> bytes:
        rest, self._held = self.current, bytearray()
        return rest
