"""Finding the ranks of a step, each with its lines, its errors and its exit."""

import re
from collections.abc import Sequence
from signal import SIGKILL, SIGTERM

from msgspec.structs import replace

from stepwire.schemas.ids import BATCH
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.srun.diagnosis.case import Case
from stepwire.srun.diagnosis.read.errors import find_errors
from stepwire.srun.diagnosis.read.groups import task_state
from stepwire.srun.diagnosis.read.launchers import (
    MPIRUN,
    TORCH_LAUNCHER,
    by_signature,
    reported_exits,
    torchruns_table,
)
from stepwire.srun.diagnosis.read.prefixes import by_prefix
from stepwire.srun.diagnosis.read.ranks import Rank, note_exit, note_report, place_neighbours
from stepwire.srun.diagnosis.read.remarks import with_remarks
from stepwire.srun.diagnosis.read.stacks import LAUNCHER_FRAME
from stepwire.srun.diagnosis.transcript import Transcript

_HOST = re.compile(
    r"^(?:\[([\w.-]+):\d+\] \*\*\* (?:Process rec|MPI_ERR_)|([\w.-]+):\d+:\d+ \[\d+\] )", re.MULTILINE
)
_SENT_BY_SLURM = (SIGKILL, SIGTERM)
_SUSPICIOUS_LINES = 200
_LEAST_SUSPICIOUS_LINES = 40
_ALL_SUSPICIOUS_LINES = 20_000


def ranks_of(case: Case) -> list[Rank]:
    state, probed = case.state, {probe.task: probe for probe in case.probes}
    by_task: dict[int, list[tuple[int | None, Transcript]]] = {task: [] for task in state.tasks}
    for (task, worker, _), transcript in case.transcripts.items():
        by_task.setdefault(task, []).append((worker, transcript))
    ranks = [
        rank
        for task in sorted(state.tasks)
        for rank in _of_task(state, task, [] if state.info.mixed else by_task[task], probed.get(task))
    ]
    if state.info.mixed and ranks:
        ranks = _with_mixed_lines(state, ranks, [each for written in by_task.values() for each in written])
    if case.remarks is not None:
        ranks = with_remarks(ranks, case.remarks, case.local_ranks)
    _read_their_lines(case, ranks)
    return [rank for rank in ranks if not case.gave_remarks or rank.is_script or rank.number is None]


def _read_their_lines(case: Case, ranks: Sequence[Rank]) -> None:
    state = case.state
    most_lines = max(
        _LEAST_SUSPICIOUS_LINES, min(_SUSPICIOUS_LINES, _ALL_SUSPICIOUS_LINES // max(1, len(ranks)))
    )
    for rank in ranks:
        errors = (error for each in rank.transcripts for error in find_errors(each, most_lines))
        rank.errors = sorted(errors, key=lambda error: error.time_ns)
        if state.info.mixed and rank.task < 0:  # one task's complaint does not outdate another's error
            rank.errors = [
                each for each in rank.errors if each.certain and not each.consequence
            ] or rank.errors
        rank.node = rank.node or _own_host(rank)
        is_unheard = not case.has_all_ranks or (
            rank.number == rank.task and state.may_have_written(rank.task)
        )
        rank.unheard = not rank.transcripts and is_unheard


def _own_host(rank: Rank) -> str:
    """As Open MPI and NCCL put it before their lines. Those of NCCL in mixed lines may be any rank's."""
    found = (match for each in rank.transcripts if "]" in each.text for match in _HOST.finditer(each.text))
    hosts = {
        match[1] or match[2] for match in found if match[1] or not (rank.is_script or rank.number is None)
    }
    return hosts.pop() if len(hosts) == 1 else ""


def _with_mixed_lines(
    state: StepState, ranks: list[Rank], written: Sequence[tuple[int | None, Transcript]]
) -> list[Rank]:
    """A line is a rank's if it says so, or if no other rank has failed by itself."""
    pool = Rank(number=None, task=-1, node="", state="ended" if state.outcome else "running")
    told = _of_task(state, min(state.tasks), written, None)
    launches = any(TORCH_LAUNCHER.search(each.text) for _, each in written)
    launches |= any(rank.number is None for rank in ranks)
    for rank in ranks if launches else ():
        rank.number = rank.number if rank.probe and rank.probe.rank is not None else None
    by_number = {rank.number: rank for rank in ranks if rank.number is not None}
    for _, transcript in written:
        for number, part in by_prefix(transcript).items():
            if number is not None and number not in by_number:
                ranks.append(by_number.setdefault(number, replace(pool, number=number, transcripts=[])))
            (pool if number is None else by_number[number]).transcripts.append(part)
    for each in told if launches else ():  # torchrun's table has its workers' exits
        if each.number is not None and each.exit:
            if each.number not in by_number:
                ranks.append(
                    by_number.setdefault(each.number, replace(pool, number=each.number, transcripts=[]))
                )
            note_exit(by_number[each.number], each.exit, each.ended_ns)
            by_number[each.number].dismissed = each.dismissed
    _hand_out(pool, ranks, launches=launches)
    return [*ranks, pool]


def _hand_out(pool: Rank, ranks: Sequence[Rank], *, launches: bool) -> None:
    failed = [rank for rank in ranks if rank.state == "failed" and rank.signal not in _SENT_BY_SLURM]
    if len(failed) == 1 and not launches and not failed[0].transcripts:
        failed[0].transcripts, pool.transcripts = pool.transcripts, []
    elif any(error.certain for each in pool.transcripts for error in find_errors(each, _SUSPICIOUS_LINES)):
        pool.ended_ns = min((rank.ended_ns for rank in failed), default=0)  # later lines are those of others
        for rank in failed:  # what it said cannot be told, which is not to say that it said nothing
            rank.state = rank.state if rank.transcripts or rank.signal else "ended"


class _Task:
    """Finds the workers of one task, if it launches any."""

    def __init__(self, state: StepState, task: int, probe: TaskProbe | None) -> None:
        known, node, how = state.tasks[task], state.node_of_task(task), task_state(state, task)
        self.whole = Rank(
            number=task,
            task=task,
            node=node,
            state=how,
            exit=known.exit,
            ended_ns=known.exited_ns,
            probe=probe,
        )
        self.workers: dict[int, Rank] = {}
        self.launches = any(
            LAUNCHER_FRAME.search(each) for stack in (probe.stacks if probe else ()) for each in stack
        )
        self.tabled = False

    def worker(self, number: int | None) -> Rank:
        whole = self.whole
        if number is not None and number not in self.workers:
            over = "ended" if whole.state == "failed" else whole.state
            self.workers[number] = Rank(
                number=number, task=whole.task, node=whole.node, state=over, ended_ns=whole.ended_ns
            )
        return whole if number is None else self.workers[number]

    def read_torchrun(self) -> None:
        for each in self.whole.transcripts:
            self.launches |= bool(TORCH_LAUNCHER.search(each.text))
            for row in (rows := torchruns_table(each)):
                self.tabled = True
                note_report(self.worker(row.rank), row)
            place_neighbours(self.workers, rows)

    def read_other_launchers(self) -> None:
        mixed, self.whole.transcripts = self.whole.transcripts, []
        for each in mixed:
            self.launches |= bool(MPIRUN.search(each.text))
            for signer, part in by_signature(each).items():
                self.launches |= signer is not None
                self.worker(signer).transcripts.append(part)
            for row in reported_exits(each):
                note_report(self.worker(row.rank), row)

    def add_watched(self, state: StepState) -> None:
        """The workers that its publisher has seen start and end."""
        for number, seen in state.workers.items():
            if seen.task == self.whole.task:
                self.launches, rank = True, self.worker(number)
                rank.transcripts = [each.since(seen.started_ns) for each in rank.transcripts]
                rank.transcripts = [each for each in rank.transcripts if each.times_ns]
                if seen.ended_ns:
                    rank.state = "ended"
                    note_exit(rank, seen.exit or rank.exit, seen.ended_ns)
        listed = [each.ended_ns for each in self.workers.values() if each.state == "failed"]
        for rank in self.workers.values():
            # Torchrun's table has every worker that failed. The exit of another may have escaped us.
            unlisted = self.tabled and listed and rank.ended_ns < min(listed)
            if rank.state == "ended" and not rank.exit and (self.whole.state == "completed" or unlisted):
                rank.state = "completed"


def _of_task(
    state: StepState, task: int, written: Sequence[tuple[int | None, Transcript]], probe: TaskProbe | None
) -> list[Rank]:
    found = _Task(state, task, probe)
    whole, workers = found.whole, found.workers
    for number, transcript in written:
        for named, part in by_prefix(transcript).items():
            found.worker(named if number is None else number).transcripts.append(part)
    found.read_torchrun()
    # Only a step's one task is sure to count its ranks from 0.
    if state.info.task_count == 1 and whole.state != "completed":
        found.read_other_launchers()
    found.add_watched(state)
    for probed in probe.workers if probe else ():
        if probed.rank is not None:
            found.launches, rank = True, found.worker(probed.rank)
            rank.probe, rank.state, rank.exit = probed, "running", None
    if found.launches or len(workers) > 1 or any(each.exit for each in workers.values()):
        whole.number = None
        return [*(workers[number] for number in sorted(workers)), whole]
    for number, only in workers.items():
        whole.number = number
        whole.transcripts += only.transcripts
    whole.is_script = state.info.key.step == BATCH and whole.number == task
    return [whole]
