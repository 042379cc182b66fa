"""The limits that a job will miss, for `why`, the watchdog and whoever waits for the job."""

import time
from collections.abc import Sequence

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import StepState
from stepwire.srun.foresight import log_times
from stepwire.srun.foresight.courses import Course, courses_in
from stepwire.srun.foresight.forecast import Forecast
from stepwire.srun.foresight.lines import Line, telling_lines
from stepwire.srun.foresight.log_times import LogTimes, Sightings
from stepwire.srun.foresight.memory_limit import lasting_growth, will_fill
from stepwire.srun.foresight.pace import pace_of
from stepwire.srun.foresight.time_limit import Allowance, Run, has_missed, has_missed_untimed, will_miss
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.logfiles.journals import FileJournals
from stepwire.srun.reading.targets import Target
from stepwire.srun.usage.history import read_usage

_STEPS = 4
_LATE_SECONDS = 90.0
"""Slurm looks at limits twice a minute, and then gives the tasks some time to end."""


def foresee(target: Target, sightings: Sightings | None = None) -> list[Forecast]:
    """What one running job will miss, the nearest first. Empty if nothing is sure to be missed.

    It looks at no process, and asks Slurm only through the listing that all of a user's commands share.
    A log file is read once for a target, so resolve it anew for each call. Lines without times have a rate
    only for a caller who passes the same `sightings` each time.
    """
    job = target.catalog.job(target.job.id)
    keys = target.steps() if job.state == "RUNNING" else []
    return foresee_steps(target.catalog, job, [target.catalog.state(key) for key in keys], sightings)


def foresee_steps(
    catalog: Catalog, job: Job, steps: Sequence[StepState], sightings: Sightings | None = None
) -> list[Forecast]:
    if job.state != "RUNNING":
        return []
    if files := files_of(catalog, job.id):
        if not job.finite_limit_seconds:
            return []
        runs, _, _ = _runs_in_files(catalog, job, steps, files, sightings)
        found = will_miss(runs, Allowance(job.finite_limit_seconds, job.used_seconds(time.time_ns())))
        return [found] if found else []
    running = _busiest([each for each in steps if not each.outcome])
    forecasts = [each for state in running for each in _foresee_step(catalog, job, state)]
    # Of steps that run side by side, the slowest decides.
    worst = {
        (each.resource, each.limit): each for each in sorted(forecasts, key=lambda each: each.needed or 0)
    }
    return sorted(worst.values(), key=lambda each: each.seconds_left)


def _foresee_step(catalog: Catalog, job: Job, state: StepState) -> list[Forecast]:
    key, limit = state.info.key, job.finite_limit_seconds
    reader = catalog.reader(key)
    growth = lasting_growth(read_usage(reader, state))
    if not (limit or state.info.time_limit_seconds or growth):
        return []
    writers, now_ns = telling_lines(reader), catalog.now_ns(key)
    runs = _runs_in(writers, key, now_ns, job.suspended_seconds)
    allowances = [Allowance(limit, job.used_seconds(now_ns)), _of_step(state, now_ns, runs)]
    forecasts = [will_miss(runs, each) for each in allowances]
    if growth:
        ends = [each.limit_seconds - each.used_seconds for each in allowances if each.limit_seconds]
        ends += sorted(each.seconds_left for each in runs)[-1:]
        forecasts.append(will_fill(str(key), growth, writers, now_ns, min(ends, default=None)))
    return [*filter(None, forecasts)]


def after_time_limit(catalog: Catalog, job: Job, steps: Sequence[StepState], end_ns: int) -> list[Forecast]:
    """What the steps would have needed, which a time limit ended at that moment."""
    limit = job.finite_limit_seconds
    if files := files_of(catalog, job.id):
        runs, untimed, times = _runs_in_files(catalog, job, steps, files, None)
        if run := max(runs, key=lambda each: each.seconds_left, default=None):
            used = _used_in_all(job, job.ended_ns) if job.ended_ns and job.started_ns else times.used_by(run)
            if job.kind == "file" and any(each.skipped_bytes for each in files.inputs):
                used = max(used, run.course.points[-1].done * run.pace.seconds)
            return [has_missed(run, Allowance(limit, used))]
        return [*filter(None, (has_missed_untimed(*each) for each in untimed))][-1:]
    used, forecasts = _used_in_all(job, end_ns), []
    suspended = job.suspended_seconds + max(0, job.used_seconds(end_ns) - used)
    ended = [each for each in steps if each.outcome and each.outcome.ended_ns >= end_ns - _LATE_SECONDS * 1e9]
    for state in _busiest(ended):
        key = state.info.key
        runs = _runs_in(telling_lines(catalog.reader(key)), key, end_ns, suspended)
        allowance = _of_step(state, end_ns, runs) if state.met_own_limit else Allowance(limit, used)
        forecasts += [has_missed(run, allowance) for run in runs]
    return sorted(forecasts, key=lambda each: each.needed or 0)[-1:]


def _used_in_all(job: Job, end_ns: int) -> float:
    """Of a job that has ended, Slurm no longer tells for how long it was suspended."""
    used, limit = job.used_seconds(end_ns), job.finite_limit_seconds
    return limit if limit and used > limit + _LATE_SECONDS else used


def _of_step(state: StepState, now_ns: int, runs: Sequence[Run]) -> Allowance:
    suspended = max((each.pace.suspended_seconds for each in runs), default=0)
    used = (now_ns - state.info.started_ns) / 1e9 - suspended
    return Allowance(state.info.time_limit_seconds, used, of_step=True)


def _busiest(steps: Sequence[StepState]) -> list[StepState]:
    """The script, and the oldest few of the steps that have written."""
    written = [each for each in steps if any(stream.size for stream in each.streams.values())]
    return sorted(written, key=lambda each: (each.info.key.step != BATCH, each.info.started_ns))[:_STEPS]


def _runs_in(
    writers: Sequence[Sequence[Line]], key: StepKey, now_ns: int, suspended_seconds: float
) -> list[Run]:
    """The counts in a step's journal that are on their way to a known total."""
    runs, now = [], now_ns / 1e9
    for lines in writers:
        for course in courses_in(lines, timed=True):
            if pace := pace_of(course.points, suspended_seconds):
                silent, age = now - course.heard_seconds, now - (course.points[-1].seconds or now)
                runs.append(Run(str(key), course, pace, max(0, silent), max(0, age)))
    return [each for each in runs if each.goes_on]


def _runs_in_files(
    catalog: Catalog, job: Job, steps: Sequence[StepState], files: FileJournals, sightings: Sightings | None
) -> tuple[list[Run], list[tuple[str, Course]], LogTimes]:
    """With the courses that have no pace."""
    writers = [
        (str(state.info.key), log_times.last_run(lines))
        for state in _busiest(steps)
        for lines in telling_lines(catalog.reader(state.info.key), of_file=True)
    ]
    times, runs, untimed = LogTimes([lines for _, lines in writers]), [], []
    changed = max(each.changed_ns for each in files.inputs) / 1e9
    whole = _used_in_all(job, job.ended_ns) if job.ended_ns and job.started_ns else times.seconds
    for step, lines in writers:
        own = []
        for course in courses_in(lines, timed=False):
            silent = max(0, time.time() - changed) if job.active else times.silence_after(course)
            if job.active and sightings is not None and course.points[-1].seconds is None:
                course = log_times.sighted(step, course, changed, sightings)
            if pace := log_times.pace_in_log(course, None if job.active else whole, job.suspended_seconds):
                own.append(Run(step, course, pace, silent, silent))
            else:
                untimed.append((step, course))
        runs += [each for each in own if each.goes_on and not log_times.is_left_behind(each, own)]
    return runs, untimed, times
