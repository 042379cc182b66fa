"""Whether a job that has failed or hung runs again, and without which nodes. No I/O."""

from collections.abc import Sequence

from stepwire.schemas.hostlist import compress
from stepwire.schemas.story import Ruling, Standing, Trouble
from stepwire.schemas.text import counted

_WOULD_RECUR = {"code": "the fault is in its code", "limit": "it would meet the same limit"}


def suspects(trouble: Trouble, earlier: Sequence[Ruling], standing: Standing) -> list[str]:
    """The nodes to leave out: those of the job that are to blame, and those that a dying errand did not."""
    blamed = [node for node in trouble.nodes if trouble.fault == "node" and node in standing.nodes]
    missed = [node for each in earlier if not each.done for node in each.excluded]
    return [node for node in dict.fromkeys([*missed, *blamed]) if node not in standing.excluded]


def has_come_back(trouble: Trouble, earlier: Sequence[Ruling]) -> Ruling | None:
    """An earlier attempt that ended alike, and got at least as far."""
    alike = (each for each in reversed(earlier) if each.trouble.likeness == trouble.likeness)
    return next((each for each in alike if not trouble.reach.is_beyond(each.trouble.reach)), None)


def why_not(trouble: Trouble, earlier: Sequence[Ruling], standing: Standing, most: int) -> str:
    """Empty if the job is to be requeued. `earlier` are our own requeues of it."""
    if trouble.was_sent:
        return "it was ended on purpose"
    if trouble.fault in _WOULD_RECUR:
        return _WOULD_RECUR[trouble.fault]
    if trouble.fault != "node" and (before := has_come_back(trouble, earlier)):
        return f"attempt {before.attempt} ended in the same way, and there is no new progress"
    if len(earlier) >= most:
        return f"it has had {counted(len(earlier), 'requeue')}, and --max-requeues is {most}"
    return standing.refusal


def rule(
    trouble: Trouble, earlier: Sequence[Ruling], standing: Standing, most: int, objection: str = ""
) -> Ruling:
    """`objection` is why the scheduler could not run the job without the `suspects`."""
    attempt = standing.attempt
    if reason := why_not(trouble, earlier, standing, most):
        return Ruling(attempt=attempt, trouble=trouble, action="none", reason=reason)
    nodes = suspects(trouble, earlier, standing)
    if set(nodes) & set(standing.required):
        objection = "--nodelist asks for it"
    if nodes and objection:
        nodes, reason = [], f"{compress(nodes)} is not left out, since the job could never run: {objection}"
    elif trouble.fault == "node" and not set(trouble.nodes) & set(standing.nodes):
        reason = "the verdict names none of the job's nodes to leave out"
    return Ruling(attempt=attempt, trouble=trouble, action="requeue", reason=reason, excluded=tuple(nodes))
