"""Submits the tutorial's job, follows one rank, and asks why it failed."""

from pathlib import Path

import stepwire

job = stepwire.submit(Path("job.sh"), script_args=["--fault", "crash"], time="5:00")
for event in stepwire.logs(job.id, follow=True, rank=0, grep="^step [12]/"):
    print(event.text)

waited = stepwire.wait(job.id, hang_after="10m")
print(waited.state, waited.verdict.ranks, waited.verdict.cause)
