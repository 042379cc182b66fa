"""The one way from two runs to what differs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from stepwire.daemons.host.masking import Masker
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.hostlist import compress, natural_key
from stepwire.schemas.jobs import Job
from stepwire.schemas.text import age_text, clip, counted, printable
from stepwire.srun.comparison.choosing import last_good_run
from stepwire.srun.comparison.output import Printed, rate_changes
from stepwire.srun.comparison.result import Change, Comparison
from stepwire.srun.comparison.run import Run
from stepwire.srun.comparison.screen import in_brief
from stepwire.srun.comparison.setup import Setups
from stepwire.srun.comparison.usage import usage_changes
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.reading.sendable import known_secrets
from stepwire.srun.reading.targets import Target

_FAILURES = ("FAILED", "TIMEOUT", "OUT_OF_MEMORY", "CANCELLED")
_WHY_SECONDS = 0.3
_MENTIONED = 5
_LIKELIEST = ("git", "package", "python", "module", "option", "variable", "file", "command", "script")
_MENTION_CHARACTERS = 70


def compare(a: Run, b: Run) -> Comparison:
    masker = Masker([*known_secrets(a.target), *known_secrets(b.target)])
    changes, notes = [], []
    if reasons := [*dict.fromkeys(filter(None, (a.why_unrecorded, b.why_unrecorded)))]:
        notes.append(f"{' and '.join(reasons)}: script, variables, code and packages are not compared")
    else:
        setups = Setups(a, b)
        changes = [*setups.changes(), *setups.unmatched]
        notes += setups.notes
    changes += [*_of_jobs(a, b, with_request=bool(reasons)), *usage_changes(a, b), *rate_changes(a, b)]
    first, second = (Printed(run, masker, [*a.nodes, *b.nodes]) for run in (a, b))
    for run, printed in ((a, first), (b, second)):
        if not printed.is_read:
            notes.append(f"lines are not compared: no output of {run} is kept")
        elif printed.is_partial:
            notes.append(
                f"only a part of the output of {run} is compared: its start and its end, as far as kept"
            )
    has_lines = first.is_read and second.is_read
    infos = [replace(info, name=masker.text(info.name)) for info in (a.info(), b.info())]
    return Comparison(
        a=infos[0],
        b=infos[1],
        changes=[_masked(each, masker) for each in changes],
        only_a=first.lacking_in(second) if has_lines else [],
        only_b=second.lacking_in(first) if has_lines else [],
        notes=[*dict.fromkeys(notes)],
    )


def _masked(change: Change, masker: Masker) -> Change:
    """One step's record cannot know what is a secret only to a later one, or to the other run."""
    before, after = (text and masker.text(text) for text in (change.before, change.after))
    if (before, after) != (change.before, change.after):
        before, after = (text and re.sub(r"\*{4,}", "***", text) for text in (before, after))
    return replace(change, before=before, after=after, secret=before == after)


def _of_jobs(a: Run, b: Run, *, with_request: bool) -> Iterator[Change]:
    """What is known of any job. Only what is known of both counts."""

    def facts(run: Run) -> dict[str, str]:
        job = run.job
        request = {
            "partition": job.partition,
            "account": job.account,
            "time limit": age_text(job.time_limit_seconds) if job.time_limit_seconds else "",
            "folder": printable(job.work_dir),
        }
        return {"nodes": compress(sorted(run.nodes, key=natural_key)), **(request if with_request else {})}

    after = facts(b)
    for name, before in facts(a).items():
        if before and after[name] and before != after[name]:
            yield Change("job", name, printable(before), printable(after[name]))


def mention_changes(diagnosis: Diagnosis, target: Target, judged: Job, *, named: bool) -> None:
    """If the job, or the array's task `judged`, has failed. Only `why` has the changes `named`."""
    if diagnosis.verdict.kind != "healthy" and (found := _since_good_run(target, judged)):
        good, changes = found
        words = _mention(changes) if named else counted(len(changes), "thing")
        diagnosis.notes.append(f"changed since job {good}, which succeeded: {words}")
        advice = [*diagnosis.verdict.advice]
        at = next((at for at, each in enumerate(advice) if each.startswith("stepwire ")), len(advice))
        advice.insert(at, f"stepwire diff {judged.display_id}")
        diagnosis.verdict = replace(diagnosis.verdict, advice=advice)


def _since_good_run(target: Target, judged: Job) -> tuple[Run, list[Change]] | None:
    """It gives up a long search."""
    if judged.state not in _FAILURES:
        return None
    with suppress(StepwireError, OSError):
        run = Run(Target(target.backend, target.catalog, judged, None, judged.attempt))
        if not run.steps:
            return None
        job = last_good_run(run.target, _WHY_SECONDS)
        # Jobs called wrap, bash or python have little more in common than that.
        if job is None or (job.work_dir and run.job.work_dir and job.work_dir != run.job.work_dir):
            return None
        # Another member of an earlier sweep differs on purpose, and nothing has changed by that.
        if (
            job.array
            and judged.array
            and job.array.index != judged.array.index
            and job.array.job != judged.array.job
        ):
            return None
        good = Run(Target(target.backend, target.catalog, job, None, job.attempt))
        if good.steps and (changes := Setups(good, run).changes()):
            masker = Masker([*known_secrets(good.target), *known_secrets(run.target)])
            return good, [_masked(each, masker) for each in changes]
    return None


def _mention(changes: list[Change]) -> str:
    """One of each section first, so that a long edit of the script hides no new package."""
    turns = [turn for _, own in groupby(changes, lambda each: each.section) for turn, _ in enumerate(own)]
    ranks = [(turn, _LIKELIEST.index(each.section)) for turn, each in zip(turns, changes, strict=True)]
    chosen = sorted(range(len(changes)), key=ranks.__getitem__)[:_MENTIONED]
    words = [clip(in_brief(changes[at]), _MENTION_CHARACTERS) for at in chosen]
    more = f"; and {len(changes) - len(chosen)} more" * (len(changes) > len(chosen))
    return "; ".join(words) + more
