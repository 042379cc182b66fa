"""What counts as progress, for `why` and the watchdog alike. No I/O and no clock."""

import re
from collections.abc import Hashable
from functools import lru_cache

from stepwire.schemas import escapes

STEP = re.compile(
    r"(?i)\b(?:global_)?(step|iter(?:ation)?|batch|cycle)['\"]?[ :=#\[]{1,8}(\d{1,12})"
    r"(?!\d|\.(?:\d|batch|extern))"  # Slurm's STEP 123.0
    r"|\| *(\d{1,12})/\d+ \["
)
_EPOCH = re.compile(r"(?i)\b(epoch)['\"]?[ :=#\[]{1,8}(\d{1,12})")
_LINE_END = re.compile(r"[\r\n]")
_LINE_CHARACTERS = 4096
_REMEMBERED_LINES = 65_536
_OURS = re.compile(r"(stepwire|srun): ")
# Dates stay: they change once a day in a heartbeat, and with every line in a simulation.
_CLOCK = re.compile(
    escapes.SEQUENCE + r"|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\b(?:1[6-9]|2[01])\d{8}(?:\d{3}){0,3}(?:\.\d+)?\b"
    r"|[\d.]+ ?(?:it/s|s/it)"
)
_WAITING = re.compile(
    r"(?i)heart.?beat|keep.?alive|\b(alive|still|wait(ing|ed)?|re-?tr(y|ying|ies)|try(ing)?|attempts?"
    r"|reconnect\w*|ping|poll(ing)?|sleeping|back(ing)?.?off|uptime|idle|refused|unreachable|unavailable"
    r"|timed out|not ready)\b"
)
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|(?<![A-Za-z_\d])\d+(?:\.\d+)*(?:e[-+]?\d+)?")
_WORD_BEFORE = re.compile(r"([A-Za-z]+)['\"]?[ :=#]{0,3}(?:\d+ ?(?:/|of) ?)?$")
_WORD_AFTER = re.compile(r"(?: ?(?:/|of) ?\d+)? ?([A-Za-z]+|%)(?![A-Za-z=:])")
_NO_WORK = re.compile(
    r"(?i)(heart)?beats?|(keep)?alive|wait\w*|retr\w+|tr(y|ies|ying)|attempts?|reconnect\w*|ping|poll\w*"
    r"|sleep\w*|backoff|delay|uptime|idle|elapsed|time(out|stamp)?|ts|seq|count|tick|number|no|n|t|i|port|pid"
    r"|rss|mem(ory)?|cpu|gpu|load|total|errno|failures?|failed|left|remaining|more|again|still|here|running"
    r"|info|debug|warn(ing)?|error|in|for|after|of|at|since|to|is|st|nd|rd|th|times|refused|ready"
)
_UNIT = re.compile(r"(?i)[nmu]?s|secs?|(milli)?seconds?|m|min(ute)?s?|h|hours?|[kmgt]i?b")


def step_in(line: str) -> str:
    """Such as `step 1200`, or empty."""
    match = STEP.search(line) or _EPOCH.search(line)
    return f"{(match[1] or 'step').lower()} {match[2] or match[3]}" if match else ""


def place_in(line: str) -> str:
    """Such as `step 12 of epoch 3`, since steps may start again in each epoch."""
    step, epoch = step_in(line), _EPOCH.search(line)
    is_inner = epoch and not step.startswith("epoch") and line[epoch.end() : epoch.end() + 1] != "."
    return f"{step} of epoch {epoch[2]}" if epoch and is_inner else step


def _if_it_counts_work(number: re.Match[str]) -> str:
    """As in `processed 1200` or `12 files`, and unlike `attempt 7`, `in 1.5 s` or a bare number."""
    before = _WORD_BEFORE.search(number.string, max(0, number.start() - 40), number.start())
    after = _WORD_AFTER.match(number.string, number.end())
    if after and _UNIT.fullmatch(after[1]):
        return "#"
    word = before or after
    if before and after and before[1].lower() in ("for", "at", "to", "is", "still", "alive", "heartbeat"):
        word = after
    return number[0] if word and not _NO_WORK.fullmatch(word[1]) else "#"


@lru_cache(maxsize=4096)
def _gist(line: str) -> tuple[str, bool]:
    """The line without what changes by itself, and whether it speaks of waiting or only tells the time."""
    timeless = _CLOCK.sub("#", line).strip()
    if _WAITING.search(timeless):
        return _NUMBER.sub(_if_it_counts_work, timeless).rstrip(". "), True
    return timeless, timeless == "#"


class Progress:
    """When work last got somewhere.

    A line is progress if its writer has not said the same before, or if it tells of another step.
    A file that changes is progress, unless all that it gains is heartbeats and retries.
    """

    def __init__(self) -> None:
        self.times_ns: list[int] = []
        self.step_times_ns: list[int] = []
        """Those at which a step counter moved."""
        self._seen: set[int] = set()
        self._steps: dict[Hashable, str] = {}
        self._unfinished: dict[Hashable, tuple[str, int]] = {}

    def add_output(self, writer: Hashable, text: str, time_ns: int) -> None:
        """Each writer's in order."""
        start, start_ns = self._unfinished.pop(writer, ("", 0))
        *lines, rest = _LINE_END.split(start + text)
        for line in lines:
            self._add_line(writer, line, start_ns if line == start else time_ns)
        if len(rest) > _LINE_CHARACTERS:
            self.times_ns.append(time_ns)
        elif rest:
            self._unfinished[writer] = rest, time_ns

    def last_ns(self) -> int:
        """0 if there was none. A line that is still open, such as a row of dots, counts as it stands."""
        while self._unfinished:
            writer, (line, time_ns) = self._unfinished.popitem()
            self._add_line(writer, line, time_ns)
        return max(self.times_ns, default=0)

    def advances_file(self, name: str, lines: list[str], *, is_output: bool = False) -> bool:
        """For the lines that a file has gained. Data may well repeat itself, unlike the job's output."""
        beats = is_output or bool(_WAITING.search(name.replace("_", " ")))
        lines = [line for line in lines if line.strip() and not _OURS.match(line)]
        return any([self._is_news(name, line)[0] or not (beats or _gist(line)[1]) for line in lines])

    def _add_line(self, writer: Hashable, line: str, time_ns: int) -> None:
        news, stepped = self._is_news(writer, line)
        if news:
            self.times_ns.append(time_ns)
        if stepped:
            self.step_times_ns.append(time_ns)

    def _is_news(self, writer: Hashable, line: str) -> tuple[bool, bool]:
        """And whether a step counter has moved."""
        if not line.strip() or _OURS.match(line):
            return False, False
        if len(self._seen) >= _REMEMBERED_LINES:
            self._seen.clear()
        known = len(self._seen)
        self._seen.add(hash((writer, _gist(line[:_LINE_CHARACTERS])[0], line[_LINE_CHARACTERS:])))
        stepped = bool(step := step_in(line)) and step != self._steps.get(writer)
        if stepped:
            self._steps[writer] = step
        return stepped or len(self._seen) > known, stepped
