"""The step has completed, or is at work."""

from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import age_text, clip
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.look import Look, stall_seconds
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.timeline import SECOND_NS
from stepwire.srun.diagnosis.read.whereabouts import computes, moves


def _fallen_silent(facts: Facts, look: Look) -> list[Rank]:
    """The few writers that have stopped while the rest goes on."""
    since_ns = facts.timeline.last_ns - stall_seconds(look.pause_seconds) * SECOND_NS
    writers = [rank for rank in look.running if rank.heard_ns]
    fallen = [rank for rank in writers if rank.heard_ns <= since_ns]
    return fallen if not look.silent and len(fallen) * 2 < len(writers) else []


def _all_work(look: Look) -> bool:
    """A rank that computes does, unless the step used to write often: then it may be in an endless loop."""
    if look.waiting and all(map(moves, look.waiting)):
        return True
    return bool(look.running) and all(
        moves(rank) or (computes(rank) and not look.pause_seconds) for rank in look.running
    )


def find(facts: Facts) -> Findings:
    if facts.completed:
        is_told = facts.outcome and facts.outcome.state == UNKNOWN
        yield Finding(
            "healthy", [], "the job completed, says its scheduler" if is_told else "all ranks completed"
        )
    if not (look := facts.now):
        return
    silence = age_text(look.silent_seconds)
    if look.saving:
        # The path stays whole: half of a secret in it could not be masked.
        yield Finding("healthy", [], f"the step runs, and writes {look.saving}")
    elif fallen := _fallen_silent(facts, look):
        numbers = clip(format_ranks(rank.number for rank in fallen if rank.number is not None), 32)
        yield Finding("unknown", [], "most ranks write, but not all", evidence=[f"look at rank {numbers}"])
    elif facts.timeline.last_ns and not look.silent and (not look.stalled or all(map(moves, look.running))):
        yield Finding("healthy", [], f"the step runs, and wrote {silence} ago")
    elif _all_work(look):
        yield Finding("healthy", [], f"all ranks are at work, though silent for {silence}")
