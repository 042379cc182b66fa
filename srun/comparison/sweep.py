"""The members of a sweep side by side: what differs between them, how each ended, and how well it did."""

from collections.abc import Sequence

from stepwire.srun.progress.result import Member, RunCurves, Sweep
from stepwire.srun.progress.scales import best_of, higher_is_better, names_of
from stepwire.srun.reading.targets import Target


def sweep_of(targets: Sequence[Target], runs: Sequence[RunCurves], metric: str | None = None) -> Sweep:
    """`runs` are those of `targets`. The default metric is the training loss. The text holds no secret."""
    metric = metric or next(iter(names_of(runs)), "")
    states = {job.id: job.state for target in targets for job in target.jobs()}
    members = []
    for run in runs:
        series = run.series.get(metric)
        at, best = (series and best_of(series)) or (None, None)
        state = "" if run.job is None else states.get(run.job, "")
        members.append(
            Member(name=run.name, state=state, last=series.last if series else None, best=best, best_at=at)
        )
    return Sweep(metric=metric, higher_is_better=higher_is_better(metric), settings=[], members=members)
