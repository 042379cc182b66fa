"""How a job looks: its header, findings, panes and overview."""

import time

from rich.style import Style
from textual.strip import Strip

from stepwire.schemas.hostlist import compress
from stepwire.schemas.ids import BATCH, StepKey, rank_of
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import age_text, printable
from stepwire.srun.dashboard import theme
from stepwire.srun.dashboard.drawing import Words, fit, spread, strip
from stepwire.srun.dashboard.findings import Finding
from stepwire.srun.dashboard.job_model import PanePicture, Picture
from stepwire.srun.dashboard.journal import Place
from stepwire.srun.dashboard.layout import NAME_WIDTH, STATUS_WIDTH, Box
from stepwire.srun.dashboard.tiles import Tile
from stepwire.srun.dashboard.usage_drawing import gauge_strip

_THIN = tuple("╭╮╰╯─│")
_THICK = tuple("┏┓┗┛━┃")


def header(picture: Picture, width: int) -> Strip:
    job = picture.job
    what, name = f"job {job.display_id}", job.name
    state, started_ns, ended_ns = job.state, job.started_ns, job.ended_ns
    if picture.step:
        info, outcome = picture.step
        what, name, started_ns = f"step {info.key}", info.name, info.started_ns
        state, ended_ns = (outcome.state, outcome.ended_ns) if outcome else ("RUNNING", 0)
    left = strip(
        (" stepwire ", theme.BRAND),
        (f" {what} ", theme.STRONG),
        (f"{printable(name)[:NAME_WIDTH]}  ", None),
        (state, theme.state_style(state)),
        (
            f" {age_text(((ended_ns or time.time_ns()) - started_ns) / 1e9)}" if started_ns else "",
            theme.FAINT,
        ),
        (f"  attempt {picture.attempt}" if picture.attempt else "", theme.FAINT),
        (f"  {len(picture.steps)} steps" if len(picture.steps) > 1 else "", theme.FAINT),
    )
    if job.kind == "file":  # which has no id, state or times
        left = strip((" stepwire ", theme.BRAND), (f" {printable(job.name)}", theme.STRONG))
    counts = [(picture.healths[health], health, *look) for health, look in theme.HEALTH.items()]
    flow = (f" {picture.total.flow} ", theme.FAINT)
    right = strip(*((f" {mark} {n} {health} ", style) for n, health, mark, style in counts if n), flow)
    if left.cell_length + right.cell_length > width:
        right = strip(*((f" {mark} {n}", style) for n, _, mark, style in counts if n), (" ", None), flow)
    if left.cell_length + right.cell_length > width:
        right = right.crop(0, right.cell_length - len(flow[0]))
    return spread(fit(left, max(0, width - right.cell_length)), right, width)


def progress_row(words: list[str], remarks: list[str]) -> Strip:
    return strip((f" {' · '.join(words)}", theme.STRONG), *((f"  {text}", theme.WARNING) for text in remarks))


def mute_row(tiles: list[Tile]) -> Strip:
    words: list[Words] = [(" no output:", theme.FAINT)]
    for health, (mark, style) in theme.HEALTH.items():
        own = [tile for tile in tiles if tile.health == health]
        nodes = compress([tile.name for tile in own if tile.scope.stream is None])
        members = [each.scope for each in own if each.scope.step and each.scope.step.step != BATCH]
        tasks = {rank_of(each.stream, each.worker) for each in members if each.stream is not None}
        ranks = format_ranks(sorted(task for task in tasks if task is not None))
        if own:
            rest = "files" if members else "batch script"
            words.append((f"  {mark} {nodes or (f'rank {ranks}' if ranks else rest)} {health}", style))
    return strip(*words)


def finding_row(finding: Finding, more: int, width: int) -> Strip:
    mark, style = theme.HEALTH[finding.health]
    said = f"  │ {finding.last_line}" if finding.last_line else ""
    rest = strip((f" +{more} more (d) " if more else "", theme.FAINT))
    row = strip((f" {mark} {printable(finding.text)}", style), (said, theme.FAINT))
    return Strip.join([fit(row, width - rest.cell_length), rest])


def pane_rows(
    tile: Tile, pane: PanePicture | None, box: Box, selected: bool, hit: Place | None
) -> list[Strip]:
    mark, colour = theme.HEALTH[tile.health]
    edge = colour if tile.health in theme.TROUBLE else theme.ACCENT if selected else theme.FRAME
    top_left, top_right, bottom_left, bottom_right, level, upright = _THICK if selected else _THIN
    width, height = max(0, box.width - 2), max(0, box.height - 2)

    def border(first: str, left: Strip, right: Strip, last: str) -> Strip:
        if left.cell_length + right.cell_length > width:
            right = strip()
        left = fit(left, min(width, left.cell_length))
        line = level * (width - left.cell_length - right.cell_length)
        return Strip.join([strip((first, edge)), left, strip((line, edge)), right, strip((last, edge))])

    # Sizes and times are known by stream, which workers share.
    facts = strip((f" {tile.flow} · {tile.age} " if tile.scope.worker is None else "", theme.FAINT))
    status = strip((f"{mark} {tile.status} ", colour))
    name = strip((f" {tile.name}", theme.STRONG))
    name = fit(name, min(name.cell_length, max(8, width - status.cell_length - 1)))
    title = Strip.join([name, strip((" ", None)), status])
    crowded = title.cell_length + facts.cell_length > width
    notes: list[Words] = [(" failed first ", theme.BAD + Style(reverse=True))] if tile.failed_first else []
    if pane and (pane.reading or not pane.following):
        notes.append((" reading… " if pane.reading else " paused ", theme.WARNING))
    below = facts if crowded else strip()
    if pane and pane.gauge:
        room = width - strip(*notes).cell_length
        below = Strip.join([gauge_strip(pane.gauge, room - below.cell_length), below])
    side = strip((upright, edge))
    lines = [
        fit(row.strip, width).apply_style(theme.CHOSEN) if row.place[:-1] == hit else fit(row.strip, width)
        for row in (pane.rows[-height:] if pane and height else [])
    ]
    lines += [fit(strip(), width)] * (height - len(lines))
    return [
        border(top_left, title, facts, top_right),
        *(Strip.join([side, line, side]) for line in lines),
        border(bottom_left, strip(*notes), below, bottom_right),
    ][: box.height]


def cell(tile: Tile, width: int, name_width: int, selected: bool) -> Strip:
    """One node of the overview."""
    mark, colour = theme.HEALTH[tile.health]
    style = colour + Style(reverse=tile.health in theme.TROUBLE)
    if selected:
        style = colour + theme.SELECTED_CELL
    name = fit(
        strip((f"{mark} {tile.name}" if width >= name_width else mark, None)), min(width, name_width) - 1
    )
    status = f" {tile.status:<{STATUS_WIDTH - 1}}" if width > name_width else ""
    figures = f"{tile.flow:>12} {tile.age:>10}" if width > name_width + STATUS_WIDTH else ""
    return fit(Strip.join([name.apply_style(style), strip((status, colour), (figures, theme.FAINT))]), width)


def cancel_question(picture: Picture, step: StepKey | None) -> str:
    job = picture.job
    whole = f"all of array {job.id}" if job.array and job.array.job == job.id else f"job {job.display_id}"
    if step is None:
        return f"Cancel {whole}?  y yes · any other key no"
    return f"Cancel step {step}?  y yes · J {whole} · any other key no"
