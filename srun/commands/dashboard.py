"""stepwire dashboard"""

import gc
import os
import signal
import sys

import click

from stepwire.schemas.errors import UsageError
from stepwire.srun.backends.choice import choose_backend
from stepwire.srun.commands.click_support import backend_option
from stepwire.srun.reading.targets import resolve
from stepwire.srun.views.completion import complete_target


@click.command()
@click.argument("target", metavar="[JOB[.STEP] | FILE...]", nargs=-1, shell_complete=complete_target)
@click.option("--attempt", type=click.IntRange(min=0), help="Of a requeued job; 0 is the first.")
@backend_option
def dashboard(target: tuple[str, ...], attempt: int | None, backend: str | None) -> int:
    """Watch a job with a pane per node, or pick one from a list.

    Press ? for the keys. Quitting leaves the job running.
    """
    if not (os.isatty(0) and os.isatty(1) and os.isatty(2)) or os.environ.get("TERM") == "dumb":
        raise UsageError("the dashboard needs a terminal: use `stepwire logs -f` in a pipe or script")
    if not target and attempt is not None:
        raise UsageError("--attempt needs a job: `stepwire dashboard JOB --attempt N`")
    found = resolve(target, backend, attempt=attempt) if target else None

    if found and not found.whole_array and found.lacks_id(found.job):
        raise UsageError(f"job {found.job.display_id} has not started: name its array, {found.job.id}")

    from stepwire.srun.dashboard.app import Dashboard

    if found and found.whole_array and found.job.array and found.job.array.count > 1:
        app = Dashboard(found.backend, array=found.job.array.job)
    elif found:
        app = Dashboard(found.backend, found.job.id, found.step, attempt)
    else:
        app = Dashboard(choose_backend(backend))
    gc.freeze()  # or else each full collection walks all of Textual, while a key waits
    sys.setswitchinterval(0.001)  # a key passes through three threads, each of which waits for the reader
    signal.signal(signal.SIGTERM, lambda *_: app.exit(return_code=128 + signal.SIGTERM))
    app.run()
    return app.return_code or 0
