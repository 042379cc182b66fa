"""What differs in what two runs printed: the kinds of their lines, and their rate."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from statistics import median

from stepwire.daemons.host.masking import Masker
from stepwire.fabric.journal.reader import JournalReader
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Output
from stepwire.schemas.ids import StepKey
from stepwire.srun.comparison.result import Change, LineKind
from stepwire.srun.comparison.run import Run, host_pattern
from stepwire.srun.diagnosis.gather.tails import read_ends, visible_lines
from stepwire.srun.diagnosis.read.forms import form_of
from stepwire.srun.progress.journals import frames_between, recent_progress

_READ_BYTES = 4 * limits.MIB
"""From the start of a run's output, and as much again from its end."""
_MOST_KINDS = 20_000
_NOTABLE_RATIO = 1.15
_LEAST_RATES = 3
_LEAST_RATE_SECONDS = 1.0
_STARS = re.compile(r"\*{3,}")
_OURS = re.compile(r"stepwire: (?!error)")
_ACCIDENTS = re.compile(
    r"/tmp/\S+|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b"
    r"|\b(?=[a-z]*[0-9][a-z0-9]*[a-z])(?=[0-9]*[a-z])[a-z0-9]{8}\b"  # as W&B names runs
    r"|(?<=%)\|[^|]*\||[\u2500-\u259f]+|(?<=\[)[=>. -]{4,}(?=\])"  # bars
)
_DIGITS = str.maketrans("123456789", "0" * 9)


class Printed:
    def __init__(self, run: Run, masker: Masker, nodes: list[str]) -> None:
        self.kinds: dict[str, LineKind] = {}
        self.is_partial = self.is_read = False
        self._masker = masker
        self._nodes = host_pattern(nodes)
        self._forms: dict[str, str] = {}
        sizes = {each.info.key: sum(stream.size for stream in each.streams.values()) for each in run.states}
        share = _READ_BYTES // max(1, sum(size > _READ_BYTES // len(sizes) for size in sizes.values()))
        for key in sizes:
            with suppress(StepwireError):
                for text in self._texts(run.catalog.reader(key), share):
                    self._add(text)
                self.is_read = True
        self.is_partial |= len(run.keys) < len(run.target.steps())

    def _texts(self, reader: JournalReader, share: int) -> Iterator[bytes]:
        """Whole lines of one writer at a time."""
        state, end = reader.state_at()
        size = sum(stream.size for stream in state.streams.values())
        read: dict[int, int] = defaultdict(int)
        texts: dict[tuple[int, int | None], bytearray] = defaultdict(bytearray)
        left = size if size <= 2 * share else share
        for frame in frames_between(reader, 0, end):
            texts[frame.stream, frame.rank] += frame.data
            read[frame.stream] += len(frame.data)
            if (left := left - len(frame.data)) <= 0:
                break
        unread = {stream for stream, known in state.streams.items() if read[stream] < known.size}
        for (stream, _), text in texts.items():
            yield bytes(text[: text.rfind(b"\n") + 1] if stream in unread else text)
        self.is_partial |= bool(unread)
        texts.clear()
        for channel in (0, 1) if size > 2 * share else ():
            streams = {each for each in unread if each & 1 == channel}
            ends: Iterator[Output] = read_ends(reader, streams, max(2048, share // max(1, len(unread))), end)
            for frame in ends:
                texts[frame.stream, frame.rank] += frame.data
        yield from (bytes(text.partition(b"\n")[2]) for text in texts.values())

    def _add(self, text: bytes) -> None:
        for line in visible_lines(self._masker.mask(text)):
            wording = line.translate(_DIGITS)
            if (form := self._forms.get(wording)) is None:
                form = form_of(_ACCIDENTS.sub("#", self._nodes.sub("#", _STARS.sub("***", line))))
                form = self._forms[wording] = " ".join(re.sub(r"-?#(?:[#,.e+-]*#)?", "#", form).split())
            if known := self.kinds.get(form):
                self.kinds[form] = LineKind(known.text, known.count + 1)
            elif len(self.kinds) >= _MOST_KINDS:
                self.is_partial = True
            elif re.search(r"[^\W\d]", form) and not _OURS.match(line):
                self.kinds[form] = LineKind(_STARS.sub("***", line), 1)

    def lacking_in(self, other: "Printed") -> list[LineKind]:
        return [kind for form, kind in self.kinds.items() if form not in other.kinds]


def _rate(run: Run) -> float | None:
    """The usual one of the step that counts longest."""

    def rates(key: StepKey) -> list[float]:
        with suppress(StepwireError):
            points = recent_progress(run.catalog.reader(key)).rates()
            is_brief = points and points[-1].time_ns - points[0].time_ns < _LEAST_RATE_SECONDS * 1e9
            return [] if is_brief and not run.is_plain else [each.value for each in points]
        return []

    longest = max(map(rates, run.keys), key=len, default=[])
    return median(longest) if len(longest) >= _LEAST_RATES else None


def rate_changes(a: Run, b: Run) -> list[Change]:
    before, after = _rate(a), _rate(b)
    if not (before and after) or max(before / after, after / before) < _NOTABLE_RATIO:
        return []
    return [Change("rate", "steps/s", f"{before:.3g}", f"{after:.3g}")]
