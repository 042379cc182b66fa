"""The labels that launchers put before lines, read as tasks, nodes and streams. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter

from msgspec import Struct

from stepwire.daemons.slurm.says.messages import Event, Message, messages_in
from stepwire.schemas import escapes, limits
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import STDERR, STDOUT
from stepwire.srun.error_lines import STAMP

_COLOURS = f"(?:{escapes.COLOUR})*".encode()
_STAMP = f"(?:{STAMP})?".encode()
_COLON = rb":(?: |\xc2\xa0|(?=\n))"  # a log copied from a web page has no-break spaces
_SAMPLE_BYTES = 64 * limits.KIB
_LONGEST_ROW_OF_TASKS = 64
_SRUN_PIECE_BYTES = 1024
_KNOWN_LABELS = 4 * limits.TASKS
_COUNTED_THING = rb"(?:step|epoch|iter|iteration|batch|layer|fold|run|test|trial|rank|task|python|sha|md)"
_BARE_TASK = re.compile(rb" {0,4}(?:0|[1-9][0-9]{0,4})")
_WORKERS_LINE = re.compile(rb"((?:(?:\[default[0-9]+\]: ?)?\[rank([0-9]{1,5})\]:)?(?:.*\n|.+))")


class Author(Struct, frozen=True):
    task: int
    node: str = ""
    channel: int | None = None
    """None if the label does not say."""


class _Form:
    def __init__(self, label: bytes, sign: bytes, *, removed: bool = True) -> None:
        """No line has the label unless the text contains `sign`, which is much faster to look for."""
        self.sign = sign
        self.removed = removed
        self.label = re.compile(rb"^" + _STAMP + _COLOURS + label, re.MULTILINE)
        anonymous = re.sub(rb"\(\?P<\w+>", b"(?:", label)
        self.lines = re.compile(rb"(%s)(%s%s|)(.*\n|.+)" % (_STAMP, _COLOURS, anonymous))

    def is_in(self, text: bytes) -> bool:
        return self.sign in text and bool(self.label.search(text))


_SRUN = _Form(rb"(?P<padded> {0,4}(?P<task>0|[1-9][0-9]{0,4}))" + _COLON, b":")
_OPEN_MPI = _Form(
    rb"\[(?:[\w.@-]+,)?(?P<task>[0-9]{1,5})\](?:\[(?P<node>[\w.-]+):[0-9]+\])?"
    rb"<(?P<channel>std[a-z]{3,4})>: ?",
    b"]<std",
)
_HOST = _Form(
    rb"(?P<node>localhost|[0-9]{1,3}(?:\.[0-9]{1,3}){3}|(?!" + _COUNTED_THING + rb"[-_]?[0-9])"
    rb"[a-z][a-z_-]{0,60}[0-9][a-z0-9_-]{0,60}(?:\.(?!(?:py|sh|so|c|cc|cpp|h):)[a-z0-9-]+)*)" + _COLON,
    b":",
)
_RAY = _Form(
    rb"\((?P<process>raylet|[^\n]{0,100}?pid=[0-9]+)(?:, ip=(?P<node>[0-9a-f.:]+))?\)" + _COLOURS + b" ?",
    b"pid=",
)
# These stay in the line, as they do in a journal, since one task may hold many ranks.
_TORCH = _Form(
    rb"(?:(?:\[default[0-9]+\]: ?)?\[rank(?P<task>[0-9]{1,5})\]:|\[default(?P<local>[0-9]{1,5})\]:)",
    b"]:",
    removed=False,
)


def _sample(text: bytes) -> bytes:
    if len(text) <= 2 * _SAMPLE_BYTES:
        return text
    return text[: text.rfind(b"\n", 0, _SAMPLE_BYTES) + 1] + text[text.find(b"\n", -_SAMPLE_BYTES) + 1 :]


def _srun_exits(text: bytes) -> list[Message]:
    """A copy may have gained colours and other spaces."""
    lines = (
        b" ".join(re.sub(b"^" + _STAMP + b"|" + _COLOURS, b"", line).replace(b"\xc2\xa0", b" ").split())
        for line in (text.split(b"\n") if b"srun:" in text else ())
        if b"srun:" in line
    )
    return [each for line in lines for each in messages_in(line, Event.TASKS_ENDED) if each.start == 0]


def _has_srun_labels(sample: bytes) -> bool:
    """A loop's counter, a numbered list and the frames of a stack look much the same."""
    labels = _SRUN.label.findall(sample)
    tasks = [int(task) for _, task in labels]
    if not tasks:
        return False
    most_lines = 2 * len(tasks) >= len(re.findall(rb"(?m)^.", sample))
    if len(tasks) > 1 and all(after > before for before, after in pairwise(tasks)):
        if len(tasks) > _LONGEST_ROW_OF_TASKS or not (most_lines or 0 in tasks):
            return False
    counting = sum(after == before + 1 for before, after in pairwise(tasks))
    if not most_lines and counting > max(8, 0.9 * len(tasks)) and 0 not in tasks:
        return False  # a listing with line numbers
    width = min(len(padded) for padded, _ in labels)
    return most_lines or (0 in tasks and width <= len(str(max(tasks)))) or bool(_srun_exits(sample))


def _has_host_labels(sample: bytes) -> bool:
    hosts = _HOST.label.findall(sample)
    most_lines = 2 * len(hosts) > len(re.findall(rb"(?m)^.", sample))
    distinct = len(set(hosts))
    return (most_lines and distinct <= _LONGEST_ROW_OF_TASKS) or 1 < distinct <= len(hosts) / 3


class LabelReader:
    """Of one job's files. Where launchers are nested, the outermost label names the task."""

    def __init__(self) -> None:
        self._form: _Form | None = None
        self._authors: dict[bytes, Author | None] = {}
        self._numbers: dict[tuple[bytes, bytes], int] = {}

    @property
    def are_known(self) -> bool:
        return self._form is not None

    @property
    def numbers_are_made_up(self) -> bool:
        return self._form in (_HOST, _RAY)

    @property
    def local_ranks(self) -> set[int]:
        """The tasks that are known only by their rank within a node."""
        known = [(label, author.task) for label, author in self._authors.items() if author]
        local = {task for label, task in known if b"[default" in label}
        return local - {task for label, task in known if b"[rank" in label}

    def learn(self, text: bytes) -> None:
        """Settles which form the labels have, if this text shows it."""
        if self._form not in (None, _TORCH):
            return
        sample = _sample(text)
        if _OPEN_MPI.is_in(text):
            self._form = _OPEN_MPI
        elif _has_srun_labels(sample):
            self._form = _SRUN
        elif _has_host_labels(sample):
            self._form = _HOST
        elif _RAY.is_in(text):
            self._form = _RAY
        elif _TORCH.is_in(text):
            self._form = _TORCH

    def split(self, text: bytes) -> Iterator[tuple[Author | None, bytes]]:
        """Runs of lines that have the same label, or none."""
        form = self._form
        if form is None:
            yield None, text
            return
        for label, run in groupby(form.lines.findall(text), itemgetter(1)):
            author = self._author(form, label) if label else None
            if not (author and form.removed):
                yield author, b"".join([stamp + label + line for stamp, _, line in run])
            elif form is _SRUN:  # it has cut long lines into pieces, each with a newline
                yield (
                    author,
                    b"".join([stamp + (line[:-1] if _is_piece(line) else line) for stamp, _, line in run]),
                )
            else:
                yield author, b"".join([stamp + line for stamp, _, line in run])

    def gather(self, text: bytes) -> Iterator[tuple[Author | None, bytes]]:
        """All lines of each author at once, which is faster where their order among authors is of no use."""
        if (form := self._form) is None:
            yield None, text
            return
        if form is _SRUN and not self.may_have_pieces(text) and (plain := _by_srun_label(text)):
            yield from (
                (self._author(form, label + b": "), b"\n".join([*lines, b""])) for label, lines in plain
            )
            return
        own: dict[bytes, list[bytes]] = defaultdict(list)
        for stamp, label, line in form.lines.findall(text):
            own[label].append(stamp + line if form.removed else stamp + label + line)
        for label, lines in own.items():
            if form is _SRUN and max(map(len, lines)) > _SRUN_PIECE_BYTES:
                lines = [line[:-1] if _is_piece(line) else line for line in lines]
            yield self._author(form, label) if label else None, b"".join(lines)

    def may_have_pieces(self, text: bytes) -> bool:
        """Whether a line is as long as those that srun cuts."""
        start = 0
        while self._form is _SRUN and start + _SRUN_PIECE_BYTES <= len(text):
            if not (start := text.rfind(b"\n", start, start + _SRUN_PIECE_BYTES) + 1):
                return True
        return False

    def exits(self, text: bytes) -> Iterator[tuple[Author, Exit]]:
        """What srun says of its tasks in lines without a label."""
        for each in _srun_exits(text) if self._form is _SRUN else ():
            yield from ((Author(task, each.nodes), each.exit) for task in each.tasks if each.exit)

    def _author(self, form: _Form, label: bytes) -> Author | None:
        if label not in self._authors and len(self._authors) < _KNOWN_LABELS:
            match = form.label.match(label + b"\n")
            assert match
            said = {name: value for name, value in match.groupdict().items() if value}
            node = said.get("node", b"")
            if number := said.get("task", said.get("local")):
                task = int(number)
            else:  # hosts and processes are numbered as they appear
                process = said.get("process", b"").rpartition(b"pid=")[2]
                task = self._numbers.setdefault((node, process), len(self._numbers))
            channel = None if "channel" not in said else STDOUT if said["channel"] == b"stdout" else STDERR
            self._authors[label] = Author(task, node.decode(), channel) if task < limits.TASKS else None
        return self._authors.get(label)


def _by_srun_label(text: bytes) -> list[tuple[bytes, list[bytes]]]:
    """At twice the speed of a pattern. Empty unless each line is whole and has a bare label."""
    if not (text.endswith(b"\n") and _BARE_TASK.fullmatch(text[:12].partition(b": ")[0])):
        return []
    own: dict[bytes, list[bytes]] = defaultdict(list)
    for line in text[:-1].split(b"\n"):
        label, colon, rest = line.partition(b": ")
        own[label if colon else b""].append(rest)
    is_plain = all(_BARE_TASK.fullmatch(label) for label in own)
    return [*own.items()] if is_plain else []


def by_worker(text: bytes) -> Iterator[tuple[int | None, bytes]]:
    """Runs of lines with the same [rank3]: or none, for those of a task that holds many ranks."""
    if b"[rank" not in text:
        yield None, text
        return
    for rank, run in groupby(_WORKERS_LINE.findall(text), itemgetter(1)):
        yield int(rank) if rank else None, b"".join([line for line, _ in run])


def _is_piece(line: bytes) -> bool:
    return len(line) == _SRUN_PIECE_BYTES + 1 and line.endswith(b"\n")
