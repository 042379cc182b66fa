"""Merging streams into one pipe or file without tearing lines. Works per frame, never per line."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import Struct

from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey
from stepwire.schemas.wire import Buffer

Writer = tuple[StepKey, int]
"""A step and one of its streams."""
Write = Callable[[Sequence[Buffer]], None]


class Sink(Protocol):
    def feed(self, writer: Writer, data: Buffer, label: bytes, eager: bool) -> None:
        """With `eager`, an unfinished line is not held back."""

    def end(self, writer: Writer) -> None:
        """The stream has ended, or has a gap here."""

    def remark(self, line: bytes) -> None:
        """A whole line of our own."""

    def advance(self, seconds: float) -> None:
        """This much of the step's time has passed."""

    def close(self) -> None: ...


class Held(Struct, array_like=True):
    """The start of a line whose end has not come."""

    label: bytes
    data: bytearray
    age_seconds: float = 0


class MergeState(Struct, array_like=True):
    """All that a LineSink remembers, so that a logger can store it."""

    held: dict[Writer, Held] = {}
    open_writer: Writer | None = None
    """Whose unfinished line the output ends in."""
    open_labelled: bool = False


def whole_characters(data: Buffer) -> int:
    """The length of `data` without a UTF-8 sequence that its end cuts short."""
    for back in range(1, min(4, len(data) + 1)):
        byte = data[-back]
        if byte < 0x80 or byte in (0xC0, 0xC1) or byte > 0xF4:  # no sequence begins with those
            break
        if byte >= 0xC0:
            return len(data) - back if back < (2 if byte < 0xE0 else 3 if byte < 0xF0 else 4) else len(data)
    return len(data)


class LineSink:
    """Without labels it adds no byte, so one task's stream always passes exactly."""

    def __init__(self, write: Write, state: MergeState | None = None) -> None:
        self._write = write
        self.state = state or MergeState()
        self._held_bytes = sum(len(held.data) for held in self.state.held.values())

    def feed(self, writer: Writer, data: Buffer, label: bytes, eager: bool) -> None:
        if not len(data):
            return
        held = self.state.held.get(writer)
        if eager and not label and not held:
            self._emit(writer, b"", [data], data[-1] == 10)
            return
        text = bytes(data)
        cut = text.rfind(b"\n") + 1
        if cut:
            if held:
                self._take(writer)
            lines = text.replace(b"\n", b"\n" + label) if label else text
            body = memoryview(lines)[: len(lines) - (len(text) - cut) - len(label)]
            self._emit(writer, held.label if held else label, [held.data, body] if held else [body], True)
            held = None
        if cut < len(text):
            if held is None:
                held = self.state.held[writer] = Held(label, bytearray())
            held.data += memoryview(text)[cut:]
            self._held_bytes += len(text) - cut
            if len(held.data) > limits.LINE_BYTES:
                self._release(writer)
            if self._held_bytes > limits.UNFINISHED_LINES_BYTES:
                self._release(max(self.state.held, key=lambda each: len(self.state.held[each].data)))

    def end(self, writer: Writer) -> None:
        if held := self._take(writer):
            self._emit(writer, held.label, [held.data], False)
        if self.state.open_writer == writer and self.state.open_labelled:
            self._write([b"\n"])
            self.state.open_writer = None

    def remark(self, line: bytes) -> None:
        self._write([b"\n", line] if self.state.open_writer else [line])
        self.state.open_writer = None

    def advance(self, seconds: float) -> None:
        for writer, held in list(self.state.held.items()):
            held.age_seconds += seconds
            if held.age_seconds >= limits.UNFINISHED_LINE_SECONDS:
                self._release(writer)

    def close(self) -> None:
        for writer in [*self.state.held, self.state.open_writer]:
            if writer:
                self.end(writer)

    def _take(self, writer: Writer) -> Held | None:
        held = self.state.held.pop(writer, None)
        self._held_bytes -= len(held.data) if held else 0
        return held

    def _release(self, writer: Writer) -> None:
        """Writes an unfinished line as far as its characters are whole."""
        held = self.state.held[writer]
        if size := whole_characters(held.data):
            self._emit(writer, held.label, [held.data[:size]], False)
            del held.data[:size]
            self._held_bytes -= size
            held.age_seconds = 0
            if not held.data:
                del self.state.held[writer]

    def _emit(self, writer: Writer, label: bytes, parts: list[Buffer], finished: bool) -> None:
        state = self.state
        if state.open_writer != writer:
            interrupts = state.open_writer is not None and (label or state.open_labelled)
            parts = [b"\n" + label if interrupts else label, *parts]
        state.open_writer = None if finished else writer
        state.open_labelled = bool(label)
        self._write(parts)
