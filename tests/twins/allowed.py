"""All that may differ between a job on plain Slurm and the same job under Stepwire.

Each row takes its difference out of the outcome under Stepwire. Whatever is left is a fault.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tests.twins.outcome import Outcome, kinds_of
from tests.twins.script import Launch, Script, Trait

_NOTICE = re.compile(rb"(?m)^(stepwire: |srun: step JOB\d+\.\w+ ).*\n")
_OUR_FOLDER = re.compile(r"stepwire|^/proc/\d+/fd/\d+/(commands|worker_site)")


@dataclass(frozen=True)
class Allowed:
    difference: str
    reason: str
    excuse: Callable[[Script, Outcome, Outcome], None]


def _environments(plain: Outcome, ours: Outcome) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    for name in plain.environments.keys() & ours.environments.keys():
        yield plain.environments[name], ours.environments[name]


def _take(plain: dict, ours: dict, key: str) -> None:
    if key in plain:
        ours[key] = plain[key]
    else:
        ours.pop(key, None)


def _notices(script: Script, plain: Outcome, ours: Outcome) -> None:
    for name, data in ours.files.items():
        if "err" in kinds_of(name):
            ours.files[name] = _NOTICE.sub(b"", data)


def _own_variables(script: Script, plain: Outcome, ours: Outcome) -> None:
    for before, after in _environments(plain, ours):
        for name in after.keys() - before.keys():
            if name.startswith("STEPWIRE_"):
                del after[name]


def _search_paths(script: Script, plain: Outcome, ours: Outcome) -> None:
    for before, after in _environments(plain, ours):
        for name in ("PATH", "PYTHONPATH"):
            first, _, rest = after.get(name, "").partition(":")
            if _OUR_FOLDER.search(first) and rest == before.get(name, ""):
                _take(before, after, name)
        # The shell's note of the program that it started.
        if _OUR_FOLDER.search(after.get("_", "")):
            _take(before, after, "_")


def _live_prints(script: Script, plain: Outcome, ours: Outcome) -> None:
    for name in plain.costs.keys() & ours.costs.keys():
        if "live" in kinds_of(name):
            ours.costs[name] = replace(ours.costs[name], writes=plain.costs[name].writes)


def _cached_sitecustomize(script: Script, plain: Outcome, ours: Outcome) -> None:
    for name in [name for name in ours.files if "/__pycache__/sitecustomize." in name]:
        if not script.launch.is_batch:
            _take(plain.files, ours.files, name)
            for path in (name, name.rpartition("/")[0]):
                _take(plain.facts, ours.facts, f"mode of {path}")


def _command(script: Script, plain: Outcome, ours: Outcome) -> None:
    if script.launch is not Launch.SALLOC and not (script.launch is Launch.SBATCH and "bash" in script.shell):
        for name in ours.facts:
            if name.startswith("command of "):
                ours.facts[name] = plain.facts.get(name, "")


def _helper_step(script: Script, plain: Outcome, ours: Outcome) -> None:
    if ours.was_asked_why and script.has(Trait.PARENTLESS):
        for name, steps in ours.facts.items():
            if name.startswith("step ids ") and len(steps.split()) == len(plain.facts.get(name, "").split()):
                ours.facts[name] = plain.facts.get(name, "")
        for before, after in _environments(plain, ours):
            _take(before, after, "SLURM_STEP_ID")
            _take(before, after, "SLURM_STEPID")


ALLOWED = (
    Allowed("Stepwire's notices are added to stderr", "They tell of a hang or a gap", _notices),
    Allowed("Variables named `STEPWIRE_*` are added", "They pass settings on to steps", _own_variables),
    Allowed(
        "`PATH` and `PYTHONPATH` get a folder of Stepwire's",
        "A script's `srun` is ours, and Python's prints are live",
        _search_paths,
    ),
    Allowed("Python writes to the job's output once for each line", "Its prints are live", _live_prints),
    Allowed(
        "Outside a batch job, `stepwire srun` loads and caches a `sitecustomize` on its `PYTHONPATH`",
        "It is a Python program. The `srun` of `stepwire env` ignores that variable",
        _cached_sitecustomize,
    ),
    Allowed(
        "`Command=` names a wrapper, for a script that is not for bash and for a job that `srun` allocates",
        "Only bash can start Stepwire before a script, and a task needs its parent",
        _command,
    ),
    Allowed(
        "After `why` has looked into tasks without a parent of ours, later steps have a higher number",
        "Only a helper step can reach them",
        _helper_step,
    ),
)


def table() -> str:
    rows = [f"| {row.difference} | {row.reason} |" for row in ALLOWED]
    return "\n".join(["| Difference | Reason |", "|---|---|", *rows])
