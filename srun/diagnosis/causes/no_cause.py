"""Nothing decides. This always finds something, and says where to look."""

import re

from stepwire.daemons.slurm.says.messages import CANCELLATIONS
from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import age_text, clip
from stepwire.srun.diagnosis.causes.finding import Finding, Findings, verb
from stepwire.srun.diagnosis.causes.whose import whose
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.statements import among
from stepwire.srun.diagnosis.transcript import shown
from stepwire.srun.error_lines import recognize

_COMPLAINT = re.compile(
    r"(?i)(\S+: ){0,2}(failed to|cannot|can't|could not|unable to) |\S+: .*(not found|not exist)"
)
_WARNING_CHARACTERS = 300


def _of_unknown_end(facts: Facts) -> Finding:
    errors = [error for rank in facts.ranks for error in rank.errors]
    last = sorted(errors, key=lambda error: (error.time_ns, error.end))[-1:]
    evidence = [f"the last error, which it may have survived: {error.text}" for error in last]
    evidence += [f"NCCL's last warning: {each.text}" for each in facts.nccl.warnings[-1:]]
    evidence += [
        f"it went on after: {shown(each.message.text)}"
        for each in among(facts.statements, *CANCELLATIONS)[-1:]
    ]
    return Finding(
        "unknown", [], "no cause found, and the log does not say how the job ended", evidence=evidence
    )


def last_words(facts: Facts) -> Findings:
    """The log ends with a complaint in everyday words."""
    ended = [
        rank for rank in facts.ranks if rank.state == "ended" and rank.transcripts and not facts.completed
    ]
    for rank in sorted(ended, key=lambda each: each.heard_ns)[-1:]:
        line = rank.last_line
        is_warning = any("Warning" in each.text[-_WARNING_CHARACTERS:] for each in rank.transcripts)
        if _COMPLAINT.match(line) and not is_warning and not recognize(line):
            party, advice = whose(line)
            yield Finding("error", [rank], f"failed: {line}", line, fault=party, advice=advice)


def find(facts: Facts) -> Findings:
    failed = [rank for rank in facts.ranks if rank.state == "failed"]
    if facts.held_back:
        yield Finding(
            "unknown", [], "tasks wait until their output is taken", evidence=["see `stepwire status`"]
        )
    elif facts.now and facts.now.waited_seconds < 1 and not facts.timeline.last_ns:
        yield Finding("unknown", [], "the step has only just started")
    elif look := facts.now:
        words = f"no {'output' if look.silent else 'progress'} for {age_text(look.waited_seconds)}"
        advice, rest = "compare the groups below, and ask again in a while", "no rank stands out"
        if 0 < len(look.running) <= len(look.gone):
            numbers = clip(format_ranks(each.number or 0 for each in look.running), 32)
            rest = f"all but {verb(look.running, 'rank', 'ranks')} {numbers} have completed"
        yield Finding("unknown", [], f"{words}, and {rest}", evidence=[advice])
    elif facts.outcome and facts.outcome.state == UNKNOWN:
        yield _of_unknown_end(facts)
    elif failed and all(rank.number is None and not rank.signal for rank in failed):
        cause = f"exit code {failed[0].exit and failed[0].exit.code} from their launcher"
        yield Finding("error", failed, f"failed, with {cause}", cause)
    else:
        words = "the step failed, and no cause was found" if failed else "no cause found"
        yield Finding("unknown", [], words, evidence=["compare the last lines of the groups"])
