"""What is kept of a dump of PyTorch's Flight Recorder."""

from msgspec import Struct


class Call(Struct, frozen=True):
    number: int
    """It counts the collectives of its group."""
    operation: str
    sizes: str
    """The number of elements of each input."""
    created_ns: int
    is_open: bool
    stack: list[str]


class ProcessGroup(Struct, frozen=True):
    name: str
    is_default: bool
    members: list[int]
    """Gloo does not list them."""
    calls: list[Call]
    """The first that are open, and the last."""


class Dump(Struct, frozen=True):
    """One without times could not be read."""

    source: int
    rank: int
    written_ns: int
    groups: list[ProcessGroup] = []
    transfers: bool = False
    """A send or a receive is open."""
    first_ns: int = 0
    last_ns: int = 0
    """When its oldest and its newest entry were made."""


class Dumps(Struct, frozen=True):
    """Those with one prefix that were written in a step's time. They may still be another job's."""

    prefix: str
    is_shared: bool
    """Any of the user's jobs may write there."""
    dumps: list[Dump]
