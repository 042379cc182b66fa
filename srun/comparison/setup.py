"""What differs in how two runs were set up."""

import os
import re
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from datetime import datetime
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import get_args

from msgspec.structs import replace

from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.runs import FIRST_STEPS, MARK, Checkout, Python, StepRun
from stepwire.schemas.text import printable
from stepwire.srun.comparison.result import Change, Section
from stepwire.srun.comparison.run import Run, host_pattern

STARS = "***"
_OF_THE_CALL = {"--parsable", "--wait", "--quiet", "--hold", "--dependency", "--jobid", "--begin", "--detach"}
_MODULES = "LOADEDMODULES"
_OF_NODES = {"--nodelist", "--exclude"}
_ACCIDENTS = re.compile(
    r"(?<=tmp)(?:\.\w{10}|[a-z0-9_]{8})\b|(?<=/tmp/)[\w-]+[.-](?=\w*[A-Z])\w{6,12}\b|/run/user/\S+"  # mktemp
    r"|(?:(?<=port[ =])|(?<=\0:)|(?<=localhost:)|(?<=127\.0\.0\.1:))[0-9]{4,5}\b"
)
_HEAD_NODE = re.compile(r"(?:(?<=addr[ =])|(?<=address[ =])|(?<=endpoint[ =])|(?<=tcp://))[0-9.]{7,15}")
_MOMENT = re.compile(
    r"(?<!\d)(20\d\d)-?([01]\d)-?([0-3]\d)[T_ /-]?([0-2]\d)[:-]?([0-5]\d)(?:[:-]?\d\d)?|\b1\d{9}\b", re.ASCII
)
_MOMENT_SECONDS = 120
_REPEATS = {
    "SLURM_JOB_PARTITION": "--partition",
    "SLURM_JOB_ACCOUNT": "--account",
    "SLURM_JOB_QOS": "--qos",
    "SLURM_JOB_NUM_NODES": "--nodes",
    "SLURM_MEM_PER_NODE": "--mem",
}
"""Variables that repeat an option of another name than their own."""

Form = Callable[[str], str]


def shown(text: str) -> str:
    return printable(MARK.sub(STARS, text))


def _is_own_moment(match: re.Match[str], job: Job) -> bool:
    """As `date` gave it to this run. Any other time names something else, such as a checkpoint."""
    try:
        seconds = (
            datetime.strptime("".join(match.groups()), "%Y%m%d%H%M").timestamp()
            if match[1]
            else int(match[0])
        )
    except (OverflowError, ValueError):
        return False
    last = job.ended_ns / 1e9 or time.time()
    return job.submitted_ns / 1e9 - _MOMENT_SECONDS <= seconds <= last + _MOMENT_SECONDS


def _without_accidents(run: Run) -> tuple[Form, Form]:
    """Ways to leave out what no two runs share. The first keeps its id, which may also be a count."""
    job, hosts = run.job, host_pattern(run.nodes)
    ids = "|".join(map(str, {job.id, job.array.job if job.array else job.id}))

    def general(text: str) -> str:
        text = _MOMENT.sub(lambda match: "\0" if _is_own_moment(match, job) else match[0], text)
        return _ACCIDENTS.sub("\0", _HEAD_NODE.sub("\0", hosts.sub("\0", text)))

    return general, lambda text: general(re.sub(rf"(?<![0-9])(?:{ids})(?![0-9])", "\0", text))


class Setups:
    def __init__(self, a: Run, b: Run) -> None:
        self._a, self._b = a, b
        self._forms = list(zip(_without_accidents(a), _without_accidents(b), strict=True))
        self.notes: list[str] = []
        self.unmatched: list[Change] = []
        """Steps that only one run has. That is more often an effect than a cause."""

    def changes(self) -> list[Change]:
        """Each once, though steps inherit them. The likeliest causes come first."""
        found: dict[Hashable, Change] = {}
        pairs = self._pairs()
        # Beside steps, a script's own Python is a passing helper, such as conda's.
        has_python = any(each.python and other.python and each.step != BATCH for each, other in pairs)
        for before, after in pairs:
            own = replace(after, python=None) if has_python and after.step == BATCH else after
            for change in self._of_step(before, own):
                found.setdefault(_essence(change), replace(change, step=StepKey(0, after.step).step_name))
        changes = [*self._of_git(), *found.values()]
        self._note_pythons(pairs)
        told = {each.name for each in changes if each.section in ("option", "git")}
        changes = [each for each in changes if not _is_told(each, told)]
        return sorted(changes, key=lambda each: get_args(Section).index(each.section))

    def _pairs(self) -> list[tuple[StepRun, StepRun]]:
        """Steps of the same number and name, then of the same name, then in their order."""
        left, right, pairs = list(self._a.steps), list(self._b.steps), []
        tests: list[Callable[[StepRun, StepRun], bool]] = [
            lambda one, other: (one.step, one.name) == (other.step, other.name),
            lambda one, other: one.name == other.name,
            lambda one, other: max(one.step, other.step) < FIRST_STEPS,
        ]
        for test in tests:
            for one in list(left):
                alike = (each for each in right if (each.step == BATCH) == (one.step == BATCH))
                if other := next((each for each in alike if test(one, each)), None):
                    pairs.append((one, other))
                    left.remove(one)
                    right.remove(other)
        if not pairs:  # a script without steps, and a lone srun
            pairs = [(left.pop(), right.pop())]
        for steps, is_first in ((left, True), (right, False)):
            for each in (each for each in steps if each.step < FIRST_STEPS):
                name, text = f"step {StepKey(0, each.step).step_name}", shown(each.command or each.name)
                self.unmatched.append(Change("job", name, *((text, None) if is_first else (None, text))))
        return sorted(pairs, key=lambda pair: pair[1].step)

    def _is_alike(self, before: str | None, after: str | None) -> bool:
        if before is None or after is None or before == after:
            return before == after
        return any(first(before) == second(after) for first, second in self._forms)

    def _of_table(
        self, section: Section, before: Mapping[str, str], after: Mapping[str, str]
    ) -> Iterator[Change]:
        for name in sorted({*before, *after}):
            old, new = before.get(name), after.get(name)
            if old != new if name in _OF_NODES else not self._is_alike(old, new):
                yield _change(section, name, old, new)

    def _of_step(self, before: StepRun, after: StepRun) -> Iterator[Change]:
        yield from self._of_script(before.script, after.script)
        for name in sorted(before.files.keys() & after.files.keys()):
            if before.files[name] != after.files[name]:
                yield Change("file", shown(name), "one content", "another")
        is_script = after.step == BATCH
        if not self._is_alike(before.command, after.command):
            yield _change("command", "arguments" if is_script else "", before.command, after.command)
        yield from self._of_table("command", {"folder": before.folder}, {"folder": after.folder})
        options = (
            {k: v for k, v in each.options.items() if k not in _OF_THE_CALL} for each in (before, after)
        )
        yield from self._of_table("option", *options)
        first, second = dict(before.variables), dict(after.variables)
        if before.python and after.python:
            yield from _of_pythons(before.python, after.python)
            if before.python.seen and after.python.seen:
                first, second = first | before.python.variables, second | after.python.variables
        yield from _of_modules(first.pop(_MODULES, ""), second.pop(_MODULES, ""))
        yield from self._of_table("variable", first, second)

    def _of_script(self, before: str, after: str) -> Iterator[Change]:
        old, new = before.splitlines(), after.splitlines()
        for kind, old_start, old_stop, start, stop in SequenceMatcher(None, old, new).get_opcodes():
            pairs = zip_longest(range(old_start, old_stop), range(start, stop)) if kind != "equal" else ()
            for one, other in pairs:
                texts = None if one is None else old[one], None if other is None else new[other]
                if any(text and text.strip() for text in texts):
                    yield _change("script", f"line {(one if other is None else other) + 1}", *texts)

    def _of_git(self) -> Iterator[Change]:
        ours, theirs = self._a.checkouts, self._b.checkouts
        pairs = [(one, other) for one in ours for other in theirs if one.root == other.root]
        if ours and theirs and not pairs:
            pairs = [(ours[-1], theirs[-1])]
        for one, other in pairs:
            yield from self._of_checkouts(one, other)
        if bool(ours) != bool(theirs):
            self.notes.append(
                f"commits are not compared: job {self._b if ours else self._a} has none on record"
            )

    def _of_checkouts(self, before: Checkout, after: Checkout) -> Iterator[Change]:
        if before.commit and after.commit and before.commit != after.commit:
            yield Change("git", "commit", before.commit[:12], after.commit[:12])
        if before.branch and after.branch and before.branch != after.branch:
            yield _change("git", "branch", before.branch, after.branch)
        for run, each in ((self._a, before), (self._b, after)):
            if each.dirty is None:
                reason = each.unknown_because or "git had not answered yet"
                self.notes.append(f"the uncommitted files of job {run} are not known: {printable(reason)}")
        if before.dirty is not None and after.dirty is not None:
            for name in sorted({*before.dirty, *after.dirty}):
                if (marks := (before.dirty.get(name), after.dirty.get(name)))[0] != marks[1]:
                    old, new = ("clean" if each is None else "dirty" if each else "deleted" for each in marks)
                    yield Change("git", shown(name), old, "edited again" if old == new else new)

    def _note_pythons(self, pairs: list[tuple[StepRun, StepRun]]) -> None:
        if not any(before.python and after.python for before, after in pairs):
            known = [any(each.python for each in run.steps) for run in (self._a, self._b)]
            if any(known):
                where = "the same step of both" if all(known) else f"job {self._b if known[0] else self._a}"
                self.notes.append(f"packages are not compared: no Python was found in {where}")


def _change(section: Section, name: str, before: str | None, after: str | None) -> Change:
    old, new = (None if each is None else shown(each) for each in (before, after))
    return Change(section, shown(name), old, new, secret=old == new)


def _essence(change: Change) -> Hashable:
    """A script that extends a PATH passes the same change on."""
    if change.section == "variable" and change.name.endswith("PATH") and change.before and change.after:
        return change.name, frozenset(change.before.split(":")) ^ frozenset(change.after.split(":"))
    return change


def _is_told(change: Change, told: set[str]) -> bool:
    """By an option that a variable repeats, or by git."""
    if change.section == "file":
        return os.path.normpath(change.name) in told
    flag = _REPEATS.get(change.name) or change.name.replace("SLURM_", "--").replace("_", "-").lower()
    return change.section == "variable" and change.name.startswith("SLURM_") and flag in told


def _of_versions(section: Section, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[Change]:
    for name in sorted({*before, *after}):
        if before.get(name) != after.get(name):
            yield _change(section, name, before.get(name), after.get(name))


def _of_modules(before: str, after: str) -> Iterator[Change]:
    def versions(loaded: str) -> dict[str, str]:
        modules = (each.rpartition("/") for each in loaded.split(":") if each)
        return {name or version: version if name else "loaded" for name, _, version in modules}

    return _of_versions("module", versions(before), versions(after))


def _of_pythons(before: Python, after: Python) -> Iterator[Change]:
    def facts(python: Python) -> dict[str, str]:
        return {"version": python.version, "folder": python.path.rpartition("/")[0]}

    yield from _of_versions("python", facts(before), facts(after))
    yield from _of_versions("package", before.packages, after.packages)
