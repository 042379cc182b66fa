"""The section on usage: use against request, findings, flags, charts and tables."""

from stepwire.schemas.errors import UsageError
from stepwire.schemas.text import clip, counted
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.reading.targets import Target
from stepwire.srun.report.charts import Line, plot
from stepwire.srun.report.markup import Html, tag
from stepwire.srun.usage.jobs import usage_of
from stepwire.srun.usage.types import Usage
from stepwire.srun.views.usage import Table, charts, gpu_table, rank_table, totals

_REMARKS = 12
_REMARK_CHARACTERS = 600


def usage_to_show(target: Target, diagnosis: Diagnosis) -> Usage | None:
    """None for log files."""
    job = target.job
    if job.kind == "file":
        return None
    try:
        usage = usage_of(target)
    except UsageError as error:
        return Usage(job=job.display_id, state=job.state, notes=[str(error)])
    usage.advice += [each for each in diagnosis.verdict.advice if each.startswith("--time=")][:1]
    return usage


def _table(table: Table) -> Html:
    headings, *rows = table
    lines = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div.table", tag("table", tag("tr", *(tag("th", cell) for cell in headings)), *lines))


def section(usage: Usage, left_out: list[str]) -> Html:
    """Adds to `left_out`."""
    notes = [tag("p.faint", clip(f"Note: {text}", _REMARK_CHARACTERS)) for text in usage.notes[:_REMARKS]]
    if not usage.ranks:
        left_out += [clip(f"Usage: {text}.", _REMARK_CHARACTERS) for text in usage.notes[:1]]
        return Html()
    if rest := len(usage.findings[_REMARKS:]) + len(usage.notes[_REMARKS:]):
        left_out.append(f"{counted(rest, 'more remark')} on usage.")
    tables = []
    for table, count, noun in (
        (rank_table(usage), len(usage.ranks), "rank"),
        (gpu_table(usage), len(usage.gpus), "GPU"),
    ):
        tables += [_table(table)] if count else []
        if count >= len(table) > 0:
            rest_text = counted(count + 1 - len(table), f"more {noun}")
            left_out.append(f"The usage of {rest_text}: `stepwire usage --json` has all.")
    plots = [
        plot(title, chart.x_name, [*map(Line, names, range(len(names)), chart.curves)], from_zero=True)
        for title, names, chart in charts(usage)
    ]
    return tag(
        "section.usage",
        tag("h2", "Usage"),
        tag("dl.facts", *(tag("div", tag("dt", name), tag("dd", text)) for name, text in totals(usage))),
        tag("ul", *(tag("li", clip(text, _REMARK_CHARACTERS)) for text in usage.findings[:_REMARKS])),
        *([tag("p", "Next time: ", tag("code", " ".join(usage.advice)))] if usage.advice else []),
        *tables,
        tag("div.plots", *plots),
        *notes,
    )
