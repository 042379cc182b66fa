"""What came before now: the watchdog's evidence, earlier attempts, and the rate."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.daemons.slurm.says.messages import CANCELLATIONS, messages_in
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.schemas.evidence import Evidence, saved_evidence
from stepwire.schemas.frames import Batch, Frame, Notice, Output
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import age_text
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.judging import NO_PROGRESS, judge_step
from stepwire.srun.diagnosis.last_words import read_transcripts
from stepwire.srun.diagnosis.progress import SECOND_NS, Timeline
from stepwire.srun.diagnosis.ranks import Rank, ranks_of
from stepwire.srun.diagnosis.standstill import at_work
from stepwire.srun.progress.journals import recent_progress

_LAST_WORDS_SECONDS = {"ended": 3, "unknown": 3, "killed": 0, "hang": 90}
"""By the kind of verdict that the end alone gives: how long before the first exit a silence may break."""
_EARLIER_ATTEMPTS = 3
_REPEATS_BYTES = 8 << 20
"""How much of the journal heartbeats and retries may fill between the evidence and the end."""


def lasting_evidence(reader: JournalReader, state: StepState, kind: str) -> Evidence | None:
    """Evidence of a stall that lasted until the step began to end. Any other explains nothing."""
    evidence = saved_evidence(state.notices)
    if evidence is None or state.outcome is None or kind not in _LAST_WORDS_SECONDS:
        return None
    if kind == "killed" and not evidence.hung:
        return None
    exits = [task.exited_ns for task in state.tasks.values() if task.exited_ns > evidence.time_ns]
    ending_ns = min(exits, default=state.outcome.ended_ns) - _LAST_WORDS_SECONDS[kind] * 10**9
    position, wrote = evidence.position, False
    while isinstance(record := reader.read(position), Record) and record.time_ns < ending_ns:
        batch = record.content()
        frames = batch.frames if isinstance(batch, Batch) else []
        if any(map(_begins_the_end, frames)):
            break
        position, wrote = record.end, wrote or any(isinstance(frame, Output) for frame in frames)
        if position > evidence.position + _REPEATS_BYTES:
            return None
    if not isinstance(record, Record):
        return None
    if wrote:
        then, end = reader.state_at(position)
        if (
            Timeline(ranks_of(then, read_transcripts(reader, then, end), [])).last_news()[0]
            > evidence.time_ns
        ):
            return None
    return evidence


def _begins_the_end(frame: Frame) -> bool:
    if isinstance(frame, Notice):
        return frame.kind in ("watchdog", "cancel")
    return isinstance(frame, Output) and bool(messages_in(bytes(frame.data), *CANCELLATIONS))


def _plain_hang(seconds: float) -> Blame:
    return Blame("hang", [], f"no progress for {age_text(seconds)}, and no rank stands out", NO_PROGRESS)


def with_standing_hang(state: StepState, ranks: Sequence[Rank], blame: Blame, now_ns: int) -> Blame:
    """The watchdog has seen the job stand still for all of the user's limit, which one look cannot."""
    evidence = None if state.outcome or blame.kind in ("hang", "error") else saved_evidence(state.notices)
    if not (evidence and evidence.hung and blame.kind not in ("killed", "ended")):
        return blame
    seconds = (now_ns - evidence.time_ns) / SECOND_NS
    probes = [rank.probe for rank in ranks if rank.probe]
    if Timeline(ranks).last_news()[0] > evidence.time_ns or any(
        probe.file and probe.file_seconds < seconds for probe in probes
    ):
        return blame
    if any(rank.probe for rank in at_work(ranks, seconds, repeats=True)):
        return blame
    return replace(_plain_hang(evidence.quiet_seconds + seconds), evidence=blame.evidence[-1:])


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
        earlier = _plain_hang(evidence.quiet_seconds)
    clock = time.strftime("%H:%M:%S", time.localtime(evidence.time_ns / 1e9))
    later = f"; then {blame.words}" if blame.kind == "ended" else ""
    earlier.evidence.append(f"the watchdog saved this at {clock}, after {quiet} without progress{later}")
    return earlier, evidence.probes


def fall_of_rate(reader: JournalReader) -> list[str]:
    slowdown = recent_progress(reader).slowdown()
    return [str(slowdown)] if slowdown else []
