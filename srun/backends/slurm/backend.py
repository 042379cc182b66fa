"""The Backend interface, for a real Slurm. What only some commands need is loaded when they need it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stepwire.schemas.errors import StepwireError, Unreachable
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job, JobFacts
from stepwire.schemas.messages import Done, FabricStatus, GetStatus, Order, Steer
from stepwire.schemas.specs import LoggerSpec
from stepwire.schemas.status import TaskProbe
from stepwire.srun.backends.base import Check, Summarize, Tap
from stepwire.srun.console.wiring import Wiring
from stepwire.srun.options.parsed import Options
from stepwire.srun.site import is_spur

if TYPE_CHECKING:
    from stepwire.daemons.host.home import Home
    from stepwire.daemons.slurm.says.accounts import Account
    from stepwire.daemons.store.catalog import Catalog
    from stepwire.fabric.net.client import Client
    from stepwire.schemas.story import Standing
    from stepwire.srun.backends.rank_variables import LaunchedRank
    from stepwire.srun.backends.slurm.job_state.catalog import SlurmCatalog

_SIGKILL = 9
_STATUS_SECONDS = 3.0


def _run_real(*words: str) -> str:
    from stepwire.srun.backends.slurm.job_state.queue import run_real

    return run_real(*words)


def _listed(name: str, field: str) -> str:
    with suppress(StepwireError):
        return _run_real("squeue", "-h", f"-O{field}", f"-j{name}").strip()
    return ""


class SlurmBackend:
    name = "slurm"
    passes_unknown_options = True

    def home(self, create: bool = False) -> "Home":
        from stepwire.srun.backends.slurm.job_state.cluster import state_folder

        return state_folder().home(create=create)

    def checks(self) -> list[Check]:
        from stepwire.srun.backends.slurm.checks import check_site

        return check_site()

    def catalog(self) -> "SlurmCatalog":
        from stepwire.srun.backends.slurm.job_state.catalog import SlurmCatalog
        from stepwire.srun.backends.slurm.job_state.cluster import state_folder

        return SlurmCatalog(state_folder())

    def stored_catalog(self) -> "Catalog":
        from stepwire.daemons.store.catalog import Catalog
        from stepwire.fabric.journal.disk import LocalDisk
        from stepwire.srun.backends.slurm.job_state.cluster import state_folder

        return Catalog(LocalDisk(state_folder(ask=False).home(ask=False).jobs))

    def catalog_at_hub(self, step: StepKey) -> "Catalog":
        from stepwire.srun.backends.slurm.job_state.at_collector import CollectorCatalog
        from stepwire.srun.backends.slurm.job_state.cluster import state_folder

        return CollectorCatalog(state_folder(), step)

    def client(self, step: StepKey) -> "Client":
        from stepwire.fabric.net.client import Client
        from stepwire.srun.backends.slurm.job_state.spool import is_listening

        catalog = self.catalog()

        def check() -> None:
            if catalog.contact(step) is None or not catalog.may_resume(step):
                raise Unreachable(f"step {step} has no collector: it has ended")

        contact = catalog.contact(step)
        if contact is None:
            raise Unreachable(f"step {step} has no collector: it has ended")
        if contact.remote and (address := catalog.address(step)) and not is_listening(address):
            raise Unreachable(
                f"nothing answers at {contact.control}: its node is down, or its ports are closed"
            )
        return Client(contact, check)

    def run(self, options: Options, summarize: Summarize) -> int:
        from stepwire.srun.backends.slurm.srun import run_attached

        return run_attached(options, summarize)

    def run_detached(self, options: Options) -> StepKey:
        from stepwire.srun.backends.slurm.detached import launch_by_fork

        return launch_by_fork(options)

    def launch(
        self,
        options: Options,
        wiring: Wiring,
        environ: Mapping[str, str],
        cwd: bytes,
        on_wait: Callable[[str], None],
    ) -> StepKey:
        from stepwire.srun.backends.slurm.detached import launch_afresh

        return launch_afresh(options, wiring.owned, environ, on_wait)

    def submit(
        self,
        options: Options,
        script: bytes | None,
        script_path: bytes,
        environ: Mapping[str, str],
        cwd: bytes,
    ) -> int:
        from stepwire.srun.backends.slurm.submit.sbatch import submit

        return submit(options, script, script_path, environ, cwd)

    def tap(self, me: "LaunchedRank", name: str) -> Tap | None:
        from stepwire.srun.backends.slurm.run.tapped_run import TappedRun, is_published_already

        if me.by_slurm and is_published_already():
            return None
        run = TappedRun(me, name)
        return Tap(run.source, run.leave)

    def job(self, job: int) -> Job:
        return self.catalog().job(job)

    def wait(self, job: int, on_wait: Callable[[str], None]) -> Job:
        from stepwire.srun.backends.slurm.job_state.waiting import wait_for_job

        return wait_for_job(self.catalog(), job, on_wait)

    def confirms_end(self, job: int) -> bool:
        from stepwire.srun.backends.slurm.job_state.waiting import slurm_agrees_on_end

        return slurm_agrees_on_end(job)

    def cancel(self, job: int, step: int | None = None, signal: int | None = None) -> None:
        from stepwire.fabric.net.client import new_token

        catalog = self.catalog()
        keys = [key for key in catalog.steps(job) if key.step == step and catalog.contact(key)]
        if keys and signal is None:
            # Slurm's own SIGKILL would take the publishers too, and leave the journal cut.
            with self.client(keys[-1]) as client:
                client.call(Steer(new_token(), keys[-1], Order("terminate", _SIGKILL)), Done)
        else:
            self.cancel_named(job, str(job if step is None else StepKey(job, step)), signal)

    def cancel_named(self, job: int, name: str, signal: int | None = None) -> None:
        _run_real("scancel", *([] if signal is None else [f"--signal={int(signal)}"]), name)

    def standing(self, step: StepKey, name: str) -> "Standing":
        from stepwire.schemas.story import Standing
        from stepwire.srun.backends.slurm.job_state import requeueing

        if is_spur():  # which lists no attempts
            is_running = _run_real("squeue", "-h", "-o", "%T", "-j", name).strip() == "RUNNING"
            return Standing(
                attempt=step.attempt, is_running=is_running, nodes=tuple(self.job(step.job).nodes)
            )
        return requeueing.standing(name)

    def objection(self, step: StepKey, name: str, without: Sequence[str]) -> str:
        from stepwire.srun.backends.slurm.job_state import requeueing

        return "that is not tried on Spur" if is_spur() else requeueing.objection(name, without)

    def requeue(self, step: StepKey, name: str, without: Sequence[str]) -> str:
        from stepwire.srun.backends.slurm.job_state import requeueing

        if is_spur():
            _run_real("scontrol", "requeue", name)
            return ""
        return requeueing.requeue(name, step.attempt, without)

    def was_requeued(self, step: StepKey, name: str) -> bool:
        restarts = _listed(name, "RestartCnt")  # Slurm's signals are those of a cancellation
        return restarts.isdecimal() and int(restarts) > step.attempt

    def is_suspended(self, name: str) -> bool:
        return _listed(name, "State") in ("SUSPENDED", "STOPPED")

    def accounts(self, job: Job) -> "list[Account]":
        from stepwire.srun.backends.slurm.job_state.accounting import ask_for_usage

        return ask_for_usage(job)

    def probe_plain_job(
        self, job: Job, ras: tuple[int, int] | None = None
    ) -> tuple[int, list[tuple[str, TaskProbe]]]:
        from stepwire.srun.backends.slurm.container.probing import probe_job

        return probe_job(job, ras)

    def forward(self, job: int, step: int | None, attempt: int, spec: LoggerSpec, *, wait: bool) -> None:
        from stepwire.srun.backends.slurm.forwarding import forward_from_here

        key = None if step is None else StepKey(job, step, attempt)
        forward_from_here(replace(JobFacts.of(self.job(job)), attempt=attempt), key, spec, wait=wait)

    def status(self) -> FabricStatus:
        """What the collectors say, taken together."""
        from stepwire.fabric.net.client import Client
        from stepwire.srun.backends.slurm.job_state.spool import contact_of, is_listening

        total = FabricStatus([], [], [], 0, 0, [])
        for address in filter(is_listening, self.catalog().all_collectors()):
            try:
                with Client(contact_of(address)) as client:
                    status = client.call(GetStatus(), FabricStatus, patience_seconds=_STATUS_SECONDS)
            except StepwireError:
                continue
            total.daemons += status.daemons
            total.steps += status.steps
            total.endpoints += status.endpoints
            total.journal_bytes += status.journal_bytes
            total.dropped_messages += status.dropped_messages
        return total
