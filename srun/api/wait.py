"""`stepwire wait`, for programs."""

import re
from collections.abc import Iterable

from stepwire.srun.api.waiting import deadline_check
from stepwire.srun.reading.targets import Name
from stepwire.srun.waiting.request import TIMED_OUT, Duration, Waited, request_of


def wait(
    job: Name = None,
    *,
    events: str | Iterable[str] | None = None,
    grep: str | re.Pattern[str] | None = None,
    hang_after: Duration = None,
    timeout: Duration = None,
    backend: str | None = None,
) -> Waited:
    """Until a job, a step or an array ends or has trouble. None is the latest job. It never changes the job.

    events: among end, failure, hang, divergence, limit and line. By default all; the end always counts.
    grep: also return on a line that this regular expression finds something in.
    hang_after: the time without progress that counts, in seconds or as in "10m". 0 is never.
    timeout: raise TimeoutError after this long.
    """
    from stepwire.srun.waiting.bounded import wait_for

    is_wanted = deadline_check(None, "")
    waited = wait_for(
        job, backend, request_of(events, grep, hang_after, timeout), check=lambda: is_wanted("")
    )
    if waited.exit_code == TIMED_OUT:
        raise TimeoutError(waited.text)
    return waited
