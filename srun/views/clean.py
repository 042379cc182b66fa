"""`logs --clean`: no colours, and of a line that redraws itself the last state, or the states that match."""

import re

from stepwire.fabric.render.lines import Sink, Writer
from stepwire.fabric.render.states import StateCutter, last_state, last_states, matching_states
from stepwire.fabric.render.terminal import TerminalSink
from stepwire.schemas import limits
from stepwire.schemas.wire import Buffer

_CLEAR_ROW = b"\r\x1b[K"


class _CleanStream:
    def __init__(self) -> None:
        self.cutter = StateCutter()
        self.label = b""
        self.drawn = b""
        """The last complete state of the unfinished line."""
        self.on_screen = False

    @property
    def held_bytes(self) -> int:
        return self.cutter.held_bytes + len(self.drawn)


class CleanSink:
    """Stands in front of another sink. With `live`, a terminal shows unfinished lines as they change."""

    def __init__(self, sink: Sink, pattern: re.Pattern[str] | None, live: bool) -> None:
        self._sink = sink
        self._pattern = pattern
        self._live = live and pattern is None and isinstance(sink, TerminalSink)
        self._streams: dict[Writer, _CleanStream] = {}
        self._held_bytes = 0

    def feed(self, writer: Writer, data: Buffer, label: bytes, eager: bool) -> None:
        stream = self._streams.get(writer) or self._streams.setdefault(writer, _CleanStream())
        self._held_bytes -= stream.held_bytes
        stream.label = label
        self._take(writer, stream, stream.cutter.feed(data))
        self._held_bytes += stream.held_bytes
        if self._live and (state := last_state(stream.drawn + stream.cutter.current)):
            self._sink.feed(writer, b"\r" + state, label, False)
            stream.on_screen = True
        if self._held_bytes > limits.UNFINISHED_LINES_BYTES:
            self.end(max(self._streams, key=lambda each: self._streams[each].held_bytes))

    def end(self, writer: Writer) -> None:
        if stream := self._streams.pop(writer, None):
            self._held_bytes -= stream.held_bytes
            if (rest := stream.cutter.finish()) or stream.drawn:
                self._take(writer, stream, rest + b"\n")
        self._sink.end(writer)

    def remark(self, line: bytes) -> None:
        self._sink.remark(line)

    def advance(self, seconds: float) -> None:
        """A line waits for its end, however long that takes."""

    def close(self) -> None:
        for writer in list(self._streams):
            self.end(writer)

    def _take(self, writer: Writer, stream: _CleanStream, states: bytes) -> None:
        if self._pattern:
            lines = b"".join(state + b"\n" for state in matching_states(states, self._pattern))
        elif states:
            whole, newline, rest = (stream.drawn + states).rpartition(b"\n")
            lines = last_states(whole + newline)
            stream.drawn = state + b"\r" if (state := last_state(rest)) else b""
        else:
            return
        if lines:
            self._sink.feed(writer, _CLEAR_ROW + lines if stream.on_screen else lines, stream.label, False)
            stream.on_screen = False
