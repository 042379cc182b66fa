"""What a cause has found, before its ranks are put into words."""

from collections.abc import Collection, Hashable, Iterator, Sequence, Sized

from msgspec import Struct

from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.verdict import Kind, Party


class Finding(Struct, eq=False):
    kind: Kind
    guilty: Sequence[Rank]
    words: str
    """What follows the ranks' names in the sentence. Without ranks, all of it."""
    cause: str = ""
    evidence: Sequence[str] = ()
    time_ns: int = 0
    record: Sequence[str] = ()
    """The lines of the error."""
    nodes: Sequence[str] = ()
    """Those that are to blame, where no rank is."""
    basis: Hashable = None
    """The fact that it rests on."""
    explains: Collection[Hashable] = ()
    """Facts that only follow from it. A finding that rests on one of them is a victim."""
    remark: str = ""
    """A line for the evidence, if another finding decides."""
    source: str = ""
    """Of its evidence. A remark from the same source as the deciding finding would only repeat it."""
    fault: Party = "unknown"
    advice: Sequence[str] = ()
    """To be typed. {job} stands for the job's id."""
    is_vague: bool = False
    """It says that something is wrong, and another step may say what."""


Findings = Iterator[Finding]


def verb(subjects: Sized, singular: str, plural: str) -> str:
    return singular if len(subjects) == 1 else plural


def others(ranks: Sized) -> str:
    return f"{len(ranks)} other {verb(ranks, 'rank', 'ranks')}"
