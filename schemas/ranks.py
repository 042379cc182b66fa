"""Sets of task numbers (0,2-3) and counts per node (2(x3),1)."""

import re
from collections.abc import Iterable
from itertools import groupby

from stepwire.schemas import limits
from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import is_number, quoted

_COUNT = re.compile(r"([0-9]{1,9})(?:\(x([1-9][0-9]{0,8})\))?")


def parse_ranks(text: str) -> list[int]:
    """In rising order, each once."""
    spans = []
    for part in text.split(","):
        low, dash, high = part.strip().partition("-")
        high = high if dash else low
        if not (is_number(low) and is_number(high)) or int(low) > int(high):
            raise UsageError(f"{quoted(text)} is not a set of tasks; write it like 0,2-3")
        if int(high) >= limits.TASKS:
            raise UsageError(f"there is no task {high}: task numbers end at {limits.TASKS - 1}")
        spans.append((int(low), int(high)))
    ranks: list[int] = []
    for first, last in sorted(spans):
        ranks += range(max(first, ranks[-1] + 1) if ranks else first, last + 1)
    return ranks


def format_ranks(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def parse_counts(text: str) -> list[int]:
    counts: list[int] = []
    for part in text.split(","):
        match = _COUNT.fullmatch(part)
        if not match:
            raise UsageError(f"{quoted(text)} is not a list of counts; write it like 2(x3),1")
        repeats = int(match[2] or 1)
        if len(counts) + repeats > limits.HOSTS:
            raise UsageError(f"{quoted(text)} has counts for more than {limits.HOSTS} nodes; use fewer")
        counts += [int(match[1])] * repeats
    return counts


def format_counts(counts: Iterable[int]) -> str:
    runs = ((count, len(list(group))) for count, group in groupby(counts))
    return ",".join(str(count) if repeats == 1 else f"{count}(x{repeats})" for count, repeats in runs)
