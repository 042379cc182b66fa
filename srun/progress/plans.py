"""Layouts that are found once for all lines of one shape, which is what makes reading fast.

Lines with hashes, or with many numbers of varying width, have too many shapes. They get a pattern instead.
"""

import copy
import re
from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter

from stepwire.srun.progress.counters import Span
from stepwire.srun.progress.layouts import HASH, LINE_CHARACTERS, Layout, layout_of
from stepwire.srun.progress.names import is_evaluation, is_loss

SHAPE = bytes.maketrans(b"123456789", b"0" * 9)

_KEPT_BYTES = 1 << 20
_LEAST_WIPE = 8
_SHAPES_FOR_A_PATTERN = 32
_PATTERNS = 64
_IN_NUMBERS = b"0.abcdef+- "
_REAL = rb"-?\d+(?:\.\d+|(?=e))(?:e[-+]\d+|)"
_NUMBERS = re.compile(
    rb"((?:(?<!\w)-)?\d+(?:\.\d+(?:e[-+]\d+)?|e-\d+(?![\w-])))|(%s)|(\d+)|( +)|." % HASH.encode(), re.DOTALL
)
_WORTH_READING = re.compile(rb"(?i)\d|nan|inf|loss")
_INDENTED = re.compile(rb"(?: *\d+: )?(?:\[\w+\]: ?)*  ")

Cut = Callable[[bytes], Sequence[bytes]]


def _cutter(spans: Sequence[slice]) -> Cut:
    return itemgetter(*spans) if len(spans) > 1 else lambda line: [line[each] for each in spans]


def _loosely(text: bytes) -> bytes:
    """A pattern for it with any other numbers, hashes and padding."""
    patterns = {1: _REAL, 2: rb"[-0-9a-f]+", 3: rb"\d+", 4: rb" +"}
    return _NUMBERS.sub(lambda each: patterns.get(each.lastindex or 0) or re.escape(each[0]), text)


class Plan:
    """`cut` gives a line's values, then its counters. `step`, `total` and `epoch` are places among those."""

    def __init__(self, line: bytes, text: str, layout: Layout) -> None:
        def in_bytes(span: Span) -> slice:
            if len(line) == len(text):
                return slice(*span)
            return slice(*(len(text[:at].encode(errors="surrogateescape")) for at in span))

        spans = [*layout.values]

        def place(span: Span | None) -> int | None:
            if span and span not in spans:
                spans.append(span)
            return spans.index(span) if span else None

        self.step, self.total, self.epoch = map(place, (layout.step, layout.total, layout.epoch))
        self.spans, self.fixed_spans = [*map(in_bytes, spans)], [*map(in_bytes, layout.fixed)]
        self.cut = _cutter(self.spans)
        self.fixed = _cutter(self.fixed_spans) if layout.fixed else None
        self.expected = self.fixed(line) if self.fixed else None
        self.end = in_bytes((0, layout.end)).stop if layout.end else None
        self.rank = int(text[slice(*layout.rank)]) if layout.rank else None
        self.kind, self.names, self.seconds = layout.kind, layout.names, layout.seconds
        self.is_indented = bool(_INDENTED.match(line))
        self.follows_wipe = line.startswith(b" " * _LEAST_WIPE)
        self.is_nested = layout.is_nested
        names = [name for name in layout.names if name != "epoch"] if self.kind != "bar" else []
        first = min(
            names, key=lambda name: (not is_loss(name), is_loss(name) and is_evaluation(name)), default=""
        )
        self.is_aside = layout.is_aside or is_evaluation(first)
        kind = "stepless" if self.kind == "line" and not layout.step else self.kind
        self.wording = kind, layout.title, first
        # Half of "step 7" is no heading of an epoch.
        is_half = layout.epoch and names and text[: layout.epoch[0]].endswith("ep ")
        self.sets_epoch = not self.is_aside and self.kind != "record" and not is_half
        self.is_usual = self.kind == "line" and bool(layout.step)


class _Pattern:
    """For lines like the one that a plan was made for, with any other numbers."""

    def __init__(self, plan: Plan, line: bytes) -> None:
        source, at = b"", 0
        for span in sorted(plan.spans + plan.fixed_spans, key=lambda each: each.start):
            own = b"(%s)" % _loosely(line[span]) if span in plan.spans else re.escape(line[span])
            source, at = source + _loosely(line[at : span.start]) + own, span.stop
        self._match = re.compile(source + _loosely(line[at:])).fullmatch
        starts = sorted(each.start for each in plan.spans)
        self._in_order = itemgetter(*(starts.index(each.start) + 1 for each in plan.spans))
        self._numbers: Sequence[bytes] = ()
        self._plan = copy.copy(plan)
        self._plan.cut, self._plan.fixed = lambda line: self._numbers, None

    def plan_for(self, line: bytes) -> Plan | None:
        """Good until the next call."""
        if not (match := self._match(line)):
            return None
        self._numbers = self._in_order(match)
        return self._plan


WIPE = Plan(b"", "", Layout())
"""The spaces with which a bar makes room for a line."""


class Plans:
    def __init__(self, mask: Callable[[bytes], bytes]) -> None:
        self.by_shape: dict[bytes, Plan | None] = {}
        self._variants: dict[object, Plan | None] = {}
        self._patterns: dict[bytes, list[_Pattern]] = {}
        self._shapes: Counter[bytes] = Counter()
        """Both by a line's words."""
        self._mask = mask
        self._size = 0

    def learn(self, line: bytes, shape: bytes) -> Plan | None:
        if len(line) > 4 * LINE_CHARACTERS:
            return None
        words = shape.translate(None, _IN_NUMBERS)
        for pattern in self._patterns.get(words, ()):
            if known := pattern.plan_for(line):
                return known
        plan = self.by_shape[shape] = self._plan(line, ())
        self._shapes[words] += 1
        is_due = self._shapes[words] % _SHAPES_FOR_A_PATTERN == 0
        if is_due and plan and plan.kind in ("line", "record", "bar") and plan.spans[1:] and not plan.end:
            if sum(map(len, self._patterns.values())) >= _PATTERNS:
                self._patterns.clear()
            self._patterns.setdefault(words, []).append(_Pattern(plan, line))
        return plan

    def variant(self, plan: Plan, line: bytes, shape: bytes, header: tuple[str, ...] = ()) -> Plan | None:
        """For a line with other digits in its names, or a row under a header."""
        key = shape, tuple(plan.fixed(line)) if plan.fixed else None, header
        if key not in self._variants:
            found = self._plan(line, header)
            self._variants[key] = found
        return self._variants[key]

    def _plan(self, line: bytes, header: tuple[str, ...]) -> Plan | None:
        self._size += len(line) + 64
        if self._size > _KEPT_BYTES:
            self.by_shape.clear()
            self._variants.clear()
            self._shapes.clear()
            self._size = 0
        if line.isspace():
            return WIPE if len(line) >= _LEAST_WIPE else None
        if not _WORTH_READING.search(line):
            return None
        layout = layout_of(text := line.decode(errors="surrogateescape"), header)
        if layout and (masked := self._mask(line)) != line:
            line = masked
            layout = layout_of(text := line.decode(errors="surrogateescape"), header)
        return Plan(line, text, layout) if layout and not layout.is_junk else None
