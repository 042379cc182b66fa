"""The back end whose own agents launch the tasks: on this host, or on hosts reached by ssh."""

import os
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home, host_name
from stepwire.daemons.host.settings import local_contact, read_settings
from stepwire.daemons.local import lifecycle
from stepwire.daemons.local.environment import encoded
from stepwire.daemons.slurm.says.accounts import Account
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk, read_file
from stepwire.fabric.net.client import Client, RemoteFiles, new_token
from stepwire.fabric.net.keys import CONTACT_FORMAT, KeyRing, load_key_file
from stepwire.schemas import limits
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import StepwireError, Unreachable
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.messages import (
    AwaitJob,
    AwaitLogger,
    Cancel,
    Done,
    FabricStatus,
    Forward,
    GetStatus,
    JobList,
    JobReport,
    ListJobs,
    LoggerStarted,
    ReleaseJob,
    Requeue,
    StartRun,
    StartStep,
    StepStarted,
    Submit,
    Submitted,
)
from stepwire.schemas.specs import LoggerSpec
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.stored import OVER, FabricConfig
from stepwire.schemas.story import Standing
from stepwire.srun.backends.base import Check, Summarize, Tap
from stepwire.srun.backends.rank_variables import LaunchedRank
from stepwire.srun.console.wiring import Wiring, plan_streams
from stepwire.srun.options.invocation import current_directory
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.privacy import privacy_of
from stepwire.srun.options.specs import job_spec, step_spec
from stepwire.srun.shims import with_own_commands
from stepwire.srun.site import has_slurm_settings, in_own_job, real_command, slurm_is_configured

_TAP_SECONDS = 20.0


def default_config() -> FabricConfig:
    return FabricConfig(host=host_name(), settings=read_settings())


def remote_contact(home: Home) -> Contact | None:
    """Set if the fabric is on another host: by STEPWIRE_KEY, or by a state folder that it shares with us."""
    if path := os.environ.get("STEPWIRE_KEY"):
        return load_key_file(path)
    config = lifecycle.read_config(home)
    if config and config.host != host_name() and config.settings.listen and (data := read_file(home.contact)):
        from stepwire.daemons.host.addresses import CONTROLLER_VARIABLE, at_host

        contact = replace(CONTACT_FORMAT.loads(data, home.contact), keys=KeyRing(home.keys).owner())
        return at_host(contact, address) if (address := os.environ.get(CONTROLLER_VARIABLE)) else contact
    return None


def revive(home: Home) -> bool:
    """Starts the fabric again, unless it was taken down."""
    lifecycle.check_failure(home)
    if lifecycle.read_config(home) is None:
        return False
    lifecycle.ensure_running(home, default_config)
    return True


def connect(*, start: bool = True) -> Client:
    home = Home.local()
    if contact := remote_contact(home):
        return Client(contact)

    def revive_or_give_up() -> None:
        if not revive(home):
            raise Unreachable("the fabric was stopped with `stepwire down`")

    if start:
        lifecycle.ensure_running(home, default_config)
    return Client(local_contact(home.runtime), revive_or_give_up)


def catalog() -> Catalog:
    home = Home.local()
    if contact := remote_contact(home):
        return Catalog(RemoteFiles(Client(contact)), contact)
    return Catalog(LocalDisk(home.jobs), local_contact(home.runtime), lambda: revive(home))


class LocalBackend:
    name = "local"
    passes_unknown_options = False

    def home(self, create: bool = False) -> Home:
        return Home.local()

    def status(self) -> FabricStatus | None:
        if not (os.path.exists(self.home().wanted) or remote_contact(self.home())):
            return None
        with connect() as client:
            return client.call(GetStatus(), FabricStatus)

    def checks(self) -> list[Check]:
        if slurm_is_configured():
            advice = "run `stepwire down`, and unset STEPWIRE_BACKEND and STEPWIRE_KEY"
            return [Check("slurm", "warning", "there is a Slurm, but jobs run on local nodes", advice)]
        if real_command("srun"):
            text = "srun has neither a configuration nor munge here, so jobs run on local nodes"
            return [Check("slurm", "warning", text, "if this host belongs to a cluster, set SLURM_CONF")]
        return [Check("slurm", "ok", "no srun is on PATH, so jobs run on local nodes")]

    def catalog(self) -> Catalog:
        return catalog()

    def stored_catalog(self) -> Catalog:
        return catalog()

    def catalog_at_hub(self, step: StepKey) -> Catalog:
        return catalog()

    def client(self, step: StepKey) -> Client:
        return connect(start=False)

    def run(self, options: Options, summarize: Summarize) -> int:
        from stepwire.srun.backends.local.srun import run_attached

        return run_attached(self, options, summarize)

    def run_detached(self, options: Options) -> StepKey:
        cwd = current_directory()
        wiring = plan_streams(options, os.environ, cwd, attached=False).wiring
        return self.launch(options, wiring, os.environ, cwd, lambda reason: None)

    def launch(
        self,
        options: Options,
        wiring: Wiring,
        environ: Mapping[str, str],
        cwd: bytes,
        on_wait: Callable[[str], None],
    ) -> StepKey:
        if (has_slurm_settings() or slurm_is_configured()) and not in_own_job(environ):
            environ = with_own_commands(environ)
        spec = step_spec(options, environ, cwd, inside_job=options.jobid is not None)
        forwarding = replace(spec.forwarding, never=wiring.never_forward)
        spec = replace(
            spec,
            input=wiring.input,
            logger=wiring.logger,
            pty=wiring.pty,
            pinned=wiring.pinned,
            forwarding=forwarding,
            privacy=privacy_of(options, environ, attached=wiring.attached),
        )
        me = processes.this_process()
        with connect() as client:
            job = (
                options.jobid
                or client.call(Submit(new_token(), job_spec(options, environ, cwd), me), Submitted).job
            )
            try:
                request = StartStep(new_token(), job, spec, me if wiring.owned else None)
                return client.call(request, StepStarted, on_wait=on_wait).step
            except BaseException as error:
                if not (options.jobid or isinstance(error, Unreachable)):
                    failed = isinstance(error, StepwireError)
                    client.call(ReleaseJob(job, Exit(code=1)) if failed else Cancel(new_token(), job), Done)
                raise

    def submit(
        self,
        options: Options,
        script: bytes | None,
        script_path: bytes,
        environ: Mapping[str, str],
        cwd: bytes,
    ) -> int:
        spec = job_spec(options, environ, cwd, script=script, script_path=script_path)
        assert spec.batch
        # After --export has had its say, which must not bring the real Slurm's commands back.
        exported = spec.batch.process.environment.items()
        given = with_own_commands({os.fsdecode(name): os.fsdecode(value) for name, value in exported})
        process = replace(spec.batch.process, environment=encoded(given))
        spec = replace(spec, batch=replace(spec.batch, process=process))
        with connect() as client:
            return client.call(Submit(new_token(), spec), Submitted).job

    def tap(self, me: LaunchedRank, name: str) -> Tap:
        from stepwire.daemons.host.secrets import fingerprints
        from stepwire.daemons.node.source import Source

        with connect() as client:
            request = StartRun(new_token(), me.run, name, me.size, me.rank, fingerprints(os.environb))
            step = client.call(request, StepStarted, patience_seconds=_TAP_SECONDS).step
        return Tap(lambda: Source(client.contact, step, me.rank, me.node, [me.rank], []))

    def job(self, job: int) -> Job:
        stored = self.catalog().job(job)
        if not stored.active:
            return stored
        with connect() as client:  # the reason why it waits is not on disk
            return next((each for each in client.call(ListJobs(), JobList).jobs if each.id == job), stored)

    def wait(self, job: int, on_wait: Callable[[str], None]) -> Job:
        stored = self.catalog().job(job)
        if not (stored.active or stored.array):
            return stored
        request = AwaitJob(job, finished=True, whole_array=bool(stored.array and stored.array.job == job))
        with connect() as client:
            patience = limits.LINK_PATIENCE_SECONDS
            return client.call(request, JobReport, patience_seconds=patience, on_wait=on_wait).job

    def confirms_end(self, job: int) -> bool:
        return True

    def cancel(self, job: int, step: int | None = None, signal: int | None = None) -> None:
        with connect() as client:
            array = self.catalog().job(job).array
            count = array.count if array and array.job == job and step is None else 1
            for each in reversed(range(job, job + count)):  # pending tasks first, or they would start
                client.call(Cancel(new_token(), each, step, signal), Done)

    def cancel_named(self, job: int, name: str, signal: int | None = None) -> None:
        self.cancel(job, None, signal)

    def standing(self, step: StepKey, name: str) -> Standing:
        stored = self.catalog().stored_job(step.job)
        job, ending = stored.job, stored.verdict and stored.verdict.state
        refusal = "" if job.requeue else "--no-requeue forbids it"
        return Standing(
            attempt=job.attempt,
            is_running=job.state in ("RUNNING", "COMPLETING") and ending in (None, OVER),
            refusal=refusal if job.kind == "sbatch" else "it is no batch job",
            nodes=tuple(job.nodes),
            required=job.shape.nodelist,
            excluded=job.shape.exclude,
        )

    def objection(self, step: StepKey, name: str, without: Sequence[str]) -> str:
        from stepwire.daemons.local.placement import place_job

        shape, status = self.catalog().job(step.job).shape, self.status()
        cpus = {node.name: node.cpus for node in status.nodes} if status else {}
        try:
            place_job(replace(shape, exclude=(*shape.exclude, *without)), cpus, cpus)
        except StepwireError:
            return "the other nodes have no room for it"
        return ""

    def requeue(self, step: StepKey, name: str, without: Sequence[str]) -> str:
        with self.client(step) as client:
            client.call(Requeue(new_token(), step.job, step.attempt, tuple(without)), Done)
        return ""

    def was_requeued(self, step: StepKey, name: str) -> bool:
        return False  # its journal would say so

    def is_suspended(self, name: str) -> bool:
        return False

    def accounts(self, job: Job) -> list[Account]:
        return []

    def probe_plain_job(
        self, job: Job, ras: tuple[int, int] | None = None
    ) -> tuple[int, list[tuple[str, TaskProbe]]]:
        raise StepwireError("on local nodes, only a job with a journal can be looked at")

    def forward(self, job: int, step: int | None, attempt: int, spec: LoggerSpec, *, wait: bool) -> None:
        with connect() as client:
            logger = client.call(Forward(new_token(), job, step, attempt, spec), LoggerStarted).logger
            client.call(AwaitLogger(logger, finished=wait), Done)
