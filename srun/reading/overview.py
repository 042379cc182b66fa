"""All jobs that can be read, on either back end."""

from collections.abc import Iterator
from contextlib import suppress

from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.jobs import Job
from stepwire.srun.backends.choice import backend_called
from stepwire.srun.reading.targets import Target, known_ids


def all_jobs(backend: str | None, since_ns: int = 0) -> list[tuple[Target, list[Job]]]:
    """Oldest first. An array is one target with its members. `since_ns` leaves out what had ended by then."""
    found = [
        (target, members)
        for name in ([backend] if backend else ["local", "slurm"])
        for target in _targets(name)
        if (members := target.members())
        and any(each.active or max(each.submitted_ns, each.ended_ns) >= since_ns for each in members)
    ]
    return sorted(found, key=lambda each: (each[0].job.submitted_ns, each[0].job.id))


def _targets(name: str) -> Iterator[Target]:
    backend = backend_called(name)
    catalog, arrays = backend.catalog(), set()
    for number in known_ids(catalog):
        with suppress(NotFound, Malformed):
            job = catalog.job(number)
            if job.array and job.array.job in arrays:
                continue
            arrays.add(job.array.job if job.array else job.id)
            yield Target(backend, catalog, job, None, job.attempt, whole_array=bool(job.array))
