"""stepwire jobs"""

import fnmatch
import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime, timezone
from typing import get_args

import click
import msgspec

from stepwire.daemons.store.retention import REMOVAL_MARK
from stepwire.schemas.errors import UsageError
from stepwire.schemas.hostlist import compress
from stepwire.schemas.jobs import Job, JobState
from stepwire.schemas.parsing import quoted
from stepwire.schemas.text import clip, counted, printable
from stepwire.schemas.times import format_duration, format_moment
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.diagnosis.remembered import Cause, causes_of
from stepwire.srun.reading.arrays import as_one, indexes_text
from stepwire.srun.reading.overview import all_jobs
from stepwire.srun.reading.selection import parse_since
from stepwire.srun.reading.targets import Target
from stepwire.srun.story.attempts import Attempt, story_lines, story_of

_HEADER = ("ID", "NAME", "STATE", "EXIT", "SUBMITTED", "ELAPSED", "NODES", "NOTE", "CAUSE")
_WIDEST_CELL = 40
_STORY_LINES = 5
_STORY_SECONDS = 5.0
_SPARED = ("NODES", "EXIT", "ELAPSED")
"""On a narrow terminal, in this order."""


def _states(texts: tuple[str, ...]) -> set[str]:
    states = {word.upper() for text in texts for word in text.split(",")}
    for state in states.difference(get_args(JobState)):
        raise UsageError(f"there is no state {quoted(state)}: choose among {', '.join(get_args(JobState))}")
    return states


def _by_state(members: list[Job]) -> dict[str, list[Job]]:
    alike = defaultdict(list)
    for member in members:
        alike[member.state].append(member)
    return alike


def _time(time_ns: int) -> str | None:
    moment = datetime.fromtimestamp(time_ns // 10**9, timezone.utc)
    return moment.strftime("%Y-%m-%dT%H:%M:%SZ") if time_ns else None


def _lost_steps(target: Target, members: list[Job]) -> bool:
    names = (target.catalog.files.names(str(each.id)) for each in members if each.started_ns)
    return any(name.startswith(REMOVAL_MARK) for own in names for name in own)


def _as_data(target: Target, members: list[Job], cause: Cause | None) -> dict[str, object]:
    job = as_one(members)
    paths = {"work_dir": job.work_dir, "stdout": job.stdout, "stderr": job.stderr}
    return {
        "id": job.array.job if job.array else job.id,
        "name": job.name,
        "state": job.state,
        "reason": job.reason or None,
        "cause": cause.cause or None if cause else None,
        "fault": cause.fault if cause else None,
        "backend": target.backend.name,
        "exit_code": job.exit.code if job.known_exit else None,
        "signal": job.exit.signal if job.known_exit else None,
        "submitted": _time(job.submitted_ns),
        "started": _time(job.started_ns),
        "ended": _time(job.ended_ns),
        "time_limit_seconds": job.time_limit_seconds,
        "requeues": max(each.attempt for each in members),
        "steps_removed": _lost_steps(target, members),
        "nodes": job.nodes,
        **{name: os.fsdecode(path) or None for name, path in paths.items()},
        "array": job.array and {state: indexes_text(alike) for state, alike in _by_state(members).items()},
    }


def _row(target: Target, members: list[Job], cause: Cause | None) -> list[str]:
    job = as_one(members)
    name, note = str(job.id), "" if job.reason == "NonZeroExitCode" else job.reason
    if job.attempt:
        note = ", ".join(filter(None, [counted(job.attempt, "requeue"), note]))
    if job.array:
        name = f"{job.array.job}_[{indexes_text(members)}]"
        note = ", ".join(f"{len(alike)} {state.lower()}" for state, alike in _by_state(members).items())
    if _lost_steps(target, members):
        note = ", ".join(filter(None, [note, "steps removed"]))
    ended_ns = time.time_ns() if job.active else job.ended_ns
    return [
        name,
        job.name,
        job.state,
        f"{job.exit.code}:{job.exit.signal}" if job.known_exit else "-",
        format_moment(job.submitted_ns, "-"),
        format_duration((ended_ns - job.started_ns) / 1e9) if job.started_ns and ended_ns else "-",
        compress(job.nodes) or "-",
        note,
        cause.summary if cause else "",
    ]


def _lines(columns: Collection[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]


def _print_table(rows: list[list[str]], stories: list[list[Attempt]]) -> None:
    table = [_HEADER, *([printable(cell) for cell in row] for row in rows)]
    columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    shown = dict(zip(_HEADER, map(list, zip(*table, strict=True)), strict=True))
    for name in _HEADER[:-2]:
        shown[name] = [clip(cell, _WIDEST_CELL) for cell in shown[name]]
    if not any(shown["CAUSE"][1:]):
        del shown["CAUSE"]
    for spared in _SPARED:
        if max(map(len, _lines(shown.values()))) > columns:
            del shown[spared]
    for line, story in zip(_lines(shown.values()), [[], *stories], strict=True):
        for each in [line, *(f"  {told}" for told in story_lines(story, _STORY_LINES))]:
            click.echo(clip(each, columns))


@click.command()
@click.option("--state", multiple=True, metavar="STATES", help="Only these, such as failed,timeout.")
@click.option("--name", metavar="PATTERN", help="Only jobs with this name. * stands for any text.")
@click.option("--since", metavar="WHEN", help="Only jobs that had not ended 7d ago, or by 2030-01-31.")
@click.option("--until", metavar="WHEN", help="Only jobs that had been submitted by then.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each job or array.")
@backend_option
def jobs(
    state: tuple[str, ...],
    name: str | None,
    since: str | None,
    until: str | None,
    as_json: bool,
    backend: str | None,
) -> None:
    """List the jobs that are kept, queued or running, oldest first.

    An array has one row, which is shown if any of its tasks is in a state that you ask for.
    The attempts of a job that was requeued are listed below it.
    """
    states, now_ns = _states(state), time.time_ns()
    until_ns = None if until is None else parse_since(until, now_ns)
    listed = [
        (target, members)
        for target, members in all_jobs(backend, 0 if since is None else parse_since(since, now_ns))
        if not states or any(each.state in states for each in members)
        if name is None or target.job.name == name or fnmatch.fnmatchcase(target.job.name, name)
        if until_ns is None or target.job.submitted_ns <= until_ns
    ]
    causes, unread = causes_of(listed)
    rows = [(*job, cause) for job, cause in zip(listed, causes, strict=True)]
    deadline = time.monotonic() + _STORY_SECONDS
    stories = [story_of(target, members, deadline) for target, members in reversed(listed)][::-1]
    if as_json:
        for row, story in zip(rows, stories, strict=True):
            click.echo(json.dumps(_as_data(*row) | {"story": msgspec.to_builtins(story)}))
    else:
        _print_table([_row(*row) for row in rows], stories)
    if unread:
        click.echo(
            f"stepwire: the causes of {counted(unread, 'older job')} are not read yet: ask again", err=True
        )
