"""All jobs that can be read, on either back end."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.jobs import Job
from stepwire.srun.backend_table import BACKENDS
from stepwire.srun.backends.choice import backend_called
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.selection import Selection
from stepwire.srun.reading.targets import Target, known_ids


def all_jobs(backend: str | None, since_ns: int = 0) -> list[tuple[Target, list[Job]]]:
    """Oldest first. An array is one target with its members. `since_ns` leaves out what had ended by then."""
    found = [
        (target, members)
        for name in ([backend] if backend else BACKENDS)
        for target in _targets(name)
        if (members := target.members())
        and any(each.active or max(each.submitted_ns, each.ended_ns) >= since_ns for each in members)
    ]
    return sorted(found, key=lambda each: (each[0].job.submitted_ns, each[0].job.id))


def read_all_jobs(
    backend: str | None, selection: Selection, read: Callable[[Target, Selection], None]
) -> None:
    """One job after the other, with all of its attempts."""
    for whole, members in all_jobs(backend, selection.since_ns):
        for job in members:
            if job.started_ns and (job.active or not job.ended_ns or job.ended_ns >= selection.since_ns):
                # A catalog for each, or all log files would stay in memory.
                target = Target(whole.backend, whole.backend.catalog(), job, None, 0, all_attempts=True)
                has_times = files_of(target.catalog, job.id) is None
                with suppress(NotFound):  # it lacks the task or the node that is asked for
                    read(target, selection if has_times else replace(selection, since_ns=0))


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
