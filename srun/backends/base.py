"""The one interface behind which the back ends stand."""

from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.net.client import Client
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.specs import Input, LoggerSpec, Terminal
from stepwire.srun.options import Options


class Wiring(Struct, frozen=True, kw_only=True):
    """How a step's streams are connected."""

    input: Input = Input()
    logger: LoggerSpec | None = None
    pty: Terminal | None = None
    never_forward: tuple[tuple[int, int], ...] = ()
    owned: bool = True
    """The calling process owns the step, and --on-disconnect applies to it."""
    pinned: bool = True
    """The owner reads the output."""


class Backend(Protocol):
    name: str

    def catalog(self) -> Catalog:
        """Stored jobs and journals. It starts no daemon, and is for one thread at a time."""

    def client(self, step: StepKey) -> Client:
        """A new connection to the hub of a running step."""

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

    def job(self, job: int) -> Job: ...

    def wait(self, job: int, on_wait: Callable[[str], None]) -> Job:
        """Until the job, or its whole array, has ended and its files are complete."""

    def cancel(self, job: int, step: int | None = None, signal: int | None = None) -> None: ...

    def forward(self, job: int, step: int | None, attempt: int, spec: LoggerSpec, *, wait: bool) -> None:
        """Starts a logger. Returns once its files are open or, with `wait`, complete."""
