"""Printing a reading a line at a time: searched, folded or as JSON. All of it goes to stdout."""

import os
import time
from collections.abc import Iterator
from contextlib import closing

from stepwire.fabric.journal.disk import write_all
from stepwire.fabric.render.labels import clock_text
from stepwire.schemas import limits
from stepwire.schemas.ids import LAUNCHER
from stepwire.srun.meter import meter
from stepwire.srun.reading.events import Event, Gap, Line, Notice
from stepwire.srun.reading.output import Reading
from stepwire.srun.views.colours import painted, wants_colour
from stepwire.srun.views.context import Context
from stepwire.srun.views.fold import EqualLines, Folder, authors_text
from stepwire.srun.views.json_lines import json_line
from stepwire.srun.views.labelling import Labeller, Style

_BUFFER_BYTES = 64 * limits.KIB


def _ended(line: Line) -> bytes:
    return line.data + b"\n" if line.partial else line.data


class _Output:
    """Gathers lines while more are waiting, so that a system call carries many."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def write(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _BUFFER_BYTES:
            self.flush()

    def say(self, text: str) -> None:
        self.flush()
        meter.make_way(2)
        write_all(2, [f"stepwire: {text}\n".encode(errors="backslashreplace")])

    def flush(self) -> None:
        if self._buffer:
            data, self._buffer = self._buffer, bytearray()
            meter.make_way(1)
            write_all(1, [data])

    def events(self, reading: Reading) -> Iterator[Event]:
        for event in reading:
            if event:
                yield event
            else:
                self.flush()

    close = flush


def print_json(reading: Reading) -> None:
    with closing(_Output()) as output:
        for event in output.events(reading):
            output.write(json_line(event))


def print_lines(reading: Reading, style: Style, context: Context | None = None) -> None:
    labeller = Labeller(reading.following, style, os.isatty(1))
    with closing(_Output()) as output:
        for event in output.events(reading):
            if isinstance(event, Line):
                state, stream = reading.current_stream(event)
                worker = LAUNCHER if event.rank is None else event.rank
                line = labeller(state, stream, event.time_ns, worker) + _ended(event)
                for shown in context.feed((event.step, stream), event.text, line) if context else [line]:
                    output.write(shown)
            elif isinstance(event, Gap | Notice):
                output.say(event.text)


def print_folded(reading: Reading, style: Style, similar: bool) -> None:
    following, output = reading.following, _Output()
    coloured = wants_colour(1, style.colour)
    step_name = following.step_name if following.several_steps else None
    last_label: tuple[object, bytes] = None, b""

    def emit(group: EqualLines) -> None:
        nonlocal last_label
        if group.authors != last_label[0]:
            label = f"[{authors_text(group.authors, step_name)}] ".encode()
            if coloured and len({node for _, _, node, _ in group.authors}) == 1:
                label = painted(label, group.line.node)
            last_label = set(group.authors), label
        stamp = f"{clock_text(group.line.time_ns)} ".encode() if style.timestamps else b""
        output.write(stamp + last_label[1] + _ended(group.line))

    folder = Folder(emit, similar=similar)
    with closing(output):
        try:
            for event in reading:
                if isinstance(event, Line):
                    folder.add(event, time.monotonic())
                elif isinstance(event, Gap | Notice):
                    if isinstance(event, Gap) or event.kind == "cancel":
                        folder.flush()
                    output.say(event.text)
                elif event is None:
                    if following.follow and following.caught_up:
                        folder.flush(time.monotonic())
                    output.flush()
        finally:
            folder.flush()
