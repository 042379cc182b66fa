"""From an answer of NCCL's RAS, in JSON or as the text of 2.24 to 2.28.6, to who is behind. No I/O."""

import re
from collections import defaultdict

from msgspec import Struct, json

from stepwire.schemas.ras import Lag, Process, Standing

_MISSING_COMMA = re.compile(rb'("nvml_dev": -?\d+)(\s+")')
"""In `missing_ranks`, until 2.28.9."""
_HEADING = re.compile(r"#\d+-\d+ \(([0-9a-f]+)\) (\w+)")
_OPERATION = re.compile(r"  Communicator ranks have different (\w{1,32}) operation counts")
_COUNT = re.compile(
    r"  (?:(\d{1,9}) ranks have|Rank \d+ has) "
    r"(?:launched up to operation (\d{1,18})|not launched any operations)"
)
_PROCESS = re.compile(r" managed by process (\d{1,9}) on node (\S{1,64})$")
_MOST_LISTED = 64


class Level(Struct):
    """The ranks of a communicator that have launched an operation equally often."""

    size: int = 0
    listed: list[Process] = []


Counts = dict[tuple[str, str], dict[int, Level]]
"""By communicator and operation, and then by count."""


class Answer(Struct):
    counts: Counts
    unresponsive: list[Process]
    is_whole: bool


class _Status(Struct):
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(Struct):
    host: str
    pid: int
    collective_counts: dict[str, int] = {}
    status: _Status | None = None


class _Communicator(Struct):
    ranks: list[_Rank]
    missing_ranks: list[_Rank] = []


class _Report(Struct):
    communicators: list[_Communicator]


def from_json(data: bytes) -> Answer:
    answer = Answer({}, [], True)
    report = json.decode(_MISSING_COMMA.sub(rb"\1,\2", data), type=_Report)
    for index, communicator in enumerate(report.communicators):
        for rank in communicator.ranks:
            for operation, count in rank.collective_counts.items():
                levels = answer.counts.setdefault((str(index), operation[:32]), {})
                level = levels.setdefault(count, Level())
                level.size += 1
                level.listed.append(Process(rank.host[:64], rank.pid))
        for rank in communicator.missing_ranks:
            answer.is_whole = False
            if rank.status is None or rank.status.unresponsive or rank.status.considered_dead:
                answer.unresponsive.append(Process(rank.host[:64], rank.pid))
    return answer


def from_text(data: bytes) -> Answer:
    """It has only the counts that differ, and only the processes of a minority."""
    if b"\nWarnings\n" not in data:
        raise ValueError("no report of RAS")
    answer, communicator, section = Answer({}, [], True), "", ""
    levels: dict[int, Level] | None = None
    level = None
    for line in data.decode(errors="replace").splitlines():
        if line and not line.startswith(" "):
            heading = _HEADING.match(line)
            communicator, section = heading.groups() if heading else ("", line)
            answer.is_whole &= section not in ("INCOMPLETE", "DEAD")
            levels = level = None
        elif operation := _OPERATION.match(line):
            levels, level = answer.counts.setdefault((communicator, operation[1]), {}), None
        elif levels is not None and (count := _COUNT.match(line)):
            level = levels[int(count[2] or 0)] = Level(int(count[1] or 1))
        if named := _PROCESS.search(line):
            listed = answer.unresponsive if section == "INCOMPLETE" else level.listed if level else []
            listed.append(Process(named[2], int(named[1])))
    return answer


def standing_of(answer: Answer, frozen_seconds: float) -> Standing:
    uneven = {key: levels for key, levels in answer.counts.items() if len(levels) > 1}
    ahead: set[Process] = set()
    extra: dict[tuple[str, Process], str] = {}
    behind: dict[Process, dict[str, Lag]] = defaultdict(dict)
    unlisted: set[str] = set()
    for (communicator, operation), levels in uneven.items():
        size = sum(level.size for level in levels.values())
        lowest = min(levels)
        waiting = size - levels[lowest].size
        for process in levels[lowest].listed:
            behind[process].setdefault(communicator, Lag(process, operation, lowest, waiting))
        for level in (levels[count] for count in levels if count > lowest):
            ahead.update(level.listed)
            unlisted.update([communicator] * (len(level.listed) < level.size))
            extra |= {(communicator, each): operation for each in level.listed if waiting * 2 < size}
    lags = []
    for process, own in behind.items():
        swapped = [(lag, extra[each, process]) for each, lag in own.items() if (each, process) in extra]
        lag, instead = swapped[0] if swapped else (max(own.values(), key=lambda each: each.waiting), "")
        if instead or process not in ahead:
            may_wait = not (instead or unlisted <= own.keys())
            lags.append(Lag(process, lag.operation, lag.launched, lag.waiting, instead, may_wait))
    lags.sort(key=lambda each: each.may_wait)
    unresponsive = [*dict.fromkeys(answer.unresponsive)][:_MOST_LISTED]
    return Standing(lags[:_MOST_LISTED], len(lags), not uneven, unresponsive, frozen_seconds)
