"""The Backend interface, for a real Slurm. What only some commands need is loaded when they need it."""

import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from stepwire.daemons.home import Home
from stepwire.fabric.net.client import Client, new_token
from stepwire.schemas.errors import StepwireError, Unreachable
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job, JobFacts
from stepwire.schemas.messages import (
    AwaitLogger,
    Done,
    FabricStatus,
    Forward,
    GetStatus,
    LoggerStarted,
    Order,
    Steer,
)
from stepwire.schemas.specs import LoggerSpec
from stepwire.srun.backends.base import Wiring
from stepwire.srun.backends.slurm.catalog import SlurmCatalog
from stepwire.srun.backends.slurm.queue import Queue, run_real
from stepwire.srun.options import Options

_SIGKILL = 9
_LONGEST_POLL_SECONDS = 10.0
_STATUS_SECONDS = 3.0


class SlurmBackend:
    name = "slurm"

    def catalog(self) -> SlurmCatalog:
        return SlurmCatalog(Home.slurm())

    def client(self, step: StepKey) -> Client:
        catalog = self.catalog()

        def check() -> None:
            if catalog.contact(step) is None:
                raise Unreachable(f"step {step} has no collector: it has ended")

        contact = catalog.contact(step)
        if contact is None:
            raise Unreachable(f"step {step} has no collector: it has ended")
        return Client(contact, check)

    def launch(
        self,
        options: Options,
        wiring: Wiring,
        environ: Mapping[str, str],
        cwd: bytes,
        on_wait: Callable[[str], None],
    ) -> StepKey:
        from stepwire.srun.backends.slurm.launching import launch_afresh, launch_task

        return launch_afresh(launch_task(options, wiring, environ, cwd, relays=False), on_wait)

    def submit(
        self,
        options: Options,
        script: bytes | None,
        script_path: bytes,
        environ: Mapping[str, str],
        cwd: bytes,
    ) -> int:
        from stepwire.srun.backends.slurm.sbatch import submit

        return submit(options, script, script_path, environ, cwd)

    def job(self, job: int) -> Job:
        return self.catalog().job(job)

    def wait(self, job: int, on_wait: Callable[[str], None]) -> Job:
        queue, began = Queue(), time.monotonic()
        while True:
            listed = queue.jobs(min(_LONGEST_POLL_SECONDS, 0.2 + (time.monotonic() - began) / 20))
            members = [each for each in listed or () if job in (each.id, each.array)]
            if not any(each.active for each in members) and (listed is not None or not self.job(job).active):
                break
            on_wait("")
            time.sleep(0.1)
        worst = max(members, key=lambda each: each.state != "COMPLETED", default=None)
        try:
            found = self.job(worst.id if worst else job)
        except StepwireError:
            found = self.job(job)  # it ended before it could leave a record
        return replace(found, state=worst.state) if worst else found

    def cancel(self, job: int, step: int | None = None, signal: int | None = None) -> None:
        catalog = self.catalog()
        keys = [key for key in catalog.steps(job) if key.step == step and catalog.contact(key)]
        if keys and signal is None:
            # Slurm's own SIGKILL would take the publishers too, and leave the journal cut.
            with self.client(keys[-1]) as client:
                client.call(Steer(new_token(), keys[-1], Order("terminate", _SIGKILL)), Done)
        else:
            flags = [] if signal is None else [f"--signal={int(signal)}"]
            run_real("scancel", *flags, str(job if step is None else StepKey(job, step)))

    def forward(self, job: int, step: int | None, attempt: int, spec: LoggerSpec, *, wait: bool) -> None:
        catalog = self.catalog()
        key = None if step is None else StepKey(job, step, attempt)
        contact = catalog.contact(key) if key else None
        if key and contact and not contact.remote and not catalog.state(key).outcome:
            with self.client(key) as client:
                logger = client.call(Forward(new_token(), job, step, attempt, spec), LoggerStarted).logger
                if not wait:
                    client.call(AwaitLogger(logger), Done)
                    return
                try:
                    client.call(AwaitLogger(logger, finished=True), Done)
                except Unreachable:
                    pass  # a hub stays until its loggers are through
            return
        from stepwire.srun.backends.slurm.forwarding import forward_from_here

        forward_from_here(replace(JobFacts.of(catalog.job(job)), attempt=attempt), key, spec, wait=wait)

    def status(self) -> FabricStatus:
        """What the hubs of the running steps say, taken together."""
        catalog, total = self.catalog(), FabricStatus([], [], [], 0, 0, [])
        listed = Queue().jobs()
        jobs = catalog.job_ids() if listed is None else [each.id for each in listed if each.active]
        for key in (key for job in jobs for key in catalog.steps(job) if catalog.contact(key)):
            try:
                with self.client(key) as client:
                    status = client.call(GetStatus(), FabricStatus, patience_seconds=_STATUS_SECONDS)
            except StepwireError:
                continue
            total.daemons += status.daemons
            total.steps += status.steps
            total.endpoints += status.endpoints
            total.journal_bytes += status.journal_bytes
            total.dropped_messages += status.dropped_messages
        return total
