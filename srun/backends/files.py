"""Log files in the place of a back end, so that every viewer can be pointed at them."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from stepwire.schemas.errors import UsageError
from stepwire.schemas.jobs import Job
from stepwire.srun.logfiles.catalog import FileCatalog

_ONLY_READ = "a log file can only be read: name a job by its id instead"


class FileBackend:
    name = "file"
    passes_unknown_options = False

    def __init__(self, paths: Sequence[bytes]) -> None:
        self._catalog = FileCatalog(paths)

    def catalog(self) -> FileCatalog:
        """Always the same one, since a pipe can be read only once."""
        return self._catalog

    def job(self, job: int) -> Job:
        return self._catalog.job(job)

    def wait(self, job: int, on_wait: Callable[[str], None]) -> Job:
        return self.job(job)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UsageError(_ONLY_READ)

    home = status = checks = client = run = run_detached = launch = submit = tap = confirms_end = _refuse
    accounts = standing = objection = stored_catalog = catalog_at_hub = _refuse
    cancel = cancel_named = requeue = was_requeued = is_suspended = probe_plain_job = forward = _refuse
