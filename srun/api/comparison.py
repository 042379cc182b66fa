"""What `stepwire diff` shows, for programs."""

from stepwire.srun.comparison.result import Comparison
from stepwire.srun.reading.targets import Name


def diff(a: Name = None, b: Name = None, *, backend: str | None = None) -> Comparison:
    """What changed from run `a` to run `b`. One job alone is compared with the last good run of its name."""
    from stepwire.srun.comparison.choosing import choose_runs
    from stepwire.srun.comparison.compare import compare

    return compare(*choose_runs(a, b, backend))
