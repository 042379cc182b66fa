"""A rank has waited ever since one of its threads or children crashed, as for a data loader that is gone."""

from stepwire.schemas.text import age_text
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.causes.whose import whose
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.timeline import SECOND_NS
from stepwire.srun.diagnosis.read.whereabouts import activity, moves, waits, whereabouts

SOURCE = "a crashed child"
_PREFETCHED_STEPS = 10
"""For so many it may live on what the child had made."""


def find(facts: Facts) -> Findings:
    if not ((look := facts.look) and look.stalled and look.pause_seconds):
        return
    for rank in look.running:
        crashes = [each for each in rank.errors if each.is_fatal and each.is_traceback]
        rests = activity(rank) == "sleeping" and not (moves(rank) or waits(rank))
        if not (rests and crashes) or crashes[-1].consequence:
            continue
        error, where = crashes[-1], whereabouts(rank, look.running)
        if rank.heard_ns - error.time_ns <= _PREFETCHED_STEPS * look.pause_seconds * SECOND_NS:
            party, advice = whose(error.text)
            yield Finding(
                "hang",
                [rank],
                f"stood still after a thread or a child crashed: {error.text}",
                error.text,
                [f"it has waited for {age_text(look.waited_seconds)}{f', in {where}' * bool(where)}"],
                error.time_ns,
                error.record,
                basis=look,
                source=SOURCE,
                fault=party,
                advice=advice,
            )
