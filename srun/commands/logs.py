"""stepwire logs"""

import os

import click

from stepwire.schemas.errors import UsageError
from stepwire.schemas.text import printable
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.options import parse_label_format
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.selection import select
from stepwire.srun.reading.targets import resolve
from stepwire.srun.views.completion import complete_target
from stepwire.srun.views.labelling import Style
from stepwire.srun.views.printing import print_frames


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
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Of a requeued job; 0 is the first.")
@click.option("--grep", metavar="REGEX", help="Only lines that match. (?i) in front ignores case.")
@click.option(
    "-l",
    "--label/--no-label",
    default=None,
    help="Put the task before each line. Default: node and task on a terminal, nothing in a pipe.",
)
@click.option("--label-format", metavar="FORMAT", help="A label made of {task}, {rank}, {node} and {time}.")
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
def logs(
    target: tuple[str, ...],
    follow: bool,
    tail: int | None,
    since: str | None,
    task: tuple[str, ...],
    rank: tuple[str, ...],
    node: tuple[str, ...],
    stream: tuple[str, ...],
    attempt: int | None,
    grep: str | None,
    label: bool | None,
    label_format: str | None,
    timestamps: bool,
    color: str,
    clean: bool | None,
    fold: bool,
    fold_similar: bool,
    errors: bool,
    as_json: bool,
    cursor: str | None,
    backend: str | None,
) -> None:
    """Print the output of a step or a job, during or after it.

    JOB is an id, an array task such as 7_3, or a name. Without it, the latest job is shown.
    FILE is any log file, or - for a pipe.
    """
    fold = fold or fold_similar
    if errors and (fold or as_json or clean or follow or grep is not None):
        raise UsageError(
            "--errors makes a list of its own: leave out --fold, --json, --clean, --follow and --grep"
        )
    if fold and as_json:
        raise UsageError("--fold and --json cannot be combined: choose one")
    if cursor is not None and not as_json:
        raise UsageError("--cursor goes on with the output of --json: add --json")
    selection = select(
        task=task or None,
        rank=rank or None,
        node=node or None,
        stream=stream or None,
        tail=tail,
        since=since,
        grep=grep,
    )
    by_line = fold or as_json or grep is not None
    if clean and (fold or as_json):
        raise UsageError("--clean cannot be combined with --fold or --json: choose one")
    if clean is None:
        clean = os.isatty(1) and (tail is not None or grep is not None) and not (fold or as_json)
    style = Style(
        label=label,
        label_format=label_format and parse_label_format(label_format),
        timestamps=timestamps,
        colour=color,
        clean=clean,
        errors_on_stdout=by_line or bool(stream),
    )
    found = resolve(target, backend, attempt=attempt, to_come=follow)
    if found.job.state == "PENDING" and not (found.whole_array or as_json):
        reason = printable(found.current().reason)
        click.echo(
            f"stepwire: job {found.job.display_id} is queued" + (f" ({reason})" if reason else ""), err=True
        )
    if errors:
        from stepwire.srun.views.errors import print_errors

        print_errors(found, selection)
        return
    if clean or not by_line:
        print_frames(Following(found, selection, follow=follow), style)
        return
    from stepwire.srun.reading.output import Reading
    from stepwire.srun.views import listing

    reading = Reading(found, selection, follow=follow, cursor=cursor, cursors=as_json)
    if as_json:
        listing.print_json(reading)
    elif fold:
        listing.print_folded(reading, style, fold_similar)
    else:
        listing.print_lines(reading, style)
