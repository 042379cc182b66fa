"""sbatch: submits a script, and perhaps waits for it."""

import os
import time

from stepwire.srun.api.jobs import submit_arguments
from stepwire.srun.backends.choice import backend_name, choose_backend
from stepwire.srun.options.invocation import answer_help, say
from stepwire.srun.options.parse import backend_flag

_REQUEUED_SECONDS = 20.0
"""By then the listing that waits share has the requeue."""


def main(argv: list[str]) -> int:
    job, options = submit_arguments(argv, os.environ, notify=lambda text: say("sbatch", text))
    if job is None:
        answer_help(options, backend_name(backend_flag("sbatch", argv)))
        return 0
    if options.parsable:
        print(job.id, flush=True)
    elif not options.quiet:
        print(f"Submitted batch job {job.id}", flush=True)
    if not options.wait:
        return 0
    ended = job.wait()
    while not choose_backend(options.backend).confirms_end(job.id):
        time.sleep(_REQUEUED_SECONDS)
        ended = job.wait()
    if ended.state != "COMPLETED" and ended.reason != "NonZeroExitCode":
        say(
            "sbatch",
            f"error: job {ended.display_id} is {ended.state}" + (f": {ended.reason}" if ended.reason else ""),
        )
    return 1 if ended.exit.signal else ended.exit.code or int(ended.state != "COMPLETED")
