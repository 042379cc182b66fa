"""All that is read of one step. Causes see nothing else."""

from functools import cached_property

from stepwire.daemons.slurm.says.listings import OUT_OF_MEMORY_REASON
from stepwire.daemons.slurm.says.messages import CANCELLATIONS, Event, Message
from stepwire.schemas.frames import Exit
from stepwire.schemas.jobs import UNKNOWN
from stepwire.srun.diagnosis.case import Case
from stepwire.srun.diagnosis.read.faults import Fault, first_kills, last_errors, own_faults, read_complaints
from stepwire.srun.diagnosis.read.flight import Flight
from stepwire.srun.diagnosis.read.look import Look
from stepwire.srun.diagnosis.read.loss import first_bad_loss
from stepwire.srun.diagnosis.read.mixed_lines import MixedLines
from stepwire.srun.diagnosis.read.nccl import NcclFacts
from stepwire.srun.diagnosis.read.roster import ranks_of
from stepwire.srun.diagnosis.read.statements import (
    Statement,
    among,
    read_ending,
    read_statements,
    since_last_restart,
)
from stepwire.srun.diagnosis.read.timeline import Timeline
from stepwire.srun.diagnosis.read.whereabouts import activity


class Facts:
    def __init__(self, case: Case) -> None:
        self.case, self.outcome = case, case.state.outcome
        self.ranks = ranks = ranks_of(case)
        self.statements = since_last_restart(read_statements(case, ranks), ranks)
        self.timeline = Timeline(ranks, of_journal=case.has_all_ranks)
        self.errors = last_errors([rank for rank in ranks if not rank.is_aside], self.timeline)
        """The one that each rank has ended or stopped with."""
        self.completed = self._has_completed()
        if self.completed:
            self._forget_what_it_survived()
        is_clean = self.completed and not self.errors
        self.nccl = NcclFacts([] if is_clean else ranks, self.timeline)
        self.mixed = MixedLines(case, ranks, self.statements)
        self.ending = None if self.completed else read_ending(case, ranks, self.errors, self.statements)
        has_failed = bool(self.last_said(Event.TASK_DIED, Event.CLOSED))
        self.faults = [] if is_clean else own_faults(ranks, self.errors, has_failed)
        self.complaints = read_complaints(ranks, self.errors)
        self.bad_loss = first_bad_loss(case.earlier_output or self.timeline.transcripts)
        self.held_back = not self.outcome and any(activity(rank) == "back-pressure" for rank in ranks)
        runs = not (self.outcome or self.ending or self.held_back)
        self.now = Look(case, ranks, self.errors, self.timeline) if runs else None
        self.seen: Facts = Facts(case.then) if case.then and not self.completed else self
        """These, or of a step that has ended, those of the time when its evidence was saved."""
        self.look: Look | None = self.seen.now

    @cached_property
    def starved(self) -> set[int]:
        """Tasks for which srun names the memory limit."""
        reports = (each for each in self.statements if each.message.is_of_memory and not each.outlived)
        return {task for each in reports for task in each.message.tasks}

    @cached_property
    def flight(self) -> Flight:
        return Flight(self.case, self.ranks, self.nccl.waits, self.timeline)

    @cached_property
    def kills(self) -> list[Fault]:
        accused = {fault.rank for fault in self.faults}
        return [
            each for each in first_kills(self.ranks, self.errors, self.starved) if each.rank not in accused
        ]

    @property
    def most_were_killed(self) -> bool:
        return len(self.kills) * 2 > len(self.ranks)

    def _has_completed(self) -> bool:
        """Where nothing else tells, a scheduler's closing statement does."""
        if self.outcome and self.outcome.state == UNKNOWN:
            said = among(self.statements, Event.CLOSED, Event.MEMORY, *CANCELLATIONS)[-1:]
            crashes = [
                (each.time_ns, each.end) for rank in self.ranks for each in rank.errors if each.is_fatal
            ]
            return any(
                each.message.event is Event.CLOSED and each.message.exit == Exit() and not each.outlived
                for each in said
                if each.leads or max(crashes, default=each.place) <= each.place
            )
        return bool(self.outcome and self.outcome.state == "COMPLETED") and not any(
            rank.state == "failed" for rank in self.ranks
        )

    def _forget_what_it_survived(self) -> None:
        """A pipe into `tee` hides exit codes. But a job whose ranks end by losing their peers has failed."""
        final = (error for rank, error in self.errors.items() if error.record[-1].strip() in rank.last_line)
        lost = sum(each.certain and each.consequence and each.is_traceback for each in final)
        self.statements, self.errors = [], self.errors if lost * 2 >= len(self.ranks) else {}
        for rank in self.errors:
            rank.state, rank.exit = "ended", None

    def overruled(self, outlived: list[Fault]) -> list[Fault]:
        """An error that did not end its rank gives way to a rare fault that did."""
        fatal = sum(not each.outlived for each in self.faults) + len(self.kills) * (not self.most_were_killed)
        return outlived if fatal * 2 < sum(rank.number is not None for rank in self.ranks) else []

    def last_said(self, *events: Event) -> list[Statement]:
        """What was said of a step that went wrong, and after which that made no more progress."""
        case = self.case
        if not self.outcome or (case.job.state == "COMPLETED" and (case.ends_job or not case.has_all_ranks)):
            return []
        return [each for each in among(self.statements, *events) if not each.outlived]

    @cached_property
    def out_of_memory(self) -> Statement | None:
        """The scheduler's word that it has killed a process for that."""
        said = self.last_said(Event.MEMORY)
        if self.case.ends_job and self.case.job.reason == OUT_OF_MEMORY_REASON:
            said.append(Statement(Message(Event.MEMORY, 0, 0, "OUT_OF_MEMORY"), self.case.now_ns))
        return max(said, key=lambda each: bool(each.message.subject), default=None)
