"""The sections on a sweep's members and on the curves."""

import math
from collections.abc import Iterator, Mapping, Sequence

from stepwire.schemas.text import clip, counted, printable
from stepwire.srun.progress.result import Member, RunCurves, Series, Sweep
from stepwire.srun.progress.scales import has_outlying_member, names_of, series_called, warnings_on
from stepwire.srun.report import charts
from stepwire.srun.report.markup import Html, items, tag

_PLOTS = 12
_CURVES = 36
_POINTS = 100_000
_ROWS = 1000
_SETTINGS = 12
_REMARKS = 30
_CELL_CHARACTERS = 60
_CAUSE_CHARACTERS = 200


def _number_cell(value: float | None, form: str = ".4g", *, is_ranked: bool = True) -> Html:
    key = value if is_ranked and value is not None and math.isfinite(value) else ""
    return tag("td.number", "" if value is None else f"{value:{form}}", data_key=key)


class Progress:
    def __init__(self, runs: Sequence[RunCurves], sweep: Sweep | None, left_out: list[str]) -> None:
        """Adds to `left_out`."""
        self._all, self._sweep, self._left_out = runs, sweep, left_out
        self._runs = [run for run in runs if run.series]
        if sweep and len(self._runs) > _CURVES:
            chosen = {each.name for each in self._notable(sweep, {r.name for r in self._runs}, _CURVES)}
            left_out.append(
                f"The curves of all but {_CURVES} of {len(self._runs)} runs: the best, and some failed."
            )
            self._runs = [run for run in self._runs if run.name in chosen]

    @staticmethod
    def _notable(sweep: Sweep, names: set[str], count: int) -> list[Member]:
        """A third of the places go to members that failed, and the rest to the best."""
        sign = -1 if sweep.higher_is_better else 1
        members = [each for each in sweep.members if each.name in names]
        members.sort(key=lambda each: math.inf if each.best is None else sign * each.best)
        failed = [each.name for each in members if each.cause][: count // 3]
        return sorted(members, key=lambda each: each.name not in failed)[:count]

    def table(self, anchors: Mapping[int, str]) -> Html:
        """`anchors` are those of the jobs' errors."""
        if not (sweep := self._sweep):
            return Html()
        settings, runs = sweep.settings[:_SETTINGS], {run.name: run for run in self._all}
        if rest := sweep.settings[_SETTINGS:]:
            self._left_out.append(f"What else differs between members: {clip(', '.join(rest), 200)}.")
        members = sweep.members
        if len(members) > _ROWS:
            self._left_out.append(f"{counted(len(members) - _ROWS, 'member')}: `stepwire metrics` lists all.")
            members = self._notable(sweep, {*runs}, _ROWS)
        numbers = {run.name: number for number, run in enumerate(self._runs)}
        rows = []
        for each in members:
            run, cause = runs[each.name], clip(printable(each.cause), _CAUSE_CHARACTERS)
            anchor = anchors.get(run.job) if run.job is not None else None
            swatch = charts.swatch(numbers[each.name]) if each.name in numbers else ""
            rows.append(
                [
                    tag("td", swatch, printable(each.name)),
                    *(tag("td", clip(each.settings.get(name, ""), _CELL_CHARACTERS)) for name in settings),
                    tag("td", each.state),
                    _number_cell(each.last),
                    _number_cell(each.best, is_ranked=not each.has_diverged),
                    _number_cell(each.best_at, ".10g"),
                    tag("td", str(run.job) if "_" in each.name and run.job is not None else ""),
                    tag("td.cause", tag("a", cause, href=f"#{anchor}") if anchor and cause else cause),
                ]
            )
        best_first = "descending" if sweep.higher_is_better else "ascending"
        values = [f"last {sweep.metric}", f"best {sweep.metric}"]
        headings = [
            tag(
                "th",
                tag("button", clip(name, _CELL_CHARACTERS), type="button"),
                data_first=best_first if name in values else None,
            )
            for name in ("run", *settings, "state", *values, "best at", "job id", "cause")
        ]
        used = [
            at
            for at in range(len(headings))
            if any(not row[at].endswith("></td>") or "</a>" in row[at] for row in rows)
        ]
        head, *body = (tag("tr", *(row[at] for at in used)) for row in (headings, *rows))
        table = tag("table.sortable", tag("thead", head), tag("tbody", *body))
        return tag("section", tag("h2", "Members"), tag("div.table", table, tabindex=0))

    def plots(self) -> Html:
        runs = self._runs
        losses = {run.loss for run in runs}
        series: dict[str, list[Series | None]] = {}
        for name in names_of(runs):
            own = [series_called(run, name, runs) for run in runs]
            if name != "epoch" and not (name in losses and any(own == each for each in series.values())):
                series[name] = own
        counts = {name: [each.count for each in own if each] for name, own in series.items()}
        # An array of jobs with one number each still has something to compare.
        single = {name for name, own in counts.items() if max(own) <= 1 < len(own)}
        names = [
            name
            for name, own in series.items()
            if (name in single and len({each.last for each in own if each}) > 1)
            or any(each and (each.is_curve or name in losses and each.count > 1) for each in own)
        ]
        if names[_PLOTS:]:
            self._left_out.append(f"Plots of {clip(', '.join(names[_PLOTS:]), 200)}.")
        names = names[:_PLOTS]
        remarks = [f"{run.name}: " * (len(self._all) > 1) + each for run in runs for each in run.remarks]
        remarks += dict.fromkeys(each for run in self._all for each in run.warnings)
        if remarks[_REMARKS:]:
            self._left_out.append(f"{counted(len(remarks) - _REMARKS, 'more remark')} on the curves.")
        if not names:
            return tag("section", tag("h2", "Progress"), items(remarks[:_REMARKS])) if remarks else Html()
        most_points = _POINTS // sum(len(counts[name]) for name in names)
        figures: list[Html] = []
        for name in names:
            if name in single:
                pairs = zip(runs, series[name], strict=True)
                figures.append(charts.bars(name, {run.name: each.last or 0 for run, each in pairs if each}))
            else:
                figures += self._figures(name, series[name], most_points)
        is_flattened = has_outlying_member([each.points for each in series[names[0]] if each])
        return tag(
            "section.progress",
            tag("h2", "Progress"),
            tag("p.faint", f"{len(runs)} of {len(self._all)} runs are plotted.")
            if len(runs) < len(self._all)
            else "",
            _controls(is_flattened) if {*names} - single else "",
            tag("div.plots", *figures),
            items(remarks[:_REMARKS]),
        )

    def _figures(self, name: str, series: list[Series | None], most_points: int) -> Iterator[Html]:
        """Members whose axes differ get a plot for each."""
        for axis in dict.fromkeys(each.axis for each in series if each):
            own = {number: each for number, each in enumerate(series) if each and each.axis == axis}
            lines = [
                charts.Line(
                    printable(self._runs[number].name) * (len(self._all) > 1),
                    number,
                    each.points,
                    each.not_finite,
                    each.borders,
                    is_guessed=any("guess" in text for text in each.warnings),
                )
                for number, each in own.items()
            ]
            names = [*dict.fromkeys(each.name for each in own.values())]
            warnings = warnings_on([self._runs[number] for number in own], names)
            sources = [f"From {each.source}" for each in own.values() if each.source and len(own) == 1]
            title = ", ".join(names) + ", steps per second" * (name == "rate")
            notes = [clip(each, 400) for each in (*warnings[:_REMARKS], *sources)]
            yield charts.plot(title, axis, lines, *notes, most_points=most_points, from_zero=name == "rate")


def _controls(ignores_outliers: bool) -> Html:
    checked = " checked" * ignores_outliers
    return Html(
        '<form class="controls" autocomplete="off" hidden>'
        '<label><input type="checkbox" name="log"> Log scale</label>'
        f'<label><input type="checkbox" name="outliers"{checked}> Ignore outliers</label>'
        '<label>Smoothing <input type="range" name="smoothing" min="0" max="0.99" step="0.01" value="0">'
        ' <output name="weight">0</output></label></form>'
    )
