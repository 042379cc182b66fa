"""The one answer to "what is wrong with this job?"."""

from typing import Literal

from msgspec import Struct

Kind = Literal["error", "killed", "hang", "straggler", "diverged", "ended", "healthy", "unknown"]


class Verdict(Struct, frozen=True, kw_only=True):
    """What happened to a job, and which ranks are to blame. All its text is printable."""

    kind: Kind
    summary: str
    """The verdict as one sentence."""
    ranks: list[int] = []
    """Global ranks. Empty if none is to blame, or if the evidence does not say which."""
    nodes: list[str] = []
    cause: str = ""
    """The error, the signal, or the function and its place."""
    evidence: list[str] = []
    step: str | None = None
    """The step that the ranks belong to, as JOB.STEP."""

    @property
    def lines(self) -> list[str]:
        """The sentence, then the evidence."""
        return [self.summary, *(f"  {line}" for line in self.evidence)]
