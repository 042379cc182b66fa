"""The few lines with which srun ends when tasks have failed."""

from msgspec.structs import replace

from stepwire.schemas.text import clip
from stepwire.srun.diagnosis.read.groups import with_victims_as_one
from stepwire.srun.diagnosis.render.groups import foremost, headline
from stepwire.srun.diagnosis.render.result import Diagnosis

_GROUPS = 4
_LINE_CHARACTERS = 200


def summary_lines(diagnosis: Diagnosis) -> list[str]:
    """Empty if no task has failed. No line starts like one of Slurm's, which scripts may look for."""
    (state,) = diagnosis.steps
    key = state.info.key
    groups = with_victims_as_one([group for group in diagnosis.groups if group.state in ("failed", "lost")])
    if not groups:
        return []
    failed = sum(len(group.tasks) for group in groups)
    lines = [clip(line, _LINE_CHARACTERS * 2) for line in diagnosis.verdict.lines]
    lines.append(f"{failed} of {state.info.task_count} tasks of step {key} failed")
    shown = foremost(groups, _GROUPS)
    for group in shown:
        tasks = [diagnosis.members[index].task for index in group.tasks]
        example = diagnosis.members[group.example]
        lines.append(f"  {headline(replace(group, tasks=tasks, example=example.task), example.node)}")
        said = group.lines if group.failed_first or group is shown[0] else group.lines[-1:]
        lines += [f"    | {clip(line, _LINE_CHARACTERS)}" for line in said if group.speaker is None]
    if others := failed - sum(len(group.tasks) for group in shown):
        lines.append(f"  and {others} more: see `stepwire why {key}`")
    return [f"stepwire: {line}" for line in lines]
