"""The verdict on one step, and the choice among a job's steps. No I/O."""

from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.daemons.slurm.says.messages import CANCELLATIONS, OUT_OF_MEMORY, Event, messages_in
from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import age_text, printable
from stepwire.srun.diagnosis import stalls
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.divergence import divergence
from stepwire.srun.diagnosis.errors import Error
from stepwire.srun.diagnosis.failures import find_failure, last_errors, left_early
from stepwire.srun.diagnosis.messages import Meaning
from stepwire.srun.diagnosis.progress import SECOND_NS, Timeline
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.slurms_lines import cancellations
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.diagnosis.wording import clip, node_list
from stepwire.srun.logfiles.catalog import has_files_for_nodes

LEAST_STALL_SECONDS = 3.0
USUAL_PAUSES = 3
NO_PROGRESS = "silence"
"""The cause of a hang that the watchdog has found, and in which no rank stands out."""
_ENDINGS = {
    "TIMEOUT": "reached its time limit",
    "PREEMPTED": "was preempted",
    "REQUEUED": "was requeued",
    "CANCELLED": "was cancelled",
}
_DUE_TO = {Event.TIME_LIMIT: "TIMEOUT", Event.PREEMPTED: "PREEMPTED", Event.REQUEUED: "REQUEUED"}
_URGENCY = ("error", "killed", "hang", "diverged", "straggler", "ended", "unknown", "healthy")


def judge_step(job: Job, state: StepState, ranks: Sequence[Rank], now_ns: int) -> Blame:
    progress = Timeline(ranks)
    errors = last_errors(ranks, progress)
    diverged = divergence(ranks)
    if state.outcome and state.outcome.state == "COMPLETED" and not any(r.state == "failed" for r in ranks):
        return _behind_exit_code_0(ranks, errors) or diverged or Blame("healthy", [], "all ranks completed")
    ending, ending_ns = _ending(job, state, ranks)
    if ending == "CANCELLED" and job.state != "CANCELLED" and _ended_itself(ranks, errors, ending_ns or 0):
        ending_ns = None
    if ending_ns is not None and not progress.timed:
        ending_ns += SECOND_NS  # order is all there is to go by
    starved = {task for notice in state.notices if OUT_OF_MEMORY in notice.text for task in notice.tasks}
    blame = _lost_node(state, ranks, errors) or _left_mpi(state, ranks, errors)
    blame = blame or find_failure(ranks, errors, starved, ending_ns)
    if not blame and ending:
        blame = Blame("ended", [], f"the step {_ENDINGS[ending]}", _ENDINGS[ending].removeprefix("was "))
    if not state.outcome and not (blame and (blame.guilty or ending)):
        live = _judge_running(state, ranks, errors, progress, now_ns)
        blame = live if live.guilty else blame or live
    if not blame and state.outcome and state.outcome.state == UNKNOWN:
        blame = Blame("unknown", [], "the log shows no failure, and does not say how the job ended")
    failed = [rank for rank in ranks if rank.state == "failed"]
    if not blame and failed and all(rank.number is None and not rank.signal for rank in failed):
        cause = f"exit code {failed[0].exit and failed[0].exit.code} from their launcher"
        blame = Blame("error", failed, f"failed, with {cause}", cause)
    words = "the step failed, and no rank shows why" if failed else "no rank shows an error"
    blame = blame or Blame("unknown", [], words, evidence=["compare the last lines of the groups"])
    if diverged and blame.kind in ("healthy", "straggler", "unknown"):
        return diverged
    if diverged:
        blame.evidence.append(diverged.words)
    if blame.kind in ("hang", "ended", "healthy", "unknown") and (
        last := progress.last_step(timed=not (state.outcome and state.outcome.state == UNKNOWN))
    ):
        blame.evidence.append(last)
    return blame


def _behind_exit_code_0(ranks: Sequence[Rank], errors: dict[Rank, Error]) -> Blame | None:
    """A pipe into `tee` hides exit codes. But a job whose ranks end by losing their peers has failed."""
    final = {rank: error for rank, error in errors.items() if error.record[-1].strip() in rank.last_line}
    lost = [each for each in final.values() if each.certain and each.consequence and len(each.record) > 1]
    if len(lost) * 2 < len(ranks):
        return None
    twins = {rank: replace(rank, state="ended", exit=None) if rank in errors else rank for rank in ranks}
    return find_failure(list(twins.values()), {twins[rank]: errors[rank] for rank in errors}, (), None)


def _left_mpi(state: StepState, ranks: Sequence[Rank], errors: dict[Rank, Error]) -> Blame | None:
    """Slurm kills a step when a rank exits without MPI_Finalize, even with code 0, and names that rank."""
    if state.outcome and (gone := [rank for rank in ranks if rank.left_mpi]):
        return left_early(gone, ranks, errors, "mpirun ended the others, since it did not call MPI_Finalize")
    for notice in sorted(state.notices, key=lambda notice: notice.time_ns):
        if named := messages_in(notice.text, Event.LEFT_MPI):
            failed = [rank for rank in ranks if rank.state == "failed"]
            gone = [rank for rank in ranks if rank.task in named[0].tasks and rank.state == "completed"]
            if gone and failed and all(rank.ended_ns > gone[0].ended_ns for rank in failed):
                return left_early(
                    gone, ranks, errors, "Slurm killed the step, since it did not call MPI_Finalize"
                )
        if named or notice.kind == "cancel":
            break
    return None


def _ending(job: Job, state: StepState, ranks: Sequence[Rank]) -> tuple[str, int | None]:
    """Whether the step was ended from outside, as a key of _ENDINGS, and when."""
    said = [
        (notice.time_ns, next((each.event for each in messages_in(notice.text)), Event.CANCELLED))
        for notice in state.notices
        if notice.kind == "cancel"
    ]
    if state.outcome and state.outcome.state == UNKNOWN:
        said += cancellations(ranks)
    else:
        for each in (each for rank in ranks for each in rank.transcripts):
            said += [(each.time_at(at.start), at.event) for at in messages_in(each.text, *CANCELLATIONS)]
    said = [each for each in said if each[1] is not Event.CANCELLED_FOR_FAILURE]
    reasons = [_DUE_TO[event] for _, event in said if event in _DUE_TO]
    reasons += [state.outcome.state] if state.outcome and state.outcome.state in _ENDINGS else []
    if job.state in _ENDINGS and state.outcome and state.outcome.ended_ns >= job.ended_ns - 60 * SECOND_NS:
        reasons += (
            [job.state] if reasons or any(rank.signal or rank.state == "lost" for rank in ranks) else []
        )
    if not (reasons or said):
        return "", None
    ending = min(reasons, key=list(_ENDINGS).index, default="CANCELLED")
    ends = [time_ns for time_ns, _ in said] or [state.outcome.ended_ns if state.outcome else 0]
    return ending, min(ends)


def _ended_itself(ranks: Sequence[Rank], errors: dict[Rank, Error], ending_ns: int) -> bool:
    """Slurm speaks of a cancellation after MPI_Abort, -K and -W too."""
    if any(each.aborts for rank in ranks for each in rank.errors):
        return True
    early = [rank for rank in ranks if rank.state == "failed" and rank.ended_ns < ending_ns]
    told = [error for error in errors.values() if not error.consequence and error.time_ns < ending_ns]
    return any(rank.signal not in (9, 15) for rank in early) or 0 < len(early or told) * 2 <= len(ranks)


def _lost_node(state: StepState, ranks: Sequence[Rank], errors: dict[Rank, Error]) -> Blame | None:
    if not (state.outcome and state.outcome.state == "NODE_FAIL"):
        return None
    lost = [rank for rank in ranks if rank.state == "lost"]
    if not lost or any(error.certain and not error.consequence for error in errors.values()):
        return None
    cause = printable(state.outcome.reason) or "a node failure"
    return Blame("killed", lost, f"went down with the node: {cause}", cause)


def _too_long(seconds: float, usual_pause_seconds: float) -> bool:
    return seconds >= max(LEAST_STALL_SECONDS, USUAL_PAUSES * usual_pause_seconds)


def _judge_running(
    state: StepState, everybody: Sequence[Rank], errors: dict[Rank, Error], progress: Timeline, now_ns: int
) -> Blame:
    ranks = [rank for rank in everybody if rank.number is not None]
    running = [rank for rank in ranks if rank.state == "running"]
    if any(stalls.activity(rank) == "back-pressure" for rank in everybody):
        return Blame(
            "unknown", [], "tasks wait until their output is taken", evidence=["see `stepwire status`"]
        )
    seconds = max(0, now_ns - max(progress.last_ns, state.info.started_ns)) / SECOND_NS
    pause_seconds = progress.usual_pause_seconds()
    stalled = silent = _too_long(seconds, pause_seconds)
    waited = seconds
    if not silent and any(map(stalls.waits, running)):
        news_ns, news_pause_seconds = progress.last_news()
        waited = max(0, now_ns - max(news_ns, state.info.started_ns)) / SECOND_NS
        stalled = _too_long(waited, news_pause_seconds)
    saving = [each for rank in everybody if (each := rank.probe) and each.file]
    saving = [each for each in saving if not _too_long(each.file_seconds, pause_seconds)]
    if writes_files := bool(saving and stalled):
        stalled = silent = False
    frozen = any(stalls.activity(rank) == "stopped" for rank in running)
    if (stalled or frozen) and (hang := stalls.find_hang(ranks, waited)):
        error = errors.get(hang.guilty[0])
        if error and error.certain and error.meaning == Meaning.ERROR and len(hang.guilty) == 1:
            words, evidence = f"failed: {error.text}", [f"then it {hang.words}", *hang.evidence]
            return Blame("error", hang.guilty, words, error.text, evidence, record=error.record)
        return hang
    if silent and pause_seconds and (hang := stalls.find_hang_without_stacks(running, seconds)):
        return hang
    if stalled and len(running) > 1 and (places := stalls.all_wait(running)):
        advice = "look at the network, and at whether all ranks call the same collectives"
        return Blame(
            "hang", [], f"all ranks have waited for {age_text(waited)}", places[0], [*places, advice]
        )
    if writes_files:
        return Blame("healthy", [], f"the step runs, and writes {clip(saving[0].file, 120)}")
    if straggler := stalls.find_straggler(running):
        return straggler
    pause_ns = max(LEAST_STALL_SECONDS, USUAL_PAUSES * pause_seconds) * SECOND_NS
    writing = [rank for rank in running if rank.heard_ns and progress.last_ns - rank.heard_ns < pause_ns]
    fallen = [rank for rank in running if rank.heard_ns and progress.last_ns - rank.heard_ns >= pause_ns]
    if not silent and 0 < len(fallen) < len(writing):
        numbers = clip(format_ranks(rank.number for rank in fallen if rank.number is not None), 32)
        return Blame("unknown", [], "most ranks write, but not all", evidence=[f"look at rank {numbers}"])
    if progress.last_ns and not silent and (not stalled or all(map(stalls.moves, running))):
        return Blame("healthy", [], f"the step runs, and wrote {age_text(seconds)} ago")
    # A rank that computes is at work, unless the step used to write often: then it may be in an endless loop.
    busy = {rank for rank in running if stalls.computes(rank) and not pause_seconds}
    served = [stalls.moves(rank) for rank in running if stalls.waits(rank)]
    if (served and all(served)) or (running and all(rank in busy or stalls.moves(rank) for rank in running)):
        return Blame("healthy", [], f"all ranks are at work, though silent for {age_text(seconds)}")
    advice = "compare the groups below, and ask again in a while"
    return Blame(
        "unknown",
        [],
        f"no {'output' if silent else 'progress'} for {age_text(waited)}, and no rank stands out",
        evidence=[advice],
    )


def urgency(blame: Blame) -> int:
    """The lower, the more worth telling."""
    return _URGENCY.index(blame.kind)


def choose(job: Job, judged: Sequence[tuple[StepState, Blame]]) -> int:
    """The index of the step that explains the job. A failure that a later step has made up for does not."""
    steps = [each for each in judged if each[0].info.key.step != BATCH]

    def superseded(state: StepState) -> bool:
        return state.outcome is not None and any(
            later.info.key.job == state.info.key.job
            and later.info.started_ns > state.outcome.ended_ns
            and later.info.task_count >= state.info.task_count
            and (not later.outcome or later.info.name == state.info.name or job.state == "COMPLETED")
            for later, _ in steps
        )

    unexplained = any(
        blame.kind == "unknown"
        and state.outcome
        and state.outcome.state == "FAILED"
        and not superseded(state)
        for state, blame in steps
    )

    def has_cancelled_steps_code(script: StepState) -> bool:
        return any(
            blame.kind == "ended"
            and state.outcome
            and not superseded(state)
            and any(
                task.exit
                and task.exit.code == state.outcome.exit.shell_code > 0
                and state.outcome.ended_ns <= task.exited_ns
                for task in script.tasks.values()
            )
            for state, blame in steps
        )

    def weight(each: tuple[StepState, Blame]) -> tuple[float, ...]:
        state, blame = each
        script = state.info.key.step == BATCH
        trouble = urgency(blame) < _URGENCY.index("ended")
        if script and not blame.record and (unexplained or has_cancelled_steps_code(state)):
            trouble = False  # it only passes that step's exit code on
        # A script that waits for its steps is silent, and a step that the script outlives is cancelled.
        return (
            not trouble,
            job.active or trouble or blame.kind != "ended",
            blame.cause == NO_PROGRESS,
            script,
            state.outcome is not None and not trouble and job.active,
            -state.info.task_count,
            0 if trouble else urgency(blame),
            blame.time_ns or -state.info.started_ns,
        )

    current = [each for each in judged if each[0].info.key.step == BATCH or not superseded(each[0])]
    if job.state == "COMPLETED":
        current = [each for each in current if each[1].kind != "ended"] or current
    return judged.index(min(current, key=weight))


def verdict_on(state: StepState, blame: Blame, where: str, alone: bool) -> Verdict:
    """`where` names the step or job if there are several. A script is a rank only if it is `alone`."""
    named = [rank for rank in blame.guilty if rank.number is not None]
    script = state.info.key.step == BATCH and all(rank.number == rank.task for rank in named)
    numbers = sorted({rank.number for rank in named if rank.number is not None})
    nodes = sorted({printable(rank.node) for rank in named or blame.guilty} - {""}, key=natural_key)
    if not blame.guilty:
        summary = f"{where}: {blame.words}" if where else blame.words
    else:
        if script:
            who = "the batch script"
        elif numbers:
            who = f"rank{'s' * (len(numbers) > 1)} {clip(format_ranks(numbers), 32)}"
        elif state.info.mixed:
            who, nodes = "a task", []
        else:
            who = f"the workers of task {clip(format_ranks(rank.task for rank in blame.guilty), 32)}"
        place = node_list(nodes, has_files_for_nodes(state))
        summary = f"{who}{f' of {where}' if where else ''}{place} {blame.words}"
    return Verdict(
        kind=blame.kind,
        summary=summary,
        ranks=[] if script and not alone else numbers,
        nodes=nodes or blame.nodes,
        cause=blame.cause,
        evidence=blame.evidence,
        step=str(state.info.key),
    )
