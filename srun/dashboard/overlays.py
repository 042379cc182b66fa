"""What covers the panes for a while: the verdict, the stacks and the plots."""

import textwrap

from rich.style import Style
from textual.strip import Strip

from stepwire.schemas.text import printable
from stepwire.srun.dashboard import theme
from stepwire.srun.dashboard.drawing import strip
from stepwire.srun.dashboard.insight import Insight
from stepwire.srun.diagnosis.read.stacks import in_library, is_bystander, short_frame
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.diagnosis.render.screen import headline_of
from stepwire.srun.progress.plot import draw

ALARMS = ("error", "killed", "hang", "diverged", "straggler")
_GROUPS = 64


def wrapped(text: str, style: Style | None, width: int, indent: int = 1) -> list[Strip]:
    lines = textwrap.wrap(printable(text), max(1, width - indent - 1))
    return [strip((" " * indent + line, style)) for line in lines]


def help_rows(keys: list[tuple[str, str]]) -> list[Strip]:
    return [strip((f"{names:>21}  ", theme.ACCENT), (meaning, None)) for names, meaning in keys]


def _notes(diagnosis: Diagnosis, width: int) -> list[Strip]:
    return [row for note in diagnosis.notes for row in wrapped(note, theme.WARNING, width)]


def verdict_rows(diagnosis: Diagnosis, width: int) -> list[Strip]:
    verdict = diagnosis.verdict
    rows = wrapped(
        verdict.summary, theme.REMARKS["failure"] if verdict.kind in ALARMS else theme.STRONG, width
    )
    rows += [row for line in verdict.details for row in wrapped(line, None, width, 3)]
    rows += [*_notes(diagnosis, width), strip()]
    for group in diagnosis.groups[:_GROUPS]:
        rows += wrapped(headline_of(group, diagnosis), theme.ACCENT, width)
        rows += [row for line in group.lines for row in wrapped(f"│ {line}", theme.FAINT, width, 3)]
    return [*rows, strip()]


def stack_rows(diagnosis: Diagnosis, width: int) -> list[Strip]:
    rows = _notes(diagnosis, width)
    for group in diagnosis.groups[:_GROUPS]:
        stacks = dict.fromkeys(tuple(each) for each in group.stacks if each and not is_bystander(each))
        rows += wrapped(headline_of(group, diagnosis), theme.ACCENT, width) if stacks else []
        for stack in stacks:
            rows += [
                strip((f"   {short_frame(frame)}", theme.FAINT if in_library(frame) else theme.STRONG))
                for frame in stack
            ]
            rows.append(strip())
    return rows or wrapped(
        "There are no stacks: no task runs, and the watchdog saved none.", theme.FAINT, width
    )


def plot_rows(insight: Insight, width: int, height: int) -> list[Strip]:
    rows: list[Strip] = []
    for name, chart in insight.charts.items():
        rows.append(strip((f" {name}", theme.STRONG)))
        for line in draw(chart, width - 1, (height - len(insight.remarks)) // len(insight.charts) - 1):
            pieces = ((text, theme.FAINT if curve is None else theme.GOOD) for text, curve in line)
            rows.append(strip(*pieces).simplify())
    rows += [strip((f" {remark}", theme.WARNING)) for remark in insight.remarks]
    return rows or wrapped("The output has nothing to plot, such as a bar or loss=0.41.", theme.FAINT, width)
