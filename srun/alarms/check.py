"""Judging a job as a whole, once no progress is known for as long as --hang-after allows."""

import time
from collections.abc import Collection

from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.fabric.journal.tail import find_tail
from stepwire.schemas import limits
from stepwire.schemas.errands import Check, Remark
from stepwire.schemas.evidence import Evidence, pack_evidence
from stepwire.schemas.frames import Batch, Output
from stepwire.schemas.ids import BATCH, StepKey, is_stderr
from stepwire.schemas.progress import Progress
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import age_text
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.case import Case
from stepwire.srun.diagnosis.gather.probes import probe_steps
from stepwire.srun.diagnosis.gather.steps import gather_steps
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.roster import ranks_of
from stepwire.srun.diagnosis.read.timeline import SECOND_NS
from stepwire.srun.diagnosis.read.work import at_work

_FIRST_STREAMS = 4
_FIRST_BYTES = 64 * limits.KIB
_SEARCHED_BYTES = 32 * limits.MIB


def _last_news_ns(reader: JournalReader, state: StepState, streams: Collection[int], since_ns: int) -> int:
    """By the collector's clock, and never too early. The streams are of different tasks."""
    most = _SEARCHED_BYTES // len(streams)
    size = min(_FIRST_BYTES, most)
    while True:
        tail = find_tail(reader, size, wanted=lambda _, stream: stream in streams, max_bytes=size)
        progress, times_ns, unread = Progress(), [], set(streams)
        for record in map(reader.read, tail.positions):
            if isinstance(record, Record) and isinstance(batch := record.content(), Batch):
                times_ns.append(record.time_ns)
                for frame in batch.frames:
                    if isinstance(frame, Output) and frame.stream in streams:
                        unread.discard(frame.stream)
                        data = bytes(frame.data[max(0, tail.starts[frame.stream] - frame.offset) :])
                        progress.add_output(
                            (frame.stream, frame.rank), data.decode(errors="replace"), record.time_ns
                        )
        # What the journal has lost may have been progress.
        news_ns = max([progress.last_ns(), *(state.streams[each].last_output_ns for each in unread)])
        # Where the reading begins, a heartbeat looks new too.
        misled = tail.partial and times_ns and since_ns < news_ns <= times_ns[len(times_ns) // 2]
        if not misled or size >= most:
            return max(news_ns, times_ns[0] if tail.partial and times_ns else 0)
        size = min(most, size * 8)


def _output_progress_ns(reader: JournalReader, state: StepState, since_ns: int) -> int:
    """Any after that time will do."""
    written = {stream: known.last_output_ns for stream, known in state.streams.items()}
    recent = sorted((each for each in written if written[each] > since_ns), key=lambda each: -written[each])
    news_ns = max([state.info.started_ns, *(each for each in written.values() if each <= since_ns)])
    for group in (recent[:_FIRST_STREAMS], recent[_FIRST_STREAMS:]):
        for channel in (False, True):
            if streams := {each for each in group if is_stderr(each) == channel}:
                news_ns = max(news_ns, _last_news_ns(reader, state, streams, since_ns))
        if news_ns > since_ns:
            break
    return news_ns


class _Job:
    """It is looked at no closer than it must be: first its output, then its files, and last its stacks."""

    def __init__(self, backend: Backend, step: StepKey, check: Check, *, alone: bool = False) -> None:
        self._backend, self._check, catalog = backend, check, backend.catalog()
        self._job = catalog.job(step.job)
        keys = [step] if alone else [key for key in catalog.steps(step.job) if key.attempt == step.attempt]
        states = {key: catalog.state(key) for key in keys}
        self._running = running = {key: state for key, state in states.items() if not state.outcome}
        now_ns = catalog.now_ns(next(iter(running), step))
        since_ns = now_ns - int((check.limit_seconds + check.paused_seconds) * SECOND_NS)
        times_ns = [state.outcome.ended_ns for state in states.values() if state.outcome]
        times_ns += [_output_progress_ns(catalog.reader(key), running[key], since_ns) for key in running]
        streams = (each for state in running.values() for each in state.streams.values())
        self._repeats = any(each.last_output_ns > since_ns for each in streams)
        self.seconds = max(0, now_ns - max(times_ns)) / SECOND_NS
        """Since the last progress, at least."""
        self.probes: dict[StepKey, list[TaskProbe]] = {}
        self.working: list[tuple[StepKey, Rank]] = []
        self.look(stacks=False, asked=False)

    @property
    def stalled(self) -> bool:
        return bool(self._running) and self.seconds >= self._check.limit_seconds + self._check.paused_seconds

    def look(self, *, stacks: bool, asked: bool) -> None:
        if not self.stalled:
            return
        self.working = []
        for key, found in probe_steps(self._backend, list(self._running), stacks=stacks, asked=asked).items():
            self.probes[key] = probes = [] if isinstance(found, str) else found
            self.seconds = min([self.seconds, *(each.file_seconds for each in probes if each.file)])
            ranks = ranks_of(Case(job=self._job, state=self._running[key], now_ns=0, probes=probes))
            working = at_work(ranks, self._check.limit_seconds, repeats=self._repeats)
            self.working += [(key, rank) for rank in working]


def _doubt(key: StepKey, rank: Rank) -> str:
    who = f"task {rank.task} of step {key}" if rank.number is None else f"rank {rank.number} of step {key}"
    if key.step == BATCH and not (rank.probe and rank.probe.rank is not None):
        who = "the batch script"
    return f"{who} {'may be at work' if rank.probe else 'could not be looked at'}"


def judge_job(
    backend: Backend, step: StepKey, check: Check, *, acts: bool, alone: bool = False
) -> list[Remark]:
    """What the hub is to know. `acts` says that a hang would end the job. `alone` judges one step."""
    job = _Job(backend, step, check, alone=alone)
    asleep = [rank.probe for _, rank in job.working if rank.probe and rank.probe.activity == "sleeping"]
    if job.stalled and asleep and not (check.postponed or check.told):
        # Looks learn of a rest some time after it began, and it too must last for the limit.
        rested_seconds = min(each.rested_seconds for each in asleep)
        return [Remark("postpone", seconds=check.limit_seconds - rested_seconds)]
    if job.stalled and check.told == "hung" and not acts:
        return []
    job.look(stacks=True, asked=acts)
    if not job.stalled:
        return [Remark("progress", seconds=job.seconds)]
    if check.told and job.working:
        return []
    seconds = job.seconds - check.paused_seconds
    remarks = []
    for key, found in job.probes.items():
        evidence = Evidence(
            time_ns=time.time_ns(),
            position=backend.catalog().reader(key).state_at()[1],
            quiet_seconds=seconds,
            hung=not job.working,
            probes=found,
        )
        remarks.append(Remark("evidence", seconds=seconds, step=key.step, evidence=pack_evidence(evidence)))
    text = f"the job has made no progress for {age_text(seconds)}"
    probes = [each for found in job.probes.values() for each in found]
    errors = [] if any(each.stacks for each in probes) else [each.stack_error for each in probes]
    blind = next((f" ({error})" for error in errors if error), "")
    if job.working:
        return [*remarks, Remark("quiet", f"{text}, but {_doubt(*job.working[0])}{blind}")]
    return [*remarks, Remark("hung", text + blind)]


def is_hung(backend: Backend, step: StepKey, check: Check) -> bool:
    job = _Job(backend, step, check)
    if job.working:  # only stacks tell waiting from work
        job.look(stacks=True, asked=True)
    return job.stalled and not job.working


def has_idle_launcher(backend: Backend, step: StepKey) -> bool:
    """Such as a torchrun that has no workers just now, and may be about to start them again."""
    ranks = ranks_of(gather_steps(backend.catalog(), [step], backend, stacks=False, asked=False).steps[0])
    busy = {
        rank.task for rank in ranks if rank.number is not None and rank.probe and rank.probe.rank is not None
    }
    return any(rank.number is None and rank.state == "running" and rank.task not in busy for rank in ranks)
