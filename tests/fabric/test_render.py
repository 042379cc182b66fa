"""Merging streams into a pipe, and onto a terminal."""

import random

import pyte
import pytest

from stepwire.fabric.render.lines import LineSink, whole_characters
from stepwire.fabric.render.terminal import TerminalSink
from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey

KEY = StepKey(1, 0)


class Pipe:
    def __init__(self):
        self.data = bytearray()
        self.sink = LineSink(lambda parts: self.data.extend(b"".join(parts)))

    def feed(self, task, data, labelled=True, eager=False):
        self.sink.feed((KEY, task * 2), data, b"%d: " % task if labelled else b"", eager)

    def pieces(self, task):
        label = b"%d: " % task
        return [line[len(label) :] for line in bytes(self.data).split(b"\n") if line.startswith(label)]


class Terminal:
    def __init__(self, rows=8, columns=40):
        self.screen = pyte.Screen(columns, rows)
        stream = pyte.ByteStream(self.screen)
        self.sink = TerminalSink(
            lambda parts: stream.feed(b"".join(parts).replace(b"\n", b"\r\n")), lambda: rows
        )

    def feed(self, task, data):
        self.sink.feed((KEY, task * 2), data, b"%d: " % task, False)

    def rows(self):
        return [row.rstrip() for row in self.screen.display if row.strip()]


def chopped(rng, data):
    cuts = sorted(rng.sample(range(len(data) + 1), min(len(data), 60)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def interleaved(rng, written):
    queues = {task: chopped(rng, data) for task, data in written.items()}
    while queues:
        task = rng.choice(list(queues))
        yield task, queues[task].pop(0)
        if not queues[task]:
            del queues[task]


def random_text(rng):
    return "".join(rng.choices("ab \r\n\né€😀", k=rng.randrange(400))).encode()


@pytest.mark.parametrize("character", "aé€😀")
def test_only_whole_characters_count(character):
    data = b"x" + character.encode()
    assert [whole_characters(data[:size]) for size in range(1, len(data))] == [1] * (len(data) - 1)
    assert whole_characters(data) == len(data)


@pytest.mark.parametrize("end", [b"\xff", b"\xf5\x80", b"\xc0", b"\x80"])
def test_what_can_become_no_character_is_not_held_back(end):
    assert whole_characters(b"last " + end) == 5 + len(end)


def test_a_character_split_between_frames_stays_whole():
    pipe = Pipe()
    pipe.feed(0, b"price \xe2\x82")
    pipe.sink.advance(limits.UNFINISHED_LINE_SECONDS)
    pipe.feed(1, b"other\n")
    pipe.feed(0, b"\xac\n")
    assert pipe.data.decode() == "0: price \n1: other\n0: €\n"


def test_an_unfinished_line_waits_and_then_goes_on_without_a_new_label():
    pipe = Pipe()
    pipe.feed(0, b"loading")
    pipe.sink.advance(limits.UNFINISHED_LINE_SECONDS - 0.1)
    assert pipe.data == b""
    pipe.sink.advance(0.2)
    assert pipe.data == b"0: loading"
    pipe.feed(0, b" done\nlast")
    pipe.sink.close()
    assert pipe.data == b"0: loading done\n0: last\n"


def test_a_remark_gets_a_line_of_its_own():
    pipe = Pipe()
    pipe.feed(0, b"half", labelled=False, eager=True)
    pipe.sink.remark(b"news\n")
    assert pipe.data == b"half\nnews\n"


@pytest.mark.parametrize("size, whole", [(limits.LINE_BYTES - 1, True), (3 * limits.LINE_BYTES, False)])
def test_long_lines_are_whole_up_to_the_limit_and_then_cut_between_characters(size, whole):
    pipe, line = Pipe(), "€".encode() * (size // 3)
    for start in range(0, len(line), 65536):
        pipe.feed(0, line[start : start + 65536])
        pipe.feed(1, b"between\n")
    pipe.feed(0, b"\n")
    pieces = pipe.pieces(0)
    assert (len(pieces) == 1) == whole
    assert "".join(piece.decode() for piece in pieces) == line.decode()
    assert set(pipe.pieces(1)) == {b"between"}


def test_unfinished_lines_together_are_bounded():
    pipe = Pipe()
    for task in range(40):
        pipe.feed(task, b"x" * 500_000)
        assert sum(len(held.data) for held in pipe.sink.state.held.values()) <= limits.UNFINISHED_LINES_BYTES
    pipe.sink.close()
    assert all(b"".join(pipe.pieces(task)) == b"x" * 500_000 for task in range(40))


@pytest.mark.parametrize("seed", range(30))
def test_each_tasks_lines_survive_any_interleaving(seed):
    rng, pipe = random.Random(seed), Pipe()
    written = {task: random_text(rng) + b"end" for task in range(4)}
    for task, data in interleaved(rng, written):
        pipe.feed(task, data)
    pipe.sink.close()
    assert {task: b"\n".join(pipe.pieces(task)) for task in written} == written


@pytest.mark.parametrize("seed", range(30))
def test_when_time_passes_only_line_breaks_are_added(seed):
    rng, pipe = random.Random(seed), Pipe()
    written = {task: random_text(rng) for task in range(4)}
    for task, data in interleaved(rng, written):
        pipe.feed(task, data)
        pipe.sink.advance(rng.random())
    pipe.sink.close()
    for task, data in written.items():
        assert "".join(piece.decode() for piece in pipe.pieces(task)) == data.decode().replace("\n", "")


@pytest.mark.parametrize("seed", range(20))
def test_one_unlabelled_stream_passes_exactly(seed):
    rng, pipe = random.Random(seed), Pipe()
    data = rng.randbytes(3000)
    for piece in chopped(rng, data):
        pipe.feed(0, piece, labelled=False, eager=seed % 2 == 0)
        pipe.sink.advance(rng.random())
    pipe.sink.close()
    assert pipe.data == data


def test_a_progress_bar_keeps_one_row_per_task():
    terminal = Terminal()
    for percent in range(0, 101, 5):
        for task in range(3):
            terminal.feed(task, b"\r%3d%%" % percent)
        if percent == 50:
            terminal.feed(3, b"checkpoint saved\n")
    assert terminal.rows() == ["3: checkpoint saved", "0: 100%", "1: 100%", "2: 100%"]
    terminal.feed(1, b"\n")
    terminal.sink.close()
    assert terminal.rows() == ["3: checkpoint saved", "1: 100%", "0: 100%", "2: 100%"]


def test_wide_or_cursor_moving_rows_do_not_disturb_the_others():
    terminal = Terminal(columns=20)
    terminal.feed(2, b"kept\n")
    terminal.feed(0, b"w" * 100)
    terminal.feed(1, b"\x1b[2A\x1b[2Jup")
    terminal.feed(2, b"also kept\n")
    assert terminal.rows() == ["2: kept", "2: also kept", "0: " + "w" * 17, "1: up"]


def test_more_bars_than_rows_are_counted():
    terminal = Terminal(rows=5)
    for task in range(10):
        terminal.feed(task, b"\rbusy")
    assert terminal.rows() == ["0: busy", "1: busy", "2: busy", "(7 more unfinished lines)"]
