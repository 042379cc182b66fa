"""stepwire logs"""

import os
from functools import partial
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import is_number
from stepwire.schemas.text import printable
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.meter import meter
from stepwire.srun.options.values import parse_label_format
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.missing import instead_note, own_files
from stepwire.srun.reading.piped import piped_log
from stepwire.srun.reading.selection import Selection, select
from stepwire.srun.reading.targets import Attempt, Target, resolve
from stepwire.srun.views.completion import complete_target
from stepwire.srun.views.labelling import Style
from stepwire.srun.views.printing import print_frames

_LINES = click.IntRange(0, 10_000)


def _attempt(context: click.Context, option: click.Parameter, text: str | None) -> Attempt:
    if text is None or text == "all":
        return "all" if text else None
    if not is_number(text):
        raise click.BadParameter("give a number, counting from 0, or all.")
    return int(text)


class _Flags(Struct, frozen=True):
    target: tuple[str, ...]
    follow: bool
    tail: int | None
    since: str | None
    task: tuple[str, ...]
    rank: tuple[str, ...]
    node: tuple[str, ...]
    stream: tuple[str, ...]
    attempt: Attempt
    every_job: bool
    grep: str | None
    after: int | None
    before: int | None
    around: int | None
    label: bool | None
    label_format: str | None
    timestamps: bool
    color: str
    clean: bool | None
    fold: bool
    fold_similar: bool
    errors: bool
    as_json: bool
    cursor: str | None
    backend: str | None

    @property
    def folds(self) -> bool:
        return self.fold or self.fold_similar

    @property
    def reshapes(self) -> bool:
        return self.folds or self.as_json

    @property
    def with_context(self) -> bool:
        return (self.after, self.before, self.around) != (None, None, None)


def _refuse_conflicts(flags: _Flags) -> None:
    if flags.errors and (flags.reshapes or flags.clean or flags.follow or flags.grep is not None):
        raise UsageError(
            "--errors makes a list of its own: leave out --fold, --json, --clean, --follow and --grep"
        )
    if flags.folds and flags.as_json:
        raise UsageError("--fold and --json cannot be combined: choose one")
    if flags.cursor is not None and not flags.as_json:
        raise UsageError("--cursor goes on with the output of --json: add --json")
    if flags.with_context and (flags.grep is None or flags.reshapes or flags.clean):
        raise UsageError("-A, -B and -C need --grep, and do not go with --fold, --json or --clean")
    of_one_job = flags.target or flags.follow or flags.folds or flags.errors or flags.cursor is not None
    if flags.every_job and (of_one_job or flags.attempt not in (None, "all")):
        raise UsageError(
            "--all reads all jobs: give no job, --follow, --fold, --errors, --cursor or --attempt"
        )


def _style(flags: _Flags) -> Style:
    clean, searches = flags.clean, flags.grep is not None
    if clean is None:
        clean = (
            os.isatty(1)
            and (flags.tail is not None or searches)
            and not (flags.reshapes or flags.with_context)
        )
    return Style(
        label=True if flags.every_job and flags.label is None and not flags.label_format else flags.label,
        among_jobs=flags.every_job,
        label_format=flags.label_format and parse_label_format(flags.label_format),
        timestamps=flags.timestamps,
        colour=flags.color,
        clean=clean,
        errors_on_stdout=flags.reshapes or searches or bool(flags.stream),
    )


def _show(flags: _Flags, style: Style, found: Target, selection: Selection) -> None:
    is_quiet = flags.grep is not None or flags.errors or not os.isatty(1)
    with meter.allowed(is_quiet and not flags.follow):
        _print(flags, style, found, replace(selection, needs_offsets=flags.as_json))


def _print(flags: _Flags, style: Style, found: Target, selection: Selection) -> None:
    if flags.errors:
        from stepwire.srun.views.errors import print_errors

        if not (print_errors(found, selection) or flags.every_job):
            click.echo("stepwire: no line is known as an error: `stepwire why` says how it went", err=True)
        return
    if (style.clean or flags.grep is None) and not flags.reshapes:
        print_frames(Following(found, selection, follow=flags.follow), style)
        return
    from stepwire.srun.reading.output import Reading
    from stepwire.srun.views import listing
    from stepwire.srun.views.clean_lines import CleanReading
    from stepwire.srun.views.context import Context

    if flags.with_context and selection.pattern:
        lines = [(flags.around or 0) if each is None else each for each in (flags.before, flags.after)]
        reading = Reading(found, replace(selection, pattern=None), follow=flags.follow, cursors=False)
        reading.waits_for_line_ends = True
        listing.print_lines(reading, style, Context(selection.pattern, *lines))
        return
    kind = CleanReading if style.clean else Reading
    reading = kind(found, selection, follow=flags.follow, cursor=flags.cursor, cursors=flags.as_json)
    if flags.as_json:
        listing.print_json(reading)
    elif flags.folds:
        listing.print_folded(reading, style, flags.fold_similar)
    else:
        listing.print_lines(reading, style)


@click.command()
@click.argument("target", metavar="[JOB[.STEP] | FILE...]", nargs=-1, shell_complete=complete_target)
@click.option("-f", "--follow", is_flag=True, help="Go on until the step or the job has ended.")
@click.option("-n", "--tail", type=click.IntRange(min=0), metavar="N", help="The last N lines of each task.")
@click.option("--since", metavar="WHEN", help="From 30s or 1h30m ago, or from a time such as 14:05.")
@click.option("--task", multiple=True, metavar="TASKS", help="Only these tasks, such as 0,2-3.")
@click.option(
    "--rank", multiple=True, metavar="RANKS", help="Only these tasks, or these workers of torchrun."
)
@click.option("--node", multiple=True, metavar="NODES", help="Only these nodes, such as n[1-4].")
@click.option("--stream", multiple=True, metavar="STREAMS", help="Only these of stdout, stderr and file.")
@click.option("--attempt", metavar="N|all", callback=_attempt, help="Of a requeued job; 0 is the first.")
@click.option("--all", "every_job", is_flag=True, help="Of all jobs, oldest first. Try --since 7d --grep X.")
@click.option("--grep", metavar="REGEX", help="Only lines that match. (?i) in front ignores case.")
@click.option("-A", "--after-context", "after", type=_LINES, metavar="N", help="And N lines after a match.")
@click.option("-B", "--before-context", "before", type=_LINES, metavar="N", help="And N lines before it.")
@click.option("-C", "--context", "around", type=_LINES, metavar="N", help="Both. They count within a stream.")
@click.option(
    "-l",
    "--label/--no-label",
    default=None,
    help="Put the task before each line. Default: node and task on a terminal, nothing in a pipe.",
)
@click.option("--label-format", metavar="FORMAT", help="Made of {step}, {task}, {rank}, {node} and {time}.")
@click.option("-t", "--timestamps", is_flag=True, help="Show when each line was written.")
@click.option(
    "--color", type=click.Choice(["auto", "always", "never"]), default="auto", help="Colour by node."
)
@click.option(
    "--clean/--no-clean",
    default=None,
    help="Drop colours, and give a bar's last state. Default: on a terminal, with --tail or --grep.",
)
@click.option("--fold", is_flag=True, help="Print equal lines once, with their tasks.")
@click.option("--fold-similar", is_flag=True, help="Also if they differ in the writer's rank, host or clock.")
@click.option("--errors", is_flag=True, help="Print each distinct error once, with its ranks.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each line or event.")
@click.option("--cursor", help="Go on behind the --json object that had this cursor.")
@backend_option
def logs(**given: Any) -> None:
    """Print the output of a step or a job, during or after it.

    JOB is an id, an array task such as 7_3, or a name. Without it, the latest job is shown.
    FILE is any log file, or - for standard input. A pipe needs no name.
    """
    _refuse_conflicts(flags := _Flags(**given))
    filters = {name: given[name] or None for name in ("task", "rank", "node", "stream")}
    selection, style = select(**filters, tail=flags.tail, since=flags.since, grep=flags.grep), _style(flags)
    if flags.every_job:
        from stepwire.srun.reading.overview import read_all_jobs

        read_all_jobs(flags.backend, selection, partial(_show, flags, style))
        return
    found = resolve(flags.target or piped_log(), flags.backend, attempt=flags.attempt, to_come=flags.follow)
    if found.job.state == "PENDING" and not (found.whole_array or flags.as_json):
        reason = printable(found.current().reason)
        click.echo(
            f"stepwire: job {found.job.display_id} is queued" + (f" ({reason})" if reason else ""), err=True
        )
    labels = flags.timestamps or flags.as_json or flags.label or flags.label_format
    needs_journal = any(filters.values()) or flags.since or labels or (flags.follow and found.job.active)
    if not needs_journal and (files := own_files(found)):
        click.echo(f"stepwire: {instead_note(found, files)}", err=True)
        found, flags = files, replace(flags, follow=False)
    _show(flags, style, found, selection)
