"""stepwire usage"""

import shutil

import click
import msgspec

from stepwire.schemas.text import counted
from stepwire.srun.api import usage as api
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.usage.types import Usage
from stepwire.srun.views.colours import wants_colour
from stepwire.srun.views.completion import complete_target
from stepwire.srun.views.plots import legend, plot_lines
from stepwire.srun.views.usage import aligned, charts, gpu_table, rank_table, totals

_PLOT_ROWS = 9
_FINDINGS = 8


@click.command()
@click.argument("target", metavar="[JOB[.STEP]]", required=False, shell_complete=complete_target)
@click.option("--json", "as_json", is_flag=True, help="Every rank and every sample, for programs.")
@click.option("--attempt", type=click.IntRange(min=0), metavar="N", help="Of a requeued job; 0 is the first.")
@backend_option
def usage(target: str | None, as_json: bool, attempt: int | None, backend: str | None) -> None:
    """Show the memory, CPU and GPU use of each rank, and what to ask for next time.

    A job that ran without Stepwire is read from sacct. Default: the latest job.
    """
    found = api.usage(target, attempt=attempt, backend=backend)
    click.echo(msgspec.json.encode(found).decode() if as_json else "\n".join(_lines(found)))


def _lines(found: Usage) -> list[str]:
    lines = [f"job {found.job}: {found.state}"]
    for table, count, noun in (
        (rank_table(found), len(found.ranks), "rank"),
        (gpu_table(found), len(found.gpus), "GPU"),
    ):
        if count:
            rest = count + 1 - len(table)
            lines += ["", *aligned(table), *[f"and {counted(rest, f'more {noun}')}: see --json"] * bool(rest)]
    columns, coloured = min(120, shutil.get_terminal_size((100, 32)).columns), wants_colour(1, "auto")
    for title, names, chart in charts(found):
        keys = "  ".join(legend(name, number, coloured) for number, name in enumerate(names))
        lines += ["", f"{title}   {keys}", *plot_lines(chart, columns - 1, _PLOT_ROWS, coloured)]
    lines += ["", *aligned(totals(found))] if found.ranks else []
    for word, texts in (("found", found.findings), ("note", found.notes)):
        more = [f"and {len(texts) - _FINDINGS} more: see --json"] * (len(texts) > _FINDINGS)
        lines += [f"{word}: {text}" for text in (*texts[:_FINDINGS], *more)]
    return lines + [f"next time: {' '.join(found.advice)}"] * bool(found.advice)
