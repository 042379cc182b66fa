"""The few lines with which srun ends when tasks have failed."""

from msgspec.structs import replace

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey
from stepwire.srun.diagnosis.findings import examine
from stepwire.srun.diagnosis.groups import with_victims_as_one
from stepwire.srun.diagnosis.wording import clip, foremost, headline
from stepwire.srun.reading.sendable import for_summary

_GROUPS = 4
_LINE_CHARACTERS = 200


def failure_summary(catalog: Catalog, key: StepKey) -> list[str]:
    """Empty if no task has failed. No line starts like one of Slurm's, which scripts may look for."""
    try:
        findings = examine(for_summary(catalog, key), [key])
    except (StepwireError, OSError):
        return []  # the step's own exit code matters more than this remark
    (state,) = findings.steps
    groups = with_victims_as_one([group for group in findings.groups if group.state in ("failed", "lost")])
    if not groups:
        return []
    failed = sum(len(group.tasks) for group in groups)
    lines = [clip(line, _LINE_CHARACTERS * 2) for line in findings.verdict.lines]
    lines.append(f"{failed} of {state.info.task_count} tasks of step {key} failed")
    shown = foremost(groups, _GROUPS)
    for group in shown:
        tasks = [findings.members[index].task for index in group.tasks]
        example = findings.members[group.example]
        lines.append(f"  {headline(replace(group, tasks=tasks, example=example.task), example.node)}")
        said = group.lines if group.failed_first or group is shown[0] else group.lines[-1:]
        lines += [f"    | {clip(line, _LINE_CHARACTERS)}" for line in said]
    if others := failed - sum(len(group.tasks) for group in shown):
        lines.append(f"  and {others} more: see `stepwire why {key}`")
    return [f"stepwire: {line}" for line in lines]
