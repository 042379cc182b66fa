"""What `stepwire usage` shows, for programs."""

from stepwire.srun.reading.targets import Name, resolve
from stepwire.srun.usage.types import Usage


def usage(
    job: Name = None, *, step: int | str | None = None, attempt: int | None = None, backend: str | None = None
) -> Usage:
    """The memory, CPU and GPU use of each rank, and the flags that would fit. None is the latest job."""
    from stepwire.srun.usage.jobs import usage_of

    target = resolve(job, backend, step=step, attempt=attempt)
    found = usage_of(target)
    if found.state in ("RUNNING", "TIMEOUT"):
        from stepwire.srun.diagnosis.diagnose import diagnose

        verdict = diagnose(target, stacks=False, asked=False)[1].verdict
        found.advice += [each for each in verdict.advice if each.startswith("--time=")][:1]
    return found
