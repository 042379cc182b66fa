"""The SLURM_* variables of a job, a step and a task. Each level overrides the one before."""

import os
from collections.abc import Mapping, Sequence

from stepwire.schemas.hostlist import compress
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.ranks import format_counts
from stepwire.schemas.specs import JobSpec, Process, StepSpec
from stepwire.schemas.steps import Placement

CLUSTER_NAME = "stepwire"


def _as_text(variables: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in variables.items() if value is not None}


def encoded(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}


def job_variables(job: Job, spec: JobSpec) -> dict[str, str]:
    shape = spec.shape
    nodes = compress(job.nodes)
    counted = shape.ntasks or shape.ntasks_per_node
    ntasks = sum(share.tasks for share in job.shares) if counted else None
    # Without a task count, Slurm reports how many tasks would fit.
    tasks = [
        share.tasks if counted else max(share.tasks, share.cpus // (shape.cpus_per_task or 1))
        for share in job.shares
    ]
    variables: dict[str, object] = {
        **spec.exports,
        "SLURM_CLUSTER_NAME": CLUSTER_NAME,
        "SLURM_JOB_ID": job.id,
        "SLURM_JOBID": job.id,
        "SLURM_JOB_NAME": job.name,
        "SLURM_JOB_USER": job.user,
        "SLURM_JOB_UID": os.getuid(),
        "SLURM_JOB_GID": os.getgid(),
        "SLURM_JOB_PARTITION": job.partition,
        "SLURM_JOB_ACCOUNT": job.account or None,
        "SLURM_JOB_NODELIST": nodes,
        "SLURM_NODELIST": nodes,
        "SLURM_JOB_NUM_NODES": len(job.shares),
        "SLURM_NNODES": len(job.shares),
        "SLURM_JOB_CPUS_PER_NODE": format_counts(share.cpus for share in job.shares),
        "SLURM_TASKS_PER_NODE": format_counts(tasks),
        "SLURM_NTASKS": ntasks,
        "SLURM_NPROCS": ntasks,
        "SLURM_NTASKS_PER_NODE": shape.ntasks_per_node,
        "SLURM_CPUS_PER_TASK": shape.cpus_per_task,
        "SLURM_SUBMIT_DIR": os.fsdecode(spec.submit_dir),
        "SLURM_RESTART_COUNT": job.attempt or None,
    }
    if job.array:
        variables |= {
            "SLURM_ARRAY_JOB_ID": job.array.job,
            "SLURM_ARRAY_TASK_ID": job.array.index,
            "SLURM_ARRAY_TASK_COUNT": job.array.count,
            "SLURM_ARRAY_TASK_MIN": job.array.lowest,
            "SLURM_ARRAY_TASK_MAX": job.array.highest,
            "SLURM_ARRAY_TASK_STEP": job.array.stride,
        }
    return _as_text(variables)


def batch_variables(job: Job) -> dict[str, str]:
    first = job.shares[0]
    return {"ENVIRONMENT": "BATCH", "HOSTNAME": first.node, "SLURM_CPUS_ON_NODE": str(first.cpus)}


def step_variables(key: StepKey, spec: StepSpec, placements: Sequence[Placement]) -> dict[str, str]:
    """Empty for the batch step, whose script must see the shape of the whole job."""
    if key.step == BATCH:
        return {}
    counts = [len(placement.tasks) for placement in placements]
    return _as_text(
        {
            "SLURM_JOB_ID": key.job,
            "SLURM_JOBID": key.job,
            "SLURM_STEP_ID": key.step,
            "SLURM_STEPID": key.step,
            "SLURM_STEP_NODELIST": compress(placement.node for placement in placements),
            "SLURM_STEP_NUM_NODES": len(counts),
            "SLURM_NNODES": len(counts),
            "SLURM_STEP_NUM_TASKS": sum(counts),
            "SLURM_NTASKS": sum(counts),
            "SLURM_NPROCS": sum(counts),
            "SLURM_STEP_TASKS_PER_NODE": format_counts(counts),
            "SLURM_TASKS_PER_NODE": format_counts(counts),
            "SLURM_NTASKS_PER_NODE": spec.shape.ntasks_per_node,
            "SLURM_CPUS_PER_TASK": spec.shape.cpus_per_task,
        }
    )


def task_variables(
    source: int, node: str, tasks: Sequence[int], local_id: int, process: Process
) -> dict[str, str]:
    variables = {
        "SLURM_PROCID": str(tasks[local_id]),
        "SLURM_LOCALID": str(local_id),
        "SLURM_NODEID": str(source),
        "SLURM_GTIDS": ",".join(map(str, tasks)),
        "SLURMD_NODENAME": node,
    }
    if process.gpus_per_task:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(_own_gpus(local_id, process))
    return variables


def _own_gpus(local_id: int, process: Process) -> list[str]:
    """The task's slice of the visible devices. If they are too few, the slices start over."""
    positions = range(local_id * process.gpus_per_task, (local_id + 1) * process.gpus_per_task)
    visible = process.environment.get(b"CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(position) for position in positions]
    devices = os.fsdecode(visible).split(",")
    return [devices[position % len(devices)] for position in positions[: len(devices)]]
