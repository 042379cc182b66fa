"""A verdict on one step, before its ranks are put into words."""

from collections.abc import Sequence, Sized

from msgspec import Struct

from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.verdict import Kind


class Blame(Struct):
    kind: Kind
    guilty: list[Rank]
    words: str
    """What follows the ranks' names in the sentence. Without ranks, all of it."""
    cause: str = ""
    evidence: list[str] = []
    time_ns: int = 0
    record: list[str] = []
    """The lines of the error."""
    nodes: list[str] = []
    """Those that are to blame, where no rank is."""


def verb(subjects: Sized, singular: str, plural: str) -> str:
    return singular if len(subjects) == 1 else plural


def others(ranks: Sequence[Rank]) -> str:
    return f"{len(ranks)} other {verb(ranks, 'rank', 'ranks')}"
