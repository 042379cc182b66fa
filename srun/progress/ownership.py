"""Which of the trainers' files that changed while a job ran are its own. No I/O.

Jobs of a sweep share their folder and their time, so neither is evidence by itself.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Collection, Sequence

from msgspec import Struct

from stepwire.srun.progress.names import is_loss
from stepwire.srun.progress.result import RunCurves, Series

_LEAST_MATCHES = 3
_ROUNDING = 0.006
_DECIMALS = 0.00051
"""Bars show three digits, or three decimals."""


class Suspect(Struct, eq=False):
    path: str
    attempt: int
    curves: RunCurves
    bears_id: bool = False
    bears_version: bool = False
    """It is in the version that Lightning's bar has shown."""
    is_named: bool = False
    """The job's command names its folder, and that of no other job of the time does."""
    is_alone: bool = False
    """It is from this job's node or trainer, and no other job that we know ran in the folder."""

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def kind(self) -> str:
        return os.path.basename(self.path)[:6]


def bears_id(path: str, ids: Collection[str], paths: Collection[str]) -> bool:
    """`path` is below the job's folder. Lightning's CSVLogger counts on from a version that is a job's id."""
    for each in ids:
        is_counted = path.endswith(f"version_{each}/metrics.csv") and each.isdecimal()
        if is_counted and any(f"version_{int(each) - 1}/" in other for other in paths):
            continue
        # Small numbers are also those of versions, seeds and checkpoints.
        mark = r"(?<![\d.])(?<!checkpoint-)" if len(each) > 4 else r"(?:job|slurm)[_-]?"
        mark += "|version_" * (len(each) > 2)
        if re.search(rf"(?:{mark}){each}(?!\d)", os.path.dirname(path)):
            return True
    return False


def _errors(printed: Series, filed: Series) -> list[float]:
    """For each printed value that the file should have: its distance from that, where 1 is a rounding."""
    xs = [x for x, _ in filed.points]
    pairs = []
    if printed.axis == filed.axis == "step":
        for x, y in printed.points:
            near = filed.points[bisect_left(xs, x - 1) : bisect_left(xs, x + 0.5)]
            pairs.append((y, [value for _, value in near]))
    elif len(printed.points) == len(filed.points):
        pairs = [(y, [value]) for (_, y), (_, value) in zip(printed.points, filed.points, strict=True)]
    return [
        min(abs(y - each) for each in near) / max(abs(y) * _ROUNDING, _DECIMALS) for y, near in pairs if near
    ]


def agreement(printed: RunCurves, filed: RunCurves) -> bool | None:
    """Whether their losses are the same, or None if too few can be compared."""
    names = [name for name in printed.series if name in filed.series and is_loss(name)]
    errors = [each for name in names for each in _errors(printed.series[name], filed.series[name])]
    if len(errors) < _LEAST_MATCHES:
        return None
    return sum(each <= 1 for each in errors) >= 0.8 * len(errors)


def _of_one_folder(suspects: list[Suspect]) -> list[Suspect]:
    """None, if the evidence fits more than one training."""
    return suspects if len({each.folder for each in suspects}) == 1 else []


def _continues(one: RunCurves, other: RunCurves) -> bool:
    """Both have the very same loss at some step, as when an attempt goes over it again."""
    ours = {(name, *point) for name, each in one.series.items() if is_loss(name) for point in each.points}
    return any(
        (name, *point) in ours for name, each in other.series.items() for point in each.points if point[1]
    )


def own_files(suspects: Sequence[Suspect], printed: dict[int, RunCurves]) -> list[Suspect]:
    """`printed` has what each attempt printed."""
    own: list[Suspect] = []
    for attempt, kind in dict.fromkeys((each.attempt, each.kind) for each in suspects):
        alike = [each for each in suspects if (each.attempt, each.kind) == (attempt, kind)]
        scores = {each: agreement(printed[attempt], each.curves) for each in alike}
        possible = [each for each in alike if scores[each] is not False]
        versions = [each for each in possible if each.bears_version]
        agreeing = [each for each in versions or possible if scores[each]]
        own += (
            [each for each in alike if each.bears_id or (each.is_named and each in possible)]
            or _of_one_folder(agreeing)
            or _of_one_folder(versions)
            or [each for each in _of_one_folder(possible) if each.is_alone]
        )
    for attempt in sorted({each.attempt for each in suspects} - {each.attempt for each in own}, reverse=True):
        later = [each for each in own if each.attempt == attempt + 1]
        fitting = [
            s
            for s in suspects
            if s.attempt == attempt
            and any(s.kind == e.kind and _continues(s.curves, e.curves) for e in later)
        ]
        own += fitting if len(fitting) == 1 else []
    return sorted(own, key=lambda each: (each.attempt, each.path))
