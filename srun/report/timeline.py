"""The timeline. Only shapes are SVG, so that text keeps its size on a phone."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection

from stepwire.schemas.text import age_text, counted, size_text
from stepwire.srun.report.logs import SLOTS, Log, runs_in
from stepwire.srun.report.markup import Html, tag
from stepwire.srun.report.survey import Survey

_LANES = 64
_SEPARATE_LANES = 24
_SILENT_SHARE = 0.1
_SILENT_SECONDS = 5
_LEGEND = {
    "wrote": "output",
    "silent": "a silence",
    "erred": "an error line",
    "exit.good": "exit 0",
    "exit.bad": "another exit",
    "saved": "stacks saved",
}


def box(kind: str, left: float, right: float, title: str = "", inset: int = 2) -> Html:
    content = [tag("title", title)] if title else []
    width = f"{max(0, right - left):.2f}"
    return tag(f"rect.{kind}", *content, x=f"{left:.2f}", width=width, y=inset, height=16 - 2 * inset)


def _lane(survey: Survey, logs: list[Log]) -> Html:
    slots, errors, (left, right) = 0, 0, logs[0].span
    for log in logs:
        slots, errors = slots | log.slots, errors | log.text.error_slots
    is_timed = logs[0].key in survey.states
    slot_seconds = (survey.ended_ns - survey.started_ns) / 1e9 / SLOTS
    shapes = [box("alive", left, right, inset=6)]
    is_script = logs[0].role == "script" and len(survey.states) > len(survey.jobs)
    only_waits = is_script or logs[0].role in ("launcher", "rest")
    for pause in () if only_waits else re.finditer("(?<=1)0+", f"{slots:0{SLOTS}b}"[::-1]):
        length = min(right, pause.end()) - pause.start()
        seconds = length * slot_seconds
        if length >= SLOTS * _SILENT_SHARE and (seconds >= _SILENT_SECONDS or not is_timed):
            title = f"silent for about {age_text(seconds)}" if is_timed else "only others wrote here"
            shapes.append(box("silent", pause.start(), pause.start() + length, title))
    shapes += [box("wrote", *run) for run in runs_in(slots)]
    shapes += [box("erred", *run, "an error line", 0) for run in runs_in(errors)]
    for time_ns, text in survey.marks[:8] if is_timed else ():
        if left <= (at := survey.slot(time_ns)) <= right:
            shapes.append(box("saved", at - 0.2, at + 0.2, text, 0))
    words, tone = logs[0].ending
    if logs[0].exit:
        last = max(math.ceil(right), slots.bit_length(), 1)  # so that no output shows after it
        shapes.append(box(f"exit.{tone}", last - 1, last, words, 0))
    return tag(
        "svg", *shapes, viewBox=f"0 0 {SLOTS} 16", preserveAspectRatio="none", role="img", aria_label=words
    )


def _lanes(logs: list[Log], blamed: Collection[Log]) -> list[list[Log]]:
    """A lane for each log. Of many, those that wrote and ended at about the same times share one."""
    if len(logs) <= _SEPARATE_LANES:
        return [[log] for log in logs]
    for grain in (1, 4, 12, 40):
        alike: dict[object, list[Log]] = defaultdict(list)
        for log in logs:
            wrote = tuple(bool(log.slots >> at & (1 << grain) - 1) for at in range(0, SLOTS, grain))
            has_errors, end = bool(log.text.error_slots), log.span[1] // grain
            alike[log.key.step, log.role, log in blamed, log.ending, end, wrote, has_errors].append(log)
        if len(alike) <= _SEPARATE_LANES:
            break
    return sorted(alike.values(), key=lambda own: (own[0] not in blamed, own[0].ending[1] != "bad", len(own)))


def _scale(survey: Survey) -> Html:
    first, last = survey.started_ns / 1e9, survey.ended_ns / 1e9
    form = "%H:%M:%S" if last - first < 86400 else "%d %b %H:%M"
    start, middle, end = (time.strftime(form, time.localtime(t)) for t in (first, (first + last) / 2, last))
    if not survey.states:
        start, middle, end = "first line", "in the file's order", "last line"
        if len(survey.files.sizes) > 1:
            middle, end = "in each file's order", size_text(max(survey.files.sizes.values()))
    return tag("div.scale", tag("span", start), tag("span.middle", middle), tag("span", end))


def section(survey: Survey, name: Callable[[list[Log]], str], left_out: list[str]) -> Html:
    """Adds to `left_out`."""
    if survey.files.sizes:
        left_out.append("Times: a log file does not say when its lines were written.")
    blamed = survey.logs.blamed()
    # Times and places in a file have no common scale.
    lanes = _lanes([log for log in survey.logs if log.key in survey.states or not survey.states], blamed)
    if len(lanes) > _LANES:
        left_out.append(f"{counted(len(lanes) - _LANES, 'row')} of the timeline.")
    cells = []
    for lane in lanes[:_LANES]:
        words, tone = lane[0].ending
        cells += [
            tag("div.blamed" if lane[0] in blamed else "div", name(lane)),
            _lane(survey, lane),
            tag(f"div.end.{tone}", words),
        ]
    drawn = "".join(cells)
    keys = (
        tag("span", tag(f"i.{kind}"), text)
        for kind, text in _LEGEND.items()
        if f'class="{kind.replace(".", " ")}"' in drawn
    )
    grid = tag("div.lanes", *cells, tag("div"), _scale(survey))
    return tag("section", tag("h2", "Timeline"), grid, tag("p.legend", *keys)) if lanes else Html()
