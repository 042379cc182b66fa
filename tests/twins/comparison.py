"""How two outcomes differ: a description for each subject, such as a file or a variable."""

from copy import deepcopy
from itertools import zip_longest

from tests.twins.allowed import ALLOWED
from tests.twins.outcome import Cost, Outcome, kinds_of
from tests.twins.script import Script

# A cost differs above plain * ratio + floor. CPU time swings with the machine's load, and calls do not.
_COST_LIMITS = {"cpu_seconds": (3, 0.25), "reads": (1.2, 100), "writes": (1.2, 20)}


def _pairs(plain: dict, other: dict):
    """Those that differ."""
    keys = sorted(plain.keys() | other.keys())
    return [(key, plain.get(key), other.get(key)) for key in keys if plain.get(key) != other.get(key)]


def _first_odd_line(name: str, plain: bytes, other: bytes) -> str | None:
    lines = [data.splitlines(keepends=True) for data in (plain, other)]
    if "any" in kinds_of(name):
        lines = [sorted(each) for each in lines]
    for number, (left, right) in enumerate(zip_longest(*lines, fillvalue=b""), 1):
        if left != right:
            column = next(n for n, (a, b) in enumerate(zip_longest(left, right)) if a != b)
            shown = slice(max(0, column - 40), column + 100)
            return (
                f"line {number}: {left[shown]!r} became {right[shown]!r} ({len(plain)}, {len(other)} bytes)"
            )
    return None


def _excess(plain: Cost, other: Cost) -> str | None:
    for measure, (ratio, floor) in _COST_LIMITS.items():
        if getattr(other, measure) > getattr(plain, measure) * ratio + floor:
            return f"{measure}: {getattr(plain, measure)} became {getattr(other, measure)}"
    return None


def differences(plain: Outcome, other: Outcome) -> dict[str, str]:
    """A file that only one side has shows in the fact about its mode."""
    found = {key: f"{left!r} became {right!r}" for key, left, right in _pairs(plain.facts, other.facts)}
    for name, left, right in _pairs(plain.files, other.files):
        found[f"bytes of {name}"] = _first_odd_line(name, left or b"", right or b"")
    for name, left, right in _pairs(plain.environments, other.environments):
        for variable, before, after in _pairs(left or {}, right or {}):
            found[f"{variable} in {name}"] = f"{before!r} became {after!r}"
    for name, left, right in _pairs(plain.costs, other.costs):
        found[f"cost in {name}"] = _excess(left, right) if left and right else "measured on one side only"
    return {subject: text for subject, text in found.items() if text}


def faults(script: Script, plain: Outcome, ours: Outcome) -> dict[str, str]:
    excused = deepcopy(ours)
    for row in ALLOWED:
        row.excuse(script, plain, excused)
    return differences(plain, excused) | ours.complaints
