"""Telling the rank that failed from those that failed because of it. No I/O."""

import signal
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.frames import Exit
from stepwire.schemas.ranks import format_ranks
from stepwire.srun.diagnosis.blame import Blame, others, verb
from stepwire.srun.diagnosis.errors import Error
from stepwire.srun.diagnosis.likeness import form_of
from stepwire.srun.diagnosis.messages import OPERATION, REASONS_FOR_ABORT, Meaning
from stepwire.srun.diagnosis.progress import SECOND_NS, Timeline
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.stalls import minority, whereabouts
from stepwire.srun.diagnosis.verdict import Kind

_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)
_TOGETHER_NS = SECOND_NS // 4
"""A rank's peers may notice its death before we do."""
_OUTLIVED_NS = 5 * SECOND_NS
_FATES = {
    Meaning.TIMED_OUT: "timed out",
    Meaning.LOST_PEER: "lost a peer",
    Meaning.TERMINATED: "had to stop",
}


TIMED_OUT_FOR_NOBODY = "ranks timed out, and it is not clear for whom"
_OTHER_FATES = {"running": "ran on", "lost": "left no exit status"}


class _Fault(Struct):
    rank: Rank
    kind: Kind
    cause: str
    time_ns: int
    error: Error | None = None


def last_errors(ranks: Sequence[Rank], progress: Timeline) -> dict[Rank, Error]:
    """For each rank, the error that it ended or stopped with, if any."""
    survived = {rank: [each for each in rank.errors[-20:] if progress.survived(rank, each)] for rank in ranks}
    harmless = {
        form_of(error.text) for errors in survived.values() for error in errors if not error.consequence
    }
    found = {}
    for rank in ranks:
        after_ns = max((error.time_ns for error in survived[rank]), default=-1)
        passed = set(map(id, survived[rank]))
        errors = [
            error
            for error in rank.errors[-20:]
            if id(error) not in passed and error.time_ns >= after_ns
            if form_of(error.text) not in harmless or (error is rank.errors[-1] and _gave_up(rank))
        ]
        if errors:
            found[rank] = _decisive(errors)
    return found


def _gave_up(rank: Rank) -> bool:
    return rank.state == "failed" and rank.signal in (0, signal.SIGABRT)


def _crashed(rank: Rank) -> bool:
    return rank.signal not in (0, *_SENT_BY_OTHERS, signal.SIGABRT) and rank.number is not None


def _decisive(errors: list[Error]) -> Error:
    """Of a rank's last errors, the one that started its end."""
    # Where lines are mixed, the complaints of an abort's victims follow it.
    abort = next((index for index, error in enumerate(errors) if error.aborts), len(errors))
    errors = [error for index, error in enumerate(errors) if index < abort or not error.consequence]
    # One that went on to wait for its peers has got over what came before.
    complaint = next((error for error in errors if error.consequence and error.certain), None)
    if complaint and complaint.meaning != Meaning.TERMINATED:
        errors = [error for error in errors if error.time_ns >= complaint.time_ns - SECOND_NS]
    telling = [error for error in errors if error.certain and error.meaning != Meaning.ABORT] or errors
    if telling[0].consequence:
        return telling[0]
    # Of chained exceptions, the last is the one that was not handled.
    chain = [each for each in telling if each.meaning == Meaning.ERROR and len(each.record) > 1]
    return chain[-1] if chain and len(telling[0].record) > 1 else telling[0]


def _signal_text(rank: Rank, out_of_memory: Collection[int]) -> str:
    name = next((each.name for each in signal.Signals if each == rank.signal), "")
    text = f"signal {rank.signal} ({name}: {Exit(signal=rank.signal)})"
    if rank.signal == signal.SIGKILL and rank.task in out_of_memory:
        return f"Out Of Memory, {text}"
    return text


def _reason_for_abort(rank: Rank, error: Error) -> str:
    """What it said last before the library's banner, on either stream."""
    other = [each for each in rank.transcripts if each is not error.transcript]
    fresh = [each.since(error.time_ns - SECOND_NS) for each in other]
    said = error.record[:-1] or [line for each in fresh for line in each.lines_before(each.size, 1)]
    return ": ".join([error.text, *said[-1:]])


def _fault(rank: Rank, error: Error | None, out_of_memory: Collection[int]) -> _Fault | None:
    """What a rank has against it, leaving aside signals that may have been sent because of another."""
    if _crashed(rank) and not (error and error.consequence and error.certain):
        time_ns = error.time_ns if error and error.meaning == Meaning.SIGNAL else rank.ended_ns
        return _Fault(rank, "killed", _signal_text(rank, ()), time_ns)
    if error and error.meaning == Meaning.SIGNAL:
        return _Fault(rank, "killed", error.text, error.time_ns, error)
    if error and not error.consequence:
        aborts = any(each.aborts for each in rank.errors)
        if rank.state == "completed" or (rank.state == "running" and not aborts):
            return None
        last_words = rank.state in ("lost", "ended") and error.record[-1] == rank.last_line
        if error.certain or aborts or last_words or _gave_up(rank):
            cause = _reason_for_abort(rank, error) if error.meaning == Meaning.ABORT else error.text
            return _Fault(rank, "error", cause, error.time_ns, error)
    if error or rank.number is None or not _gave_up(rank):
        return None
    if rank.signal:
        return _Fault(rank, "killed", _signal_text(rank, out_of_memory), rank.ended_ns)
    said = f", after: {rank.last_line}" if rank.last_line else ", without a word" * (not rank.unheard)
    return _Fault(rank, "error", f"exit code {rank.exit and rank.exit.code}{said}", rank.ended_ns)


def _killed_first(
    ranks: Sequence[Rank], errors: dict[Rank, Error], out_of_memory: Collection[int]
) -> list[_Fault]:
    """Launchers and Slurm signal the rest only after one has ended, so an earlier signal is a cause."""
    signalled = [rank for rank in ranks if rank.signal in _SENT_BY_OTHERS]
    if starved := [
        rank for rank in signalled if rank.signal == signal.SIGKILL and rank.task in out_of_memory
    ]:
        signalled = [rank for rank in starved if rank.number is not None] or starved
    else:
        limits = [rank.ended_ns for rank in ranks if _gave_up(rank)]
        limits += [error.time_ns + _TOGETHER_NS for error in errors.values() if error.consequence]
        limits += [rank.ended_ns + _TOGETHER_NS for rank in signalled]
        first_ns = min(limits, default=0)
        signalled = [rank for rank in signalled if rank.ended_ns <= first_ns]
        signalled = [rank for rank in signalled if not (rank in errors and errors[rank].consequence)]
        signalled = [rank for rank in signalled if not rank.dismissed] or signalled
        signalled = [rank for rank in signalled if rank.signal == signal.SIGKILL] or signalled
        signalled = [rank for rank in signalled if rank.number is not None] or signalled
    return [_Fault(rank, "killed", _signal_text(rank, out_of_memory), rank.ended_ns) for rank in signalled]


def _spoke_before_the_kill(killed: Sequence[Rank], errors: dict[Rank, Error]) -> list[_Fault]:
    """Under PMIx, MPI_Abort may print nothing, and Slurm then kills all ranks alike."""
    spoke = [
        _Fault(rank, "error", error.text, error.time_ns, error)
        for rank in killed
        if (error := errors.get(rank)) and not error.consequence
        if rank.ended_ns - error.time_ns < _OUTLIVED_NS
        if error.record[-1] == rank.last_line or rank.errors[-1].consequence
    ]
    return spoke if len(spoke) * 2 < len(killed) else []


def _without_outlived(faults: Sequence[_Fault], count: int) -> list[_Fault]:
    """An error that did not end its rank gives way to a rare fault that did."""

    def outlived(fault: _Fault) -> bool:
        error, rank = fault.error, fault.rank
        if not error or fault.kind != "error" or any(each.aborts for each in rank.errors):
            return False
        complained = any(each.consequence and each.time_ns > error.time_ns for each in rank.errors)
        return rank.number is not None and (complained or rank.signal in _SENT_BY_OTHERS)

    fatal = [fault for fault in faults if not outlived(fault)]
    if not 0 < len(fatal) * 2 < count:
        return list(faults)
    if any(fault.kind == "killed" for fault in fatal):
        return fatal
    return [fault for fault in faults if not (outlived(fault) and fault.error and fault.error.caught)]


def _first_alike(faults: Sequence[_Fault]) -> list[_Fault]:
    """The earliest fault with those like it. Of several at one moment, the rarest."""
    groups: dict[Hashable, list[_Fault]] = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: fault.time_ns):
        groups[fault.kind, form_of(fault.cause, fault.rank.node)].append(fault)
    earliest_ns = min(fault.time_ns for fault in faults)
    close = [group for group in groups.values() if group[0].time_ns <= earliest_ns + _TOGETHER_NS]
    return min(close, key=lambda group: (group[0].rank.number is None, len(group)))


def _fates(ranks: Sequence[Rank], errors: dict[Rank, Error], guilty: Collection[Rank]) -> list[str]:
    fates: Counter[str] = Counter()
    rest = [rank for rank in ranks if rank not in guilty and rank.number is not None]
    for rank in rest:
        if rank in errors and errors[rank].consequence:
            fates[_FATES[errors[rank].meaning]] += 1
        elif rank.signal in _SENT_BY_OTHERS:
            fates[_FATES[Meaning.TERMINATED]] += 1
        else:
            fates[_OTHER_FATES.get(rank.state, rank.state)] += 1
    if len(fates) == 1:
        return [f"{others(rest)} {next(iter(fates))}"]
    told = ", ".join(f"{count} {fate}" for fate, count in fates.most_common())
    return [f"of {others(rest)}, {told}"] if rest else []


def find_failure(
    ranks: Sequence[Rank], errors: dict[Rank, Error], out_of_memory: Collection[int], ending_ns: int | None
) -> Blame | None:
    """With `ending_ns`, the step was ended from outside then, and only what came well before counts."""
    if ending_ns is not None:
        limit_ns = ending_ns - SECOND_NS
        errors = {
            rank: error
            for rank, error in errors.items()
            if error.time_ns < limit_ns or error.meaning == Meaning.TIMED_OUT
        }
    faults = [fault for rank in ranks if (fault := _fault(rank, errors.get(rank), out_of_memory))]
    # A launcher's complaint counts only if its workers have none, and a worker's words may be among its own.
    explained = any(error.certain for error in errors.values())
    mixed = {rank.task for rank, error in errors.items() if rank.number is None and error.certain}
    # NCCL's watchdog aborts the worker in which it times out.
    waited = {
        rank.task for rank in errors if rank.number is None and errors[rank].meaning == Meaning.TIMED_OUT
    }
    faults = [
        fault
        for fault in faults
        if not (fault.rank.task in waited & mixed and fault.rank.signal == signal.SIGABRT and not fault.error)
        if not (fault.rank.number is None and explained and fault.error and not fault.error.certain)
        if not (fault.rank.task in mixed and fault.kind == "error" and not fault.error)
    ]
    accused = {fault.rank for fault in faults}
    killed = [fault for fault in _killed_first(ranks, errors, out_of_memory) if fault.rank not in accused]
    at_once = len(killed) * 2 > len(ranks) > 1 and not out_of_memory
    if at_once and not faults:
        faults = _spoke_before_the_kill([fault.rank for fault in killed], errors)
        accused = {fault.rank for fault in faults}
    faults += [fault for fault in killed if len(killed) * 2 <= len(ranks) or not faults]
    if ending_ns is not None:
        faults = [fault for fault in faults if fault.time_ns < limit_ns]
    complaints = {
        rank: error for rank, error in errors.items() if error.consequence and rank.state != "completed"
    }
    complaints = {rank: error for rank, error in complaints.items() if error.meaning != Meaning.TERMINATED}
    # Whatever a rank did after its peers had given up on it did not make them give up.
    certain_ns = min((error.time_ns for error in complaints.values() if error.certain), default=None)
    if certain_ns is not None:
        timeout = any(
            each.meaning == Meaning.TIMED_OUT and each.time_ns == certain_ns for each in complaints.values()
        )
        grace_ns = 0 if timeout else _OUTLIVED_NS
        faults = [fault for fault in faults if fault.time_ns <= certain_ns + grace_ns]
    faults = _without_outlived(faults, sum(rank.number is not None for rank in ranks))
    blame = _of_faults(_first_alike(faults), ranks) if faults else _of_complaints(ranks, errors, complaints)
    if blame and at_once and blame.guilty[:1] and blame.guilty[0] not in accused and len(blame.guilty) > 1:
        words = f"{len(blame.guilty)} ranks died together of {blame.cause}"
        return Blame(
            "killed", [], words, blame.cause, ["no rank was first: look at who sent it"], blame.time_ns
        )
    if blame:
        blame.evidence += _fates(ranks, errors, set(blame.guilty)) if blame.guilty else []
    return blame


def _among_launchers_lines(fault: _Fault, ranks: Sequence[Rank]) -> Error | None:
    """The error that a worker wrote before it exited, if its lines cannot be told apart."""
    mixed = (rank for rank in ranks if rank.task == fault.rank.task and rank.number is None)
    errors = [error for rank in mixed for error in rank.errors if not error.consequence]
    near = [each for each in errors if 0 <= fault.time_ns - each.time_ns <= _OUTLIVED_NS][-2:]
    if len(near) == 2 and near[1].meaning == Meaning.ABORT and near[0].source in REASONS_FOR_ABORT:
        return near[0]
    return near[-1] if near else None


def _of_faults(faults: list[_Fault], ranks: Sequence[Rank]) -> Blame:
    first, guilty = faults[0], [fault.rank for fault in faults]
    if first.rank.number is None:
        # The workers' lines are mixed. If the launcher saw just one of them fail, it is that one's error.
        failed = [rank for rank in ranks if rank.task == first.rank.task and rank.number is not None]
        failed = [rank for rank in failed if (_gave_up(rank) or _crashed(rank)) and not rank.errors]
        mixed = any(error.consequence for error in first.rank.errors)
        alone = len(failed) == len(faults) == 1 and (not mixed or len(ranks) == 2)
        guilty = failed if alone else guilty
    elif _gave_up(first.rank) and not first.rank.errors and (told := _among_launchers_lines(first, ranks)):
        if first.kind == "error":
            first = replace(
                first, cause=f"{first.rank.exit}, after: {told.text}".removeprefix("Exited with ")
            )
        elif told.certain:
            first = replace(first, kind="error", cause=told.text)
    record = first.error.record[:-1] if first.error and first.error.meaning == Meaning.ERROR else []
    frames = [line.strip() for line in record if line.lstrip().startswith('File "')]
    own = [line for line in frames if "-packages/" not in line and "/lib/python" not in line] or frames
    words = f"failed: {first.cause}" if first.kind == "error" else f"died of {first.cause}"
    evidence = [f"raised at {line}" for line in own[-1:]]
    return Blame(
        first.kind,
        guilty,
        words,
        first.cause,
        evidence,
        first.time_ns,
        first.error.record if first.error else [],
    )


def left_early(gone: list[Rank], ranks: Sequence[Rank], errors: dict[Rank, Error], evidence: str) -> Blame:
    """For ranks that exited with code 0 while the others still needed them."""
    first = gone[0]
    error = errors.get(first)
    if error and not error.consequence and (error.certain or error.text in first.last_line):
        return _of_faults([_Fault(first, "error", error.text, error.time_ns, error)], ranks)
    cause = "left early, with exit code 0"
    return Blame("hang", gone, cause, cause, [evidence], first.ended_ns)


def _of_complaints(
    ranks: Sequence[Rank], errors: dict[Rank, Error], complaints: dict[Rank, Error]
) -> Blame | None:
    """Every error points at somebody else, so the culprit is the rank that has none."""
    if not complaints:
        return None
    complainer, first = min(complaints.items(), key=lambda each: each[1].time_ns)
    silent = [rank for rank in ranks if rank not in complaints and rank.number is not None]
    mixed = {rank.task for rank in complaints if rank.number is None}
    quote = f"the first complaint: {first.text}"
    gone = [
        rank for rank in silent if rank.state == "completed" and rank.ended_ns <= first.time_ns + _OUTLIVED_NS
    ]
    if gone and len(gone) * 2 <= len(ranks) and (first.certain or len(complaints) > len(gone)):
        return left_early(gone, ranks, errors, quote)
    killed = [rank for rank in silent if rank.signal == signal.SIGKILL]
    if first.meaning == Meaning.LOST_PEER and first.certain and len(killed) == 1:
        return _of_faults([_Fault(killed[0], "killed", _signal_text(killed[0], ()), first.time_ns)], ranks)
    if not first.certain:
        alike = [rank for rank, error in complaints.items() if form_of(error.text) == form_of(first.text)]
        if len(alike) * 2 < len(ranks) or not silent:
            if not _gave_up(complainer):
                return None
            return _of_faults(
                [_Fault(rank, "error", first.text, first.time_ns, first) for rank in alike], ranks
            )
    silent = [rank for rank in silent if rank.state != "completed"]
    # A launcher stops its other workers at once, perhaps just before they would have timed out too.
    lasting = [rank for rank in silent if not rank.ended_ns or rank.ended_ns > first.time_ns + _OUTLIVED_NS]
    guilty = silent if len(silent) == 1 else lasting
    decided = guilty and len(guilty) <= len(complaints) and not any(rank.task in mixed for rank in guilty)
    if first.meaning == Meaning.TIMED_OUT and decided:
        where = whereabouts(guilty[0], ranks)
        cause = where or "did not reach the collective in which the others timed out"
        words = f"{verb(guilty, 'hangs', 'hang')} in {where}" if where else cause
        return Blame("hang", guilty, words, cause, [quote], first.time_ns)
    calls = {rank: match[1] for rank, error in complaints.items() if (match := OPERATION.search(error.text))}
    if not silent and len(calls) == len(complaints) and (odd := minority(list(calls), calls.get)):
        cause = f"timed out in {calls[odd[0]]}, unlike the others"
        return Blame("hang", odd, cause, cause, [quote], first.time_ns)
    numbers = format_ranks(rank.number for rank in silent if rank.number is not None)
    advice = (
        f"look at rank {numbers[:60]}, which did not complain"
        if silent
        else "look at the network and the nodes"
    )
    if first.meaning == Meaning.TIMED_OUT:
        return Blame("hang", [], TIMED_OUT_FOR_NOBODY, first.text, [quote, advice])
    return Blame("unknown", [], "ranks lost a peer, and it is not clear which", first.text, [quote, advice])
