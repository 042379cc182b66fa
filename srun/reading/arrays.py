"""An array as one thing."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from stepwire.schemas.jobs import Job
from stepwire.schemas.ranks import format_ranks


def indexes_text(members: Iterable[Job]) -> str:
    """As --array takes them."""
    return format_ranks(member.array.index for member in members if member.array)


def overall(members: Sequence[Job]) -> Job:
    """The member that stands for all: one that runs, or waits, or else the one that ended worst."""
    if active := [each for each in members if each.active]:
        return max(active, key=lambda each: each.state != "PENDING")
    return max(members, key=lambda each: each.severity)


def as_one(members: Sequence[Job]) -> Job:
    """With the times and nodes of all members."""
    job = overall(members)
    return replace(
        job,
        submitted_ns=min((each.submitted_ns for each in members if each.submitted_ns), default=0),
        started_ns=min((each.started_ns for each in members if each.started_ns), default=0),
        ended_ns=0 if job.active else max(each.ended_ns for each in members),
        shares=tuple({share.node: share for each in members for share in each.shares}.values()),
    )
