"""sbatch: submits a script, whose output a logger writes to the job's files."""

import os

from stepwire.srun.api.jobs import submit_arguments
from stepwire.srun.slurm.common import answer_help, say


def main(argv: list[str]) -> int:
    job, options = submit_arguments(argv, os.environ, notify=lambda text: say("sbatch", text))
    if job is None:
        answer_help(options)
        return 0
    if options.parsable:
        print(job.id, flush=True)
    elif not options.quiet:
        print(f"Submitted batch job {job.id}", flush=True)
    if not options.wait:
        return 0
    ended = job.wait()
    if ended.state != "COMPLETED" and ended.reason != "NonZeroExitCode":
        say(
            "sbatch",
            f"error: job {ended.display_id} is {ended.state}" + (f": {ended.reason}" if ended.reason else ""),
        )
    return 1 if ended.exit.signal else ended.exit.code or int(ended.state != "COMPLETED")
