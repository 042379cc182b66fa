"""The usage of the steps that may decide, and the job's own step at which its memory began to grow."""

from collections.abc import Sequence

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.reader import JournalReader
from stepwire.schemas import limits
from stepwire.schemas.progress import STEP
from stepwire.srun.diagnosis.case import Case
from stepwire.srun.progress.journals import frames_between
from stepwire.srun.usage.history import read_usage
from stepwire.srun.usage.memory import growths

_RANKS = 4096
_GROWTHS = 4
_SEARCHED_BYTES = limits.MIB
_NEAR = 0.2
"""As a share of the time for which it grew."""


def _step_at(reader: JournalReader, time_ns: int, until_ns: float) -> int | None:
    start, left = reader.position_before(time_ns), _SEARCHED_BYTES
    for frame in frames_between(reader, start, start + 2 * limits.SEGMENT_BYTES):
        if frame.time_ns > until_ns or left <= 0:
            break
        if frame.time_ns >= time_ns:
            left -= len(frame.data)
            if match := STEP.search(bytes(frame.data).decode(errors="replace")):
                return int(match[2] or match[3])
    return None


def add_usage(catalog: Catalog, cases: Sequence[Case]) -> None:
    """Steps that went wrong come first, and the newest, since thousands of ranks take a second."""
    left = _RANKS

    def has_completed(case: Case) -> bool:
        return bool(case.state.outcome and case.state.outcome.state == "COMPLETED")

    for case in sorted(reversed(cases), key=has_completed):
        if left > 0 and any(each.usage_at >= 0 for each in case.state.sources):
            reader = catalog.reader(case.state.info.key)
            case.usage = read_usage(reader, case.state)
            left -= len(case.usage.members) + len(case.usage.nodes)
            if (
                any(task.exit and task.exit.failed for task in case.state.tasks.values())
                or case.state.outcome
            ):
                found = growths(case.usage)[: 0 if has_completed(case) else _GROWTHS]
                case.growths = [
                    (each, _step_at(reader, each.start_ns, each.start_ns + each.seconds * _NEAR * 1e9))
                    for each in found
                ]
