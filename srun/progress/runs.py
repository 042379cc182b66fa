"""From a target to the curves of its runs."""

import math
from collections.abc import Callable

from stepwire.srun.progress.following import samples_of
from stepwire.srun.progress.numbers import is_loss
from stepwire.srun.progress.plot import Chart
from stepwire.srun.progress.result import RunCurves, Series
from stepwire.srun.progress.series import RunProgress
from stepwire.srun.reading.following import Following
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.targets import Target


def read_runs(
    target: Target,
    selection: Selection | None = None,
    *,
    mask: Callable[[bytes], bytes] = bytes,
    on_note: Callable[[str], None] = lambda text: None,
    on_read: Callable[[int], None] = lambda size_bytes: None,
) -> list[RunCurves]:
    """One for each member of an array and each file, in a pass of its own. Log files must be unread.

    `on_note` is told what is missing from the output, and `on_read` the size of each piece that is read.
    """
    following = Following(target, selection or Selection(), follow=False)
    runs: dict[int, RunProgress] = {}
    for sample in samples_of(following, on_note, mask):
        on_read(0)
        runs.setdefault(sample.key.job, RunProgress()).add(sample)

    def series(name: str, run: RunProgress) -> Series:
        chart = Chart.of(name, [run.series(name)])
        return Series(
            name=name,
            axis="step" if chart.x_name == "step" else "sample",
            points=[each for each in chart.curves[0] if math.isfinite(each[1])],
            not_finite=[each for each in chart.curves[0] if not math.isfinite(each[1])],
            count=len(chart.curves[0]),
            is_curve=run.is_curve(name),
        )

    return [
        RunCurves(
            name=job.name if job.kind == "file" else job.display_id,
            job=None if job.kind == "file" else job.id,
            is_running=job.active,
            series={name: series(name, run) for name in run.names()},
            loss=next(filter(is_loss, run.names()), None),
            position=run.position(),
            remarks=[str(each) for each in (run.divergence_text(), run.slowdown()) if each],
        )
        for job, run in ((following.jobs[number], run) for number, run in runs.items())
    ]
