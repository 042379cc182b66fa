"""The numbers of one line, state of a bar or row of a trainer's file, and the loop that they belong to."""

from msgspec import Struct

from stepwire.schemas.ids import StepKey


class Loop(Struct, eq=False, gc=False):
    """Lines of one writer and one wording, which count the same steps."""

    key: StepKey | None
    """None in a trainer's file."""
    stream: int = 0
    worker: int | None = None
    """Its rank, if the task is a launcher or the line names one."""
    wording: tuple[str, str, str] = ("line", "", "")
    """Its kind, its title and the name of its loss, or else its first name."""
    total: float | None = None
    is_aside: bool = False
    source: str = ""
    attempt: int = 0

    @property
    def is_bar(self) -> bool:
        return self.wording[0] == "bar"

    @property
    def is_record(self) -> bool:
        return self.wording[0] == "record"


class Sample(Struct, gc=False):
    loop: Loop
    time_ns: int
    step: float | None
    total: float | None
    epoch: float | None
    names: tuple[str, ...]
    values: tuple[float, ...]
    """There may be more of them than names."""
    is_lent: bool = False
    """Its step is that of another line."""

    def named(self) -> dict[str, float]:
        return dict(zip(self.names, self.values, strict=False))
