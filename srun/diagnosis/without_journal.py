"""What `why` can do for a job of which it has only the output files."""

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.status import TaskProbe
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.targets import Target


def look_without_journal(target: Target, *, visit: bool) -> tuple[dict[StepKey, list[TaskProbe]], list[str]]:
    """Probes of its tasks, and notes on what cannot be told. Both are empty for a job with journals."""
    found = [(job, files) for job in target.jobs() if (files := files_of(target.catalog, job.id))]
    if not found:
        return {}, []
    notes = ["read from files, which do not tell when a line was written or whether any is missing"]
    job, files = found[0]
    files.steps()
    notes += files.troubles
    if not any(each.state == "RUNNING" for each, _ in found):
        return {}, notes
    if target.whole_array:
        return {}, [*notes, "to look at the processes, name one task of the array and add --stacks"]
    if not visit:
        return {}, [*notes, "--stacks looks at the processes, through a short step inside the job"]
    from stepwire.srun.backends.slurm import visiting

    try:
        probes = visiting.visit(job)
    except StepwireError as error:
        return {}, [*notes, f"the tasks' processes were not examined: {error}"]
    key = files.add_tasks({probe.task: node for node, probe in probes})
    return {key: [probe for _, probe in probes]}, notes
