"""The members of a sweep side by side: what differs between them, how each ended, and how well it did."""

import math
import re
import shlex
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stepwire.daemons.host.masking import Masker
from stepwire.schemas.errors import NotFound
from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.text import printable
from stepwire.srun.comparison.run import Run
from stepwire.srun.comparison.setup import Setups, shown
from stepwire.srun.diagnosis.remembered import causes_of
from stepwire.srun.progress.result import Member, RunCurves, Sweep
from stepwire.srun.progress.scales import best_of, higher_is_better, names_of, series_called
from stepwire.srun.reading.sendable import known_secrets
from stepwire.srun.reading.targets import Target

_SETTINGS = 32
_SECTIONS = ("variable", "option", "git", "file", "module", "python", "package")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"(-{0,2}\+{0,2}[A-Za-z][\w./-]*)=(.*)", re.DOTALL)


def _arguments(command: str) -> dict[str, str]:
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    found: dict[str, str] = {}
    flag, place = "", 0
    for word in words:
        if pair := _ASSIGNMENT.fullmatch(word):
            found[pair[1]], flag = pair[2], ""
        elif _FLAG.fullmatch(word):
            found[flag := word] = "yes"
        elif flag:
            found[flag], flag = word, ""
        else:
            found[f"argument {place}" if place else "program"], place = word, place + 1
    return found


def _settings(runs: dict[str, Run]) -> dict[str, dict[str, str]]:
    """For each setting in which a member differs from the first, each member's value."""
    table: dict[str, dict[str, str]] = {}
    changed: dict[str, dict[str, str | None]] = {}
    firsts: dict[str, str | None] = {}
    recorded = {name: run for name, run in runs.items() if run.steps}
    for name, run in recorded.items():
        for step in run.steps:
            for flag, value in _arguments(step.command).items():
                table.setdefault(shown(flag), {})[name] = shown(value)
        first = next(iter(recorded.values()))
        for change in Setups(first, run).changes() if run is not first else ():
            setting = change.name
            if change.section == "script" and (pair := _ASSIGNMENT.fullmatch(change.after or "")):
                setting = pair[1]
                change = replace(
                    change, before=(change.before or "").removeprefix(f"{setting}="), after=pair[2]
                )
            elif change.section not in (*_SECTIONS, "script") or setting.startswith("SLURM_ARRAY"):
                continue
            firsts[setting], changed.setdefault(setting, {})[name] = change.before, change.after
    for setting, own in changed.items():
        given = [(name, own.get(name, firsts[setting])) for name in recorded]
        table.setdefault(setting, {name: value for name, value in given if value is not None})
    differing: dict[
        tuple[str | None, ...], str
    ] = {}  # a variable that is passed on as a flag says nothing new
    for setting, values in table.items():
        if len(set(column := tuple(map(values.get, recorded)))) > 1:
            differing.setdefault((*column, setting if setting.startswith("-") else None), setting)
    flags = {column[:-1] for column in differing if column[-1]}
    kept = [setting for column, setting in differing.items() if column[-1] or column[:-1] not in flags]
    return {setting: table[setting] for setting in kept[:_SETTINGS]}


def sweep_of(targets: Sequence[Target], runs: Sequence[RunCurves], metric: str | None = None) -> Sweep:
    """`runs` are those of `targets`. The default metric is the training loss. The text holds no secret."""
    metric = metric or next(iter(names_of(runs)), "")
    jobs = {job.id: target.of_member(job) for target in targets for job in target.jobs()}
    own = {run.name: jobs[run.job] for run in runs if run.job is not None and run.job in jobs}
    settings = _settings({name: Run(target) for name, target in own.items()})
    masker = Masker([each for target in targets for each in known_secrets(target)] if settings else [])
    causes = dict(zip(own, causes_of([(each, [each.job]) for each in own.values()])[0], strict=True))
    members = []
    for run in runs:
        series, cause = series_called(run, metric, runs), causes.get(run.name)
        at, best = (series and best_of(series)) or (None, None)
        members.append(
            Member(
                name=run.name,
                settings={
                    masker.text(name): masker.text(each[run.name])
                    for name, each in settings.items()
                    if run.name in each
                },
                state=own[run.name].job.state if run.name in own else "",
                cause=(cause and (cause.cause or cause.summary))
                or next((e for e in run.remarks if " became " in e), ""),
                last=series.last if series else None,
                best=best,
                best_at=at,
            )
        )
    names = [*map(masker.text, settings)]
    return Sweep(metric=metric, higher_is_better=higher_is_better(metric), settings=names, members=members)


def sorted_by(sweep: Sweep, column: str) -> Sweep:
    """The best values come first, and those that are missing or not finite last, as do runs that diverged."""
    sign = -1 if sweep.higher_is_better else 1

    def of_number(value: float | None, sign: int = sign) -> tuple[object, ...]:
        return (0, value * sign) if value is not None and math.isfinite(value) else (2,)

    def of_text(text: str) -> tuple[object, ...]:
        try:
            return of_number(float(text), 1)
        except ValueError:
            return (1, natural_key(text)) if text else (2,)

    def of_setting(name: str) -> Callable[[Member], tuple[object, ...]]:
        return lambda each: of_text(each.settings.get(name, ""))

    keys = {name.lstrip("-"): of_setting(name) for name in sweep.settings}
    keys["job"] = lambda each: (natural_key(each.name),)
    keys["state"] = lambda each: of_text(each.state)
    keys["cause"] = lambda each: of_text(each.cause)
    keys["last"] = lambda each: of_number(each.last)
    keys["best"] = lambda each: (each.has_diverged, *of_number(each.best))
    if not (key := keys.get(column.lstrip("-"))):
        raise NotFound(f"there is no column {printable(column)}: choose among {', '.join(keys)}")
    return replace(sweep, members=sorted(sweep.members, key=key))
