"""Printing each distinct error of a reading once, with the ranks that reported it."""

from collections import defaultdict
from collections.abc import Hashable

from stepwire.fabric.journal.disk import write_all
from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey
from stepwire.srun.diagnosis.read.errors import find_errors, unfinished_from
from stepwire.srun.diagnosis.read.forms import form_of
from stepwire.srun.diagnosis.read.prefixes import by_prefix
from stepwire.srun.diagnosis.read.statements import slurms_errors
from stepwire.srun.diagnosis.transcript import Transcript
from stepwire.srun.meter import meter
from stepwire.srun.reading.events import Frame, Gap, Notice
from stepwire.srun.reading.output import Reading
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.targets import Target
from stepwire.srun.views.fold import Author, authors_text

_CHUNK_CHARACTERS = 32 * limits.KIB
_DISTINCT_ERRORS = 10_000

_Writer = tuple[Author, str]
"""With its stream."""


class _ErrorList:
    def __init__(self, from_files: bool) -> None:
        self._from_files = from_files
        self.errors: dict[Hashable, tuple[int, list[str], set[Author]]] = {}
        """The time and the lines of the first of its kind, and who wrote one."""
        self.overflowed = False
        self._open: dict[_Writer, Transcript] = defaultdict(Transcript)

    def add(self, frame: Frame) -> None:
        launcher = frame.rank is None and frame.task is not None
        writer = (frame.step, frame.rank, frame.node, "launcher" if launcher else frame.file), frame.stream
        transcript = self._open[writer]
        transcript.add(frame.data.decode(errors="surrogateescape"), frame.time_ns)
        if transcript.size >= _CHUNK_CHARACTERS:
            cut = unfinished_from(transcript.text)
            cut = cut if transcript.size - cut < _CHUNK_CHARACTERS // 2 else transcript.size
            done, self._open[writer] = transcript.split(cut)
            self._search(writer[0], done)

    def finish(self) -> None:
        for (author, _), transcript in self._open.items():
            self._search(author, transcript)

    def _search(self, author: Author, transcript: Transcript) -> None:
        step, _, node, _ = author
        for rank, part in by_prefix(transcript).items():
            for error in find_errors(part):
                self._note(error.time_ns, error.record, author if rank is None else (step, rank, node, None))
        for time_ns, line in slurms_errors(transcript) if self._from_files else ():
            self._note(time_ns, [line], author)

    def _note(self, written_ns: int, lines: list[str], author: Author) -> None:
        form = form_of(lines[-1].strip(), author[2])
        if form not in self.errors and len(self.errors) >= _DISTINCT_ERRORS:
            self.overflowed = True
            return
        time_ns, record, authors = self.errors.get(form) or (written_ns, lines, set())
        authors.add(author)
        self.errors[form] = *min((time_ns, record), (written_ns, lines)), authors


def print_errors(target: Target, selection: Selection) -> bool:
    """In the order in which they first appeared. Returns whether there were any."""
    reading = Reading(target, selection, follow=False, frames=True, cursors=False)
    found, following = _ErrorList(bool(reading.following.from_files)), reading.following
    for event in reading:
        if isinstance(event, Frame):
            found.add(event)
        elif isinstance(event, Gap) or (isinstance(event, Notice) and event.kind == "missing"):
            meter.make_way(2)
            write_all(2, [f"stepwire: {event.text}\n".encode()])
    found.finish()
    meter.make_way(2)
    for _, record, authors in sorted(found.errors.values(), key=lambda each: each[0]):
        steps: set[StepKey] = {author[0] for author in authors}
        named = following.several_steps and (
            max(len(steps), len(following.jobs)) > 1 or not following.from_files
        )
        label = f"[{authors_text(authors, following.step_name if named else None)}] "
        write_all(1, ["".join(f"{label}{line}\n" for line in record).encode()])
    if found.overflowed:
        write_all(
            2, [b"stepwire: there are more distinct errors: narrow the search with --rank or --since\n"]
        )
    return bool(found.errors)
