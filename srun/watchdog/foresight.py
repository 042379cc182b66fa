"""The errand that every job with a limit gets a few times. It loads none of the diagnosis."""

import time

from msgspec.structs import replace

from stepwire.schemas.errands import Errand, Remark
from stepwire.schemas.jobs import NO_LIMIT_SECONDS
from stepwire.srun.backends.base import Backend
from stepwire.srun.foresight.foresee import foresee_steps


def look_ahead(backend: Backend, errand: Errand) -> list[Remark]:
    """Slurm is asked only for a limit that nothing else tells, and before a miss is announced."""
    catalog, key, left = backend.catalog_at_hub(errand.step), errand.step, errand.seconds_left
    keys = {str(each): each for each in catalog.steps(key.job) if each.attempt == key.attempt}
    steps = [catalog.state(each) for each in keys.values() if each.step in errand.running]
    job = catalog.stored_job(key.job).job
    if left is not None:
        job = replace(job, time_limit_seconds=job.used_seconds(time.time_ns()) + left)
    forecasts = foresee_steps(catalog, job, steps)
    if job.time_limit_seconds is None or any(each.resource not in errand.told for each in forecasts):
        job = catalog.job_as_of_now(key.job)
        forecasts = foresee_steps(catalog, job, steps)
    limit = job.finite_limit_seconds
    remarks = [
        Remark("left", seconds=limit - job.used_seconds(time.time_ns()) if limit else NO_LIMIT_SECONDS)
    ]
    for each in forecasts:
        text = f"step {each.step} will run out of {each.resource}: {each.text}"
        remarks.append(Remark("limit", text, step=keys[each.step].step, resource=each.resource))
    return remarks
