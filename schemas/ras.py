"""What NCCL's RAS thread says of a job, as a node reports it."""

from msgspec import Struct

from stepwire.schemas.readings import ReadingFormat


class Process(Struct, frozen=True, array_like=True):
    host: str
    """An IP address."""
    pid: int


class Lag(Struct, frozen=True, array_like=True):
    """A process that has launched fewer collectives than others of a communicator."""

    process: Process
    operation: str
    launched: int
    waiting: int
    """How many ranks have launched more."""
    instead: str = ""
    """An operation of which it has launched more than most of them."""
    may_wait: bool = False
    """It may be waiting in another communicator: the text format does not list a majority."""


class Standing(Struct, frozen=True, omit_defaults=True):
    lags: list[Lag] = []
    """Without those that are known to wait in another communicator."""
    lag_count: int = 0
    """With those for which there was no room."""
    is_even: bool = True
    unresponsive: list[Process] = []
    frozen_seconds: float = 0
    """For how long the counts were seen to stay the same."""


class Ras(Struct, omit_defaults=True):
    """Of a task or worker."""

    listens: bool = False
    newest_thread_seconds: float = 0
    """Its age. Setting up a communicator starts threads."""
    pids: list[int] = []
    """As its processes know themselves, which in a container is not as we do."""
    addresses: list[str] = []
    """On which they listen, but for loopback. RAS names a host by one of them."""
    standing: Standing | None = None
    """Of the whole job, from the one task that was to ask."""
    is_fragile: bool = False
    """Its release of NCCL may crash if it is asked, and the job has not allowed that."""


RAS = ReadingFormat("nccl_ras", 1, Ras)
