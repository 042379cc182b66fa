"""The few lines with which srun ends when tasks have failed."""

from stepwire.daemons.store.catalog import Catalog
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey
from stepwire.srun.diagnosis.groups import group_tasks
from stepwire.srun.diagnosis.last_words import read_last_words
from stepwire.srun.diagnosis.wording import clip, foremost, headline

_GROUPS = 4
_LINES = 3
_LINE_CHARACTERS = 200


def failure_summary(catalog: Catalog, key: StepKey) -> list[str]:
    """Empty if no task has failed. No line starts like one of Slurm's, which scripts may look for."""
    try:
        state, words = read_last_words(catalog.reader(key), _LINES)
    except (StepwireError, OSError):
        return []  # the step's own exit code matters more than this remark
    groups = [group for group in group_tasks(state, words) if group.state in ("failed", "lost")]
    if not groups:
        return []
    failed = sum(len(group.tasks) for group in groups)
    lines = [f"{failed} of {state.info.task_count} tasks of step {key} failed"]
    shown = foremost(groups, _GROUPS)
    for group in shown:
        lines.append(f"  {headline(group, state.node_of_task(group.example))}")
        said = group.lines if group.failed_first or group is shown[0] else group.lines[-1:]
        lines += [f"    | {clip(line, _LINE_CHARACTERS)}" for line in said]
    if others := failed - sum(len(group.tasks) for group in shown):
        lines.append(f"  and {others} more: see `stepwire why {key}`")
    return [f"stepwire: {line}" for line in lines]
