"""A comparison as text."""

import os
import time
from collections.abc import Iterator
from itertools import groupby

from stepwire.schemas.text import age_text, clip
from stepwire.srun.comparison.result import Change, Comparison, LineKind, RunInfo

_HEADINGS = {
    "git": "git",
    "file": "files",
    "script": "script",
    "command": "command",
    "option": "options",
    "module": "modules",
    "python": "Python",
    "package": "packages",
    "variable": "variables",
    "job": "job",
    "usage": "usage",
    "rate": "rate",
}
_ROWS = 20
_KINDS = 10
_CONTEXT = 24


def _focused(before: str, after: str, context: int) -> tuple[str, str]:
    """Long texts, without most of what they share at either end."""
    start = max(0, len(os.path.commonprefix([before, after])) - context)
    end = max(0, len(os.path.commonprefix([before[start:][::-1], after[start:][::-1]])) - context)
    start, end = (count if count > 3 else 0 for count in (start, end))
    old, new = (
        "..." * bool(start) + each[start : len(each) - end] + "..." * bool(end) for each in (before, after)
    )
    return old, new


def _values(change: Change, width: int, context: int = _CONTEXT) -> str:
    before, after = change.before, change.after
    if change.secret:
        return "changed (secret)" if after == "***" else f"a secret changed in {after}"
    if change.section == "file":
        return "changed"
    if before and after and change.section == "variable" and change.name.endswith("PATH"):
        old, new = before.split(":"), after.split(":")
        if len(old) > 1 or len(new) > 1:
            entries = [f"-{each}" for each in old if each not in new] + [
                f"+{each}" for each in new if each not in old
            ]
            return " ".join(entries) or "the same entries, in another order"
    if before and after and len(before) + len(after) > width:
        before, after = _focused(before, after, context)
    absent, empty = ("(unset)", '""') if change.section == "variable" else ("(none)", "given")
    empty = empty if change.section in ("variable", "option") else absent
    return " -> ".join(absent if each is None else each or empty for each in (before, after))


def in_brief(change: Change) -> str:
    if change.secret and change.after != "***":
        return f"a secret in {'the script' if change.section == 'script' else change.name or 'the command'}"
    if change.section == "script":
        return f"{change.name} of the script"
    if change.section == "git" and change.after in ("dirty", "edited again"):
        return f"{change.name} edited"
    name = {"python": f"Python's {change.name}", "module": f"module {change.name}"}.get(change.section)
    return f"{name or change.name or 'command'} {_values(change, 50, 10)}"


def _title(letter: str, run: RunInfo) -> str:
    if not run.started_ns and run.job == run.name:
        return f"{letter}  {run.job}"
    words = [f"job {run.job}", run.name, run.state]
    if run.started_ns:
        words.append(time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started_ns / 1e9)))
    if run.seconds is not None:
        words.append(f"ran {age_text(run.seconds)}")
    return f"{letter}  {'  '.join(words)}"


def _rows(changes: list[Change], columns: int) -> Iterator[str]:
    names = [each.name or f"step {each.step}" for each in changes]
    repeated = {name for name in names if names.count(name) > 1}
    for at, each in enumerate(changes):
        if each.section != "script" and each.step not in (None, "batch") and names[at] in repeated:
            names[at] += f" (step {each.step})"
    width = min(32, max(map(len, names)))
    for name, change in zip(names, changes, strict=True):
        if change.section == "script" and not change.secret:
            for sign, text in (("-", change.before), ("+", change.after)):
                yield from [f"  {name:<{width}}  {sign} {text}"] * (text is not None)
        else:
            yield f"  {name:<{width}}  {_values(change, columns - width - 8)}"


def _kinds(letter: str, kinds: list[LineKind], most: int | None) -> Iterator[str]:
    """Of too many, the first and the last: a setting is printed early, and an error late."""
    rows = [f"  {f'{each.count}x':>6}  {each.text}" for each in kinds]
    if most and len(rows) > most + 1:
        rows[most // 2 : -most // 2] = [f"  {'':6}  ... {len(rows) - most} more: --all shows them"]
    yield from ["", f"lines that only {letter} printed", *rows] * bool(rows)


def screen(found: Comparison, columns: int, *, everything: bool) -> list[str]:
    lines = [_title("A", found.a), _title("B", found.b)]
    for section, group in groupby(found.changes, lambda each: each.section):
        changes = list(group)
        kept = changes if everything or len(changes) <= _ROWS + 1 else changes[:_ROWS]
        lines += ["", _HEADINGS[section], *_rows(kept, 10**6 if everything else columns)]
        lines += [f"  ... {len(changes) - len(kept)} more: --all shows them"] * (len(kept) < len(changes))
    for letter, kinds in (("A", found.only_a), ("B", found.only_b)):
        lines += _kinds(letter, kinds, None if everything else _KINDS)
    if len(lines) == 2:
        lines += ["", "no difference in what could be compared" if found.notes else "no difference"]
    lines = lines if everything else [clip(line, 2 * columns) for line in lines]
    return lines + [""] * bool(found.notes) + [f"note: {note}" for note in found.notes]
