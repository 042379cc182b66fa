"""Holding a verdict to what a log file can tell. It shows only the ranks that wrote. No I/O."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.schemas.ranks import format_ranks
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.failures import TIMED_OUT_FOR_NOBODY
from stepwire.srun.diagnosis.messages import WATCHDOG_FIRED, Meaning
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.wording import clip
from stepwire.srun.logfiles.labels import LabelReader

_CHORE = re.compile(r"(find|ls|rm|rmdir|mkdir|cp|mv|ln|cat|grep|du|chmod): ")
"""Scripts go on after these fail, and their complaint is often the last line on stderr."""
_DEEPSPEED_KILL = re.compile(r"sigkill_handler\] \[.*\] exits with return code = -(4|6|7|8|9|11)\b")


def with_unseen_ranks(ranks: Sequence[Rank], blame: Blame) -> Blame:
    """After a timeout, one that did not complain stands out only if all the others are seen to."""
    waited = {
        rank.number
        for rank in ranks
        if rank.number is not None
        if any(error.meaning == Meaning.TIMED_OUT for error in rank.errors)
        or any(WATCHDOG_FIRED.search(each.text) for each in rank.transcripts)
    }
    accused = {rank.number for rank in blame.guilty}
    if blame.kind != "hang" or not waited or not blame.evidence or "unlike the others" in blame.cause:
        return blame
    highest = max(rank.number or 0 for rank in ranks)
    if highest >= 4 * len(ranks) + 1024:
        return blame
    quiet = set(range(highest + 1)) - waited
    if accused == quiet or any(rank.state == "completed" for rank in blame.guilty):
        return blame
    which = f"rank {clip(format_ranks(quiet), 60)} and any above {highest}" if quiet else ""
    advice = f"look at {which or f'any rank above {highest}'}, which did not complain"
    return Blame("hang", [], TIMED_OUT_FOR_NOBODY, blame.cause, [blame.evidence[0], advice])


def with_pointer(ranks: Sequence[Rank], blame: Blame) -> Blame:
    """Where nothing decides, the last error is still the place to look."""
    if blame.kind == "error" and _CHORE.match(blame.cause) and not any(rank.exit for rank in blame.guilty):
        blame = Blame("unknown", [], "")
    if blame.kind != "unknown" or blame.cause:
        return blame
    for transcript in (each for rank in ranks for each in rank.transcripts):
        if killed := _DEEPSPEED_KILL.search(transcript.text):
            cause = f"signal {killed[1]}"
            advice = ["the out-of-memory killer sends that"] * (killed[1] == "9")
            return Blame("killed", [], f"a worker died of {cause}, says DeepSpeed", cause, advice)
    errors = [error for rank in ranks for error in rank.errors]
    if not errors:
        return blame
    last = max(errors, key=lambda error: (error.time_ns, error.end))
    evidence = [f"the last error, which it may have survived: {last.text}", *blame.evidence]
    return replace(blame, words="the log does not say how the job ended", evidence=evidence)


def with_true_numbers(ranks: Sequence[Rank], blame: Blame, labels: LabelReader, *, unlabelled: bool) -> Blame:
    """Hosts and Ray's processes are only numbered as they appear, and every node has a [default3]."""

    def true(rank: Rank) -> Rank:
        if unlabelled and rank in ranks:
            # Only a launcher's report makes several ranks of such lines.
            return replace(rank, task=-1) if len(ranks) > 1 and rank.number == 0 else rank
        return replace(rank, number=None) if labels.numbers_are_made_up and rank.number == rank.task else rank

    local = any(rank.number == rank.task and rank.task in labels.local_ranks for rank in blame.guilty)
    evidence = ["that is its local rank: the log does not say on which node"] * local
    return replace(blame, guilty=[true(rank) for rank in blame.guilty], evidence=blame.evidence + evidence)
