"""All reading for a page."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.host.masking import Masker
from stepwire.schemas.errors import NotFound
from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.jobs import Job
from stepwire.schemas.text import printable
from stepwire.srun.diagnosis.diagnose import diagnose
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.logfiles.catalog import files_of, log_name
from stepwire.srun.progress.result import RunCurves, Sweep
from stepwire.srun.progress.runs import read_runs
from stepwire.srun.progress.trainer_files import kind_of
from stepwire.srun.reading.missing import instead_note, own_files
from stepwire.srun.reading.sendable import sendable
from stepwire.srun.reading.targets import Target, resolve
from stepwire.srun.report.names import ShortPaths
from stepwire.srun.report.survey import Survey
from stepwire.srun.report.usage import usage_to_show
from stepwire.srun.story.attempts import Attempt, story_of
from stepwire.srun.usage.types import Usage

_JUDGED_FILES = 64


class Contents(Struct, frozen=True, kw_only=True):
    job: Job
    diagnosis: Diagnosis | None
    """None if only trainers' files were named."""
    survey: Survey
    runs: Sequence[RunCurves]
    sweep: Sweep | None
    usage: Usage | None
    story: Sequence[Attempt]


def paths_of(target: Target) -> list[str]:
    """Of the files that stand in for journals."""
    known = (files_of(target.catalog, job.id) for job in target.jobs())
    return [os.fsdecode(each.path) for files in known if files for each in files.inputs]


def short_paths(target: Target, contents: Contents, aliases: Mapping[str, str]) -> ShortPaths:
    paths = [*paths_of(target), *(os.fsdecode(each.path) for each in contents.survey.files.sizes)]
    return ShortPaths([*paths, *(run.name for run in contents.runs if run.job is None)], aliases)


def _with_logs_only(target: Target) -> Target | None:
    """A trainer's file has curves, and nothing to judge or to read."""
    paths = paths_of(target) if target.job.kind == "file" else []
    logs = [path for path in paths if not kind_of(path)]
    if logs == paths:
        return target
    return resolve([*map(Path, logs)]) if logs else None


def _with_causes(sweep: Sweep, survey: Survey, masker: Masker) -> Sweep:
    """A verdict on all files tells of one failure, so each that has error lines is judged by itself."""
    suspects = {log.file for log in survey.logs if log.text.errors or log.ending[1] == "bad"}
    causes: dict[str, str] = {}
    for file in [each for each in survey.files.sizes if each.name in suspects][:_JUDGED_FILES]:
        own = [
            Path(os.fsdecode(e.path)) for e in survey.files.sizes if log_name(e.path) == log_name(file.path)
        ]
        verdict = diagnose(sendable(resolve(own), masker))[1].verdict
        if verdict.kind not in ("healthy", "unknown"):
            causes |= {printable(str(path)): verdict.cause or verdict.summary for path in (*own, file.name)}
    return replace(sweep, members=[replace(e, cause=causes.get(e.name, e.cause)) for e in sweep.members])


def gather(target: Target, masker: Masker) -> Contents:
    job, diagnosis, usage, story, named = target.job, None, None, [], target
    if logs := _with_logs_only(target):
        screened = sendable(logs, masker)
        judged, diagnosis = diagnose(screened)
        job = job if job.kind == "file" else judged
        usage, story = usage_to_show(screened, diagnosis), story_of(logs)
        if files := own_files(logs):
            diagnosis.notes[:1] = [instead_note(logs, files)]
            logs = target = files
    troubles: list[str] = []
    runs = read_runs(target, mask=masker.mask, on_note=troubles.append if not logs else lambda text: None)
    if not logs and not any(run.series for run in runs):
        raise NotFound(
            next(iter(troubles), f"there is nothing to plot in {job.name}") + ": name a log or another file"
        )
    runs.sort(key=lambda run: [] if run.job is None else natural_key(run.name))
    sweep = None
    if len(runs) > 1:
        from stepwire.srun.comparison.sweep import sweep_of

        sweep = sweep_of([named], runs)
    survey = Survey(logs, diagnosis, masker)
    survey.remarks += troubles
    if sweep and job.kind == "file":
        sweep = _with_causes(sweep, survey, masker)
    return Contents(
        job=job, diagnosis=diagnosis, survey=survey, runs=runs, sweep=sweep, usage=usage, story=story
    )
