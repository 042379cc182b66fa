"""What viewers draw: a run's series, and where it stands. No I/O."""

import math
from typing import Literal

from msgspec import Struct

from stepwire.schemas.text import age_text

Axis = Literal["step", "epoch", "sample"]
Curve = list[tuple[float, float]]


class Border(Struct, frozen=True):
    """Where an attempt or an epoch begins."""

    x: float
    kind: Literal["attempt", "epoch", "restart"]
    """At a restart the steps go back, and the output does not say why."""
    number: int


class Series(Struct, frozen=True, kw_only=True):
    name: str
    axis: Axis
    points: Curve
    """Finite values by rising x, which may repeat. Of a long run some 2,000, with each stretch's extremes."""
    not_finite: Curve = []
    """NaN and infinite values, each at its own x. Of a long row of them, the first is always there."""
    borders: list[Border] = []
    warnings: list[str] = []
    """Sentences on what is a guess. Show them with the plot."""
    count: int = 0
    """Before thinning."""
    is_curve: bool = True
    """Not a setting that is printed once by each rank, nor a number that never changes."""
    source: str = ""
    """The trainer's file that it is from. Empty for the job's output."""

    @property
    def last(self) -> float | None:
        """It may be NaN or infinite."""
        return max([*self.not_finite[-1:], *self.points[-1:]], key=lambda each: each[0], default=(0, None))[1]


class Position(Struct, frozen=True):
    """Where a run is. None is not known."""

    step: int | None = None
    total: int | None = None
    rate: float | None = None
    loss: float | None = None
    epoch: float | None = None
    """Only if the steps start again in each."""

    def words(self, running: bool) -> list[str]:
        words = [] if self.epoch is None else [f"epoch {self.epoch:g}"]
        if self.step is not None:
            words.append(f"step {self.step}" + (f"/{self.total}" if self.total else ""))
        if self.loss is not None:
            words.append(f"loss {self.loss:.4g}")
        if self.rate:
            words.append(f"{self.rate:.3g} it/s" if self.rate >= 1 else f"{1 / self.rate:.3g} s/it")
            if (
                running
                and self.epoch is None
                and self.step is not None
                and self.total
                and self.total > self.step
            ):
                words.append(f"{age_text((self.total - self.step) / self.rate)} left")
        return words


class RunCurves(Struct, frozen=True, kw_only=True):
    """Of one job with all its attempts, one member of an array, or one file."""

    name: str
    """As commands take it: 12, 7_3, 12.0, or a file's path."""
    job: int | None = None
    """None for a file that was named."""
    is_running: bool = False
    series: dict[str, Series] = {}
    """The training loss first, then the rate, then those given most often."""
    loss: str | None = None
    """The name of the training loss."""
    position: Position = Position()
    remarks: list[str] = []
    """What happened: the loss became NaN, the rate fell."""
    warnings: list[str] = []
    """What is missing or in doubt for the whole run. Each series has its own too."""


class Member(Struct, frozen=True, kw_only=True):
    name: str
    """That of its `RunCurves`."""
    settings: dict[str, str] = {}
    """Its values of those of `Sweep.settings` that it has."""
    state: str = ""
    """Empty for a file."""
    cause: str = ""
    last: float | None = None
    """It may be NaN or infinite."""
    best: float | None = None
    best_at: float | None = None
    """On its series' axis."""

    @property
    def has_diverged(self) -> bool:
        return self.last is not None and not math.isfinite(self.last)


class Sweep(Struct, frozen=True, kw_only=True):
    metric: str
    """The series that `last` and `best` are of."""
    higher_is_better: bool
    settings: list[str]
    """The names of what differs between members, such as --lr."""
    members: list[Member]
