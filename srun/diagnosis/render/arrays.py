"""An array's members, grouped by what became of them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct

from stepwire.schemas.jobs import UNKNOWN, Job
from stepwire.schemas.text import clip, printable
from stepwire.srun.diagnosis.causes.finding import Finding
from stepwire.srun.diagnosis.read.forms import form_of
from stepwire.srun.reading.arrays import indexes_text

_SHOWN_GROUPS = 6
_LIST_CHARACTERS = 40


class MemberGroup(Struct, frozen=True, kw_only=True):
    indexes: str
    count: int
    state: str
    cause: str
    """That of the first member. The others' differ at most in numbers."""
    causes_differ: bool = False


class ArrayResult(Struct, frozen=True, kw_only=True):
    id: int
    failed: str
    """All that have ended and not completed, as --array takes them."""
    failed_or_unknown: str
    """With those of which nothing is known, which may never have run."""
    groups: list[MemberGroup]

    def lines(self, columns: int) -> list[str]:
        lines = []
        for group in self.groups[:_SHOWN_GROUPS]:
            names = f"{self.id}_[{clip(group.indexes, _LIST_CHARACTERS)}]"
            names += ", alike but for numbers" * group.causes_differ
            text = f"  {group.count} {group.state}: {names}" + (f": {group.cause}" if group.cause else "")
            lines.append(clip(text, columns))
        if hidden := self.groups[_SHOWN_GROUPS:]:
            lines.append(f"  and {sum(group.count for group in hidden)} more: see --json")
        if self.failed:
            lines.append(f"  to run the failed ones again: --array={self.failed}")
        if self.failed and self.failed_or_unknown != self.failed:
            lines.append(f"  with the unknown ones too: --array={self.failed_or_unknown}")
        return lines


def _has_failed(member: Job) -> bool:
    return not member.active and member.state not in ("COMPLETED", UNKNOWN)


def _by_slurm(member: Job) -> str:
    if member.active or member.state == UNKNOWN:
        return member.reason
    if not member.started_ns:
        return "it never started"
    if member.state != "FAILED":
        return ""
    return member.reason if member.reason not in ("", "NonZeroExitCode") else str(member.exit)


def group_members(members: Sequence[Job], findings: Mapping[int, Finding]) -> ArrayResult | None:
    """Failures come first, the most common at the top."""
    if not (array := members[0].array if members else None):
        return None
    alike: dict[Hashable, list[tuple[Job, str]]] = defaultdict(list)
    for member in members:
        found = findings.get(member.id) if member.started_ns else None
        is_trouble = found and found.kind not in ("unknown", "healthy", "ended")
        cause = printable((found.cause if found and is_trouble else "") or _by_slurm(member))
        exit = member.exit if member.state == "FAILED" else None
        alike[member.state, exit, form_of(cause)].append((member, cause))
    ordered = sorted(alike.values(), key=lambda own: (not _has_failed(own[0][0]), not own[0][1], -len(own)))
    groups = [
        MemberGroup(
            indexes=indexes_text(job for job, _ in own),
            count=len(own),
            state=own[0][0].state,
            cause=own[0][1],
            causes_differ=len({cause for _, cause in own}) > 1,
        )
        for own in ordered
    ]
    return ArrayResult(
        id=array.job,
        failed=indexes_text(filter(_has_failed, members)),
        failed_or_unknown=indexes_text(job for job in members if _has_failed(job) or job.state == UNKNOWN),
        groups=groups,
    )
