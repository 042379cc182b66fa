"""The one interface behind which the back ends stand."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

from msgspec import Struct

from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.specs import LoggerSpec
from stepwire.schemas.status import TaskProbe
from stepwire.srun.console.wiring import Wiring
from stepwire.srun.options.parsed import Options

if TYPE_CHECKING:  # they bring ZeroMQ, which most of Slurm's steps can be launched without
    from stepwire.daemons.host.home import Home
    from stepwire.daemons.node.source import Source
    from stepwire.daemons.slurm.says.accounts import Account
    from stepwire.daemons.store.catalog import Catalog
    from stepwire.fabric.net.client import Client
    from stepwire.schemas.messages import FabricStatus
    from stepwire.schemas.story import Standing
    from stepwire.srun.backends.rank_variables import LaunchedRank

Summarize = Callable[["Catalog", StepKey], list[str]]
"""Gives the lines with which srun ends when some of a step's tasks have failed."""


class Check(Struct, frozen=True):
    """One line of `stepwire doctor`."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    text: str
    advice: str = ""


class Tap(Struct, frozen=True):
    """A rank of another launcher in its step. It joins once its task has started."""

    join: Callable[[], "Source"]
    leave: Callable[[Exit], None] = lambda exit: None


class Backend(Protocol):
    name: str
    passes_unknown_options: bool

    def home(self, create: bool = False) -> "Home": ...

    def status(self) -> "FabricStatus | None":
        """None if no fabric runs. It starts none."""

    def checks(self) -> list[Check]:
        """Those that need no job. The first is of the launcher itself."""

    def catalog(self) -> "Catalog":
        """Stored jobs and journals. It starts no daemon, and is for one thread at a time."""

    def stored_catalog(self) -> "Catalog":
        """For completion: only what is stored, with no question to a scheduler."""

    def catalog_at_hub(self, step: StepKey) -> "Catalog":
        """For an errand of a running step's hub: what that hub has, at the least cost to a file server."""

    def client(self, step: StepKey) -> "Client":
        """A new connection to the hub of a running step."""

    def run(self, options: Options, summarize: Summarize) -> int:
        """Runs a step on the standard streams and signals of this process. Returns srun's exit code."""

    def run_detached(self, options: Options) -> StepKey:
        """Starts the step of `srun --detach`."""

    def launch(
        self,
        options: Options,
        wiring: Wiring,
        environ: Mapping[str, str],
        cwd: bytes,
        on_wait: Callable[[str], None],
    ) -> StepKey:
        """Returns once the step exists. `on_wait` hears why it is queued, and may raise to give up."""

    def submit(
        self,
        options: Options,
        script: bytes | None,
        script_path: bytes,
        environ: Mapping[str, str],
        cwd: bytes,
    ) -> int: ...

    def tap(self, me: "LaunchedRank", name: str) -> Tap | None:
        """None if the rank's output is published already."""

    def job(self, job: int) -> Job: ...

    def wait(self, job: int, on_wait: Callable[[str], None]) -> Job:
        """Until the job, or its whole array, has ended and its files are complete."""

    def confirms_end(self, job: int) -> bool:
        """After `wait`, whether the launcher agrees. False if it has requeued the job."""

    def cancel(self, job: int, step: int | None = None, signal: int | None = None) -> None: ...

    def cancel_named(self, job: int, name: str, signal: int | None = None) -> None:
        """Here and below, `name` is as in 7_3. An array's task may have the id of the whole array."""

    def standing(self, step: StepKey, name: str) -> "Standing": ...

    def objection(self, step: StepKey, name: str, without: Sequence[str]) -> str:
        """Why the job could never run without those nodes. Empty if it could."""

    def requeue(self, step: StepKey, name: str, without: Sequence[str]) -> str:
        """Only while that attempt runs, and only once. Returns why the nodes are not left out, if so."""

    def was_requeued(self, step: StepKey, name: str) -> bool:
        """Of a step whose journal says that it was cancelled."""

    def is_suspended(self, name: str) -> bool: ...

    def accounts(self, job: Job) -> "list[Account]":
        """What the scheduler has measured of its steps."""

    def probe_plain_job(
        self, job: Job, ras: tuple[int, int] | None = None
    ) -> tuple[int, list[tuple[str, TaskProbe]]]:
        """For a running job that has no journal: its largest step, and each task of that with its node.

        With `ras`, a step and a task, the look is at that step and asks NCCL's RAS.
        """

    def forward(self, job: int, step: int | None, attempt: int, spec: LoggerSpec, *, wait: bool) -> None:
        """Starts a logger. Returns once its files are open or, with `wait`, complete."""
