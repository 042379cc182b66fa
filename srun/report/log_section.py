"""The section with the logs. They get all the room that the rest of the page leaves."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count

from stepwire.daemons.host.masking import Masker
from stepwire.schemas import limits
from stepwire.schemas.text import counted, size_text
from stepwire.srun.report.excerpt import Piece, room_for
from stepwire.srun.report.logs import Link, Log
from stepwire.srun.report.markup import Html, lines_of, tag
from stepwire.srun.report.names import LogNames
from stepwire.srun.report.survey import Survey

_LOGS = 2048
_OPEN_LOGS = 2
_BLOCK_BYTES = 16 * limits.KIB
"""A browser lays out only the blocks that are in view."""
_MARKUP_BYTES = 300
_FULL = 0.96
_TRIALS = 4


def _blocks(piece: Piece) -> Iterator[Piece]:
    first, line, data = 0, piece.line, piece.data
    while first < len(data):
        stop = data.find(b"\n", first + _BLOCK_BYTES) + 1 or len(data)
        yield Piece(piece.offset + first, line, data[first:stop])
        first, line = stop, line + data.count(b"\n", first, stop)


def _block(block: Piece, marks: list[int], anchors: dict[int, str]) -> Html:
    """Lines with a mark stand out."""
    parts, done, data = [], 0, block.data
    lines: dict[int, str | None] = {}
    for at in marks[bisect_left(marks, block.offset) : bisect_left(marks, block.end)]:
        first = data.rfind(b"\n", 0, at - block.offset) + 1
        lines[first] = anchors.get(at) or lines.get(first)
    for first, anchor in lines.items():
        stop = data.find(b"\n", first) + 1 or len(data)
        parts += [lines_of(data[done:first]), tag("b", lines_of(data[first:stop]), id=anchor)]
        done = stop
    rows = data.count(b"\n")
    return tag("pre", *parts, lines_of(data[done:]), data_line=block.line + 1, style=f"--rows:{rows}")


class LogSection:
    def __init__(self, survey: Survey, name: LogNames, masker: Masker, command: str) -> None:
        """`command` prints the exact output."""
        self._survey, self._name, self._masker, self._command = survey, name, masker, command
        self._links = {each.log: each for each in survey.logs.links()}
        order = {log: number for number, log in enumerate(self._links)}
        self._written = [log for log in survey.logs if log.text.size or log in order]
        self._shown = sorted(
            self._written,
            key=lambda log: (order.get(log, len(order)), log.ending[1] != "bad", not log.text.errors),
        )[:_LOGS]
        self._anchors = {log: f"blamed-{order[log] + 1}" for log in self._shown if log in order}

    def links(self) -> list[tuple[Link, str]]:
        """Each with the id of its place."""
        return [(self._links[log], anchor) for log, anchor in self._anchors.items()]

    def html(self, total_bytes: int, left_out: list[str]) -> Html:
        """Adds to `left_out`."""
        if not self._survey.jobs:
            return Html()
        texts = [log.text for log in self._shown]
        pieces, entries = self._fitted(total_bytes)
        missing = self._missing(pieces)
        left_out += [each[0].upper() + each[1:] + "." for each in missing]
        if lacking := sum(map(lambda text, own: text.lacks_errors(own), texts, pieces)):
            left_out.append(
                f"Some error lines of {counted(lacking, 'log')}: `{self._command} --errors` has all."
            )
        if any(log.is_withheld for log in self._survey.logs):
            missing.append("output that was captured or discarded")
        if self._survey.states and any(job.attempt for job in self._survey.jobs.values()):
            missing.append("the output of other attempts")
        uncovered = f"Not searched: {'; '.join(missing)}. `{self._command} --grep` searches the exact output."
        return tag(
            "section",
            tag("h2", "Logs"),
            Html('<input id="search" type="search" placeholder="Search the logs" aria-label="Search">'),
            tag(
                "p.faint",
                tag("span", id="tally"),
                tag("span", uncovered, id="uncovered", hidden="") if missing else "",
                aria_live="polite",
            ),
            *entries,
            tag("p.faint", self._silence()),
        )

    def _fitted(self, total_bytes: int) -> tuple[list[list[Piece]], list[Html]]:
        """Escaping can make text five times as long, so the room is found by trial."""
        texts, summaries = [log.text for log in self._shown], [self._summary(log) for log in self._shown]
        markup_bytes = sum(len(each) + _MARKUP_BYTES for each in summaries)
        room = most = self._survey.logs.masked(self._shown, total_bytes - markup_bytes, self._masker.mask)
        for trial in count(1):
            pieces = [each.shown(room) for each in texts]
            entries = [*map(self._entry, self._shown, summaries, pieces)]
            size = sum(len(each.encode()) for each in entries)
            is_full = room == most or size > total_bytes * _FULL or trial >= _TRIALS
            if (size <= total_bytes and is_full) or not any(pieces):
                break
            for each in texts if not room and size > total_bytes else ():
                each.is_favoured = False
            aim = total_bytes * (1 + _FULL) / 2 * (0.9 if trial >= _TRIALS else 1)
            room = room_for(texts, int(sum(each.size_in(room) for each in texts) * aim / size), most)
        return pieces, entries

    def _missing(self, pieces: list[list[Piece]]) -> list[str]:
        sizes = [
            log.text.size - sum(len(p.data) for p in own)
            for log, own in zip(self._shown, pieces, strict=True)
        ]
        missing = []
        if cut := [*filter(None, sizes)]:
            whole = size_text(sum(log.text.size for log in self._written))
            missing.append(f"{size_text(sum(cut))} of {whole}, from the middle of {counted(len(cut), 'log')}")
        if rest := len(self._written) - len(self._shown):
            missing.append(f"{counted(rest, 'whole log')}")
        return missing

    def _silence(self) -> str:
        """Only where the journal knows it: a file may lack a rank's lines, and a journal may have gaps."""
        states = self._survey.states
        mute = sum(
            log.role == "task" and log.key in states and not states[log.key].may_have_written(log.task or 0)
            for log in self._survey.logs
            if not (log.size or log.is_withheld)
        )
        return f"{counted(mute, 'task')} wrote nothing." if mute else ""

    def _summary(self, log: Log) -> Html:
        words, tone = log.ending
        return tag(
            "summary",
            self._masker.text(f"{self._name([log])} "),
            tag(f"span.badge.{tone}", words) if words else "",
            tag("span.faint", f" {size_text(log.size)}"),
        )

    def _entry(self, log: Log, summary: Html, pieces: list[Piece]) -> Html:
        anchor, offset = self._anchors.get(log), self._links[log].offset if log in self._links else None
        is_shown = offset is not None and any(each.offset <= offset < each.end for each in pieces)
        anchors = {offset: anchor} if anchor and offset is not None and is_shown else {}
        marks = sorted({*log.text.errors, *anchors})
        parts, done = [], 0
        for piece in [*pieces, Piece(log.text.size, 0, b"")]:
            if piece.offset > done:
                parts.append(tag("p.gap", f"{size_text(piece.offset - done)} left out"))
            parts += [_block(block, marks, anchors) for block in _blocks(piece)]
            done = piece.end
        if anchor and not anchors:
            lacking = (
                "Its output was captured or discarded." if log.is_withheld else "No output of it is known."
            )
            parts.append(tag("i", "" if log.text.size else lacking, id=anchor))
        is_open = log in self._anchors and log in self._shown[:_OPEN_LOGS]
        return tag("details.log", summary, tag("div.text", *parts, tabindex=0), open="" if is_open else None)
