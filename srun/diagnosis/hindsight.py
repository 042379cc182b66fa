"""What came before now: the watchdog's evidence, earlier attempts, and the rate."""

import time

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.schemas.evidence import Evidence, saved_evidence
from stepwire.schemas.frames import Batch, Notice, Output
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import age_text
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.judging import judge_step
from stepwire.srun.diagnosis.last_words import read_transcripts
from stepwire.srun.diagnosis.ranks import ranks_of
from stepwire.srun.progress.journals import recent_progress

_LAST_WORDS_SECONDS = {"ended": 3, "unknown": 3, "killed": 0, "hang": 90}
"""By the kind of verdict that the end alone gives: how long before the first exit a silence may break."""
_EARLIER_ATTEMPTS = 3


def lasting_evidence(reader: JournalReader, state: StepState, kind: str) -> Evidence | None:
    """Evidence of a silence that lasted until the step began to end. Any other explains nothing."""
    evidence = saved_evidence(state.notices)
    if evidence is None or state.outcome is None or kind not in _LAST_WORDS_SECONDS:
        return None
    if kind == "killed" and not evidence.hung:
        return None
    exits = [task.exited_ns for task in state.tasks.values() if task.exited_ns > evidence.time_ns]
    ending_ns = min(exits, default=state.outcome.ended_ns) - _LAST_WORDS_SECONDS[kind] * 10**9
    position = evidence.position
    while isinstance(record := reader.read(position), Record) and record.time_ns < ending_ns:
        position, batch = record.end, record.content()
        for frame in batch.frames if isinstance(batch, Batch) else ():
            if isinstance(frame, Notice) and frame.kind in ("watchdog", "cancel"):
                return evidence
            if isinstance(frame, Output):
                return evidence if b"CANCELLED AT" in bytes(frame.data) else None
    return evidence if isinstance(record, Record) else None


def earlier_hangs(catalog: Catalog, key: StepKey) -> list[str]:
    """Notes on the attempts before this step's."""
    attempts = {
        earlier.attempt
        for earlier in catalog.steps(key.job)
        if key.attempt - _EARLIER_ATTEMPTS <= earlier.attempt < key.attempt
        and any(notice.kind == "hang" for notice in catalog.state(earlier).notices)
    }
    if not attempts:
        return []
    listed = ", ".join(map(str, sorted(attempts)))
    return [f"it hung before, in attempt {listed}: see `stepwire why {key.job} --attempt {max(attempts)}`"]


def with_evidence(
    job: Job, reader: JournalReader, state: StepState, blame: Blame
) -> tuple[Blame, list[TaskProbe]] | None:
    """The step as it was judged while it stood still, and what its processes did then."""
    evidence = lasting_evidence(reader, state, blame.kind)
    if evidence is None:
        return None
    then, end = reader.state_at(evidence.position)
    ranks = ranks_of(then, read_transcripts(reader, then, end), evidence.probes)
    earlier = judge_step(job, then, ranks, evidence.time_ns)
    quiet = age_text(evidence.quiet_seconds)
    if earlier.kind not in ("hang", "error"):
        if not evidence.hung:
            return blame, evidence.probes
        earlier = Blame("hang", [], f"no task wrote for {quiet}, and no rank stands out", "silence")
    clock = time.strftime("%H:%M:%S", time.localtime(evidence.time_ns / 1e9))
    later = f"; then {blame.words}" if blame.kind == "ended" else ""
    earlier.evidence.append(f"the watchdog saved this at {clock}, after {quiet} of silence{later}")
    return earlier, evidence.probes


def fall_of_rate(reader: JournalReader) -> list[str]:
    slowdown = recent_progress(reader).slowdown()
    return [str(slowdown)] if slowdown else []
