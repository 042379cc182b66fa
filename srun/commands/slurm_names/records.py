"""The Name=Value records of `scontrol show`."""

import os

from stepwire.schemas.hostlist import compress
from stepwire.schemas.jobs import DEFAULT_PARTITION, Job
from stepwire.schemas.status import NodeStatus, StepStatus
from stepwire.schemas.text import printable
from stepwire.schemas.times import format_elapsed, format_moment
from stepwire.srun.commands.slurm_names.rows import NULL, JobRow
from stepwire.srun.commands.slurm_names.sinfo import node_megabytes, node_state


def _hosts(names: tuple[str, ...] | list[str]) -> str:
    return printable(compress(names)) or NULL


def job_record(row: JobRow, details: bool = False) -> list[str]:
    job = row.job
    array = ""
    if job.array:
        throttle = f" ArrayTaskThrottle={job.array.throttle}" if job.array.throttle else ""
        array = f" ArrayJobId={job.array.job} ArrayTaskId={row.indexes}{throttle}"
    batch = job.kind == "sbatch"
    # A value with a space in it would read as the start of another field.
    reason = row.reason.replace(" ", "_")
    lines = [
        f"JobId={job.id}{array} JobName={printable(job.name)}",
        f"UserId={printable(job.user)}({os.getuid()}) Account={printable(job.account) or NULL}",
        f"JobState={job.state} Reason={reason} Dependency={row.dependency}",
        f"Requeue={job.requeue:d} Restarts={job.attempt} BatchFlag={batch:d} "
        f"ExitCode={job.exit.code}:{job.exit.signal}",
        f"RunTime={format_elapsed(row.elapsed)} TimeLimit={format_elapsed(job.time_limit_seconds)}",
        f"SubmitTime={format_moment(job.submitted_ns)}",
        f"StartTime={format_moment(row.started_ns)} EndTime={format_moment(row.expected_end_ns)}",
        f"Partition={printable(job.partition)}",
        f"ReqNodeList={_hosts(job.shape.nodelist)} ExcNodeList={_hosts(job.shape.exclude)}",
        f"NodeList={row.nodelist}",
        *([f"BatchHost={printable(job.nodes[0])}"] if row.nodelist else []),
        f"NumNodes={row.node_count} NumCPUs={row.cpus} NumTasks={row.task_count} "
        f"CPUs/Task={job.shape.cpus_per_task or 1}",
        f"TRES=cpu={row.cpus},node={row.node_count}",
        *(f"  Nodes={printable(share.node)} CPUs={share.cpus}" for share in job.shares if details),
        f"Command={row.path(job.script_path) or NULL}",
        f"WorkDir={row.path(job.work_dir)}",
    ]
    if batch:
        lines += [
            f"StdErr={row.path(job.stderr or job.stdout)}",
            f"StdIn={row.path(job.stdin or b'/dev/null')}",
            f"StdOut={row.path(job.stdout)}",
        ]
    return lines


def step_record(job: Job, step: StepStatus) -> list[str]:
    return [
        f"StepId={job.display_id}.{step.key.step_name} UserId={os.getuid()} "
        f"StartTime={format_moment(step.started_ns)} TimeLimit={format_elapsed(step.time_limit_seconds)}",
        f"State=RUNNING Partition={printable(job.partition)} NodeList={_hosts(step.nodes)}",
        f"Nodes={len(step.nodes)} Tasks={step.task_count} Name={printable(step.name)}",
        f"Detached={'Yes' if step.detached else 'No'} Viewers={step.viewers}",
    ]


def node_record(node: NodeStatus) -> list[str]:
    host = printable(node.hostname or node.name)
    return [
        f"NodeName={printable(node.name)} CoresPerSocket=1",
        f"CPUAlloc={node.used_cpus} CPUEfctv={node.cpus} CPUTot={node.cpus}",
        f"AvailableFeatures={NULL}",
        f"Gres={NULL}",
        f"NodeAddr={host} NodeHostName={host}",
        f"RealMemory={node_megabytes(node)} AllocMem=0 Sockets={node.cpus}",
        f"State={node_state(node).upper()} ThreadsPerCore=1",
        f"Partitions={DEFAULT_PARTITION}",
        f"CfgTRES=cpu={node.cpus}",
        f"AllocTRES={f'cpu={node.used_cpus}' if node.used_cpus else ''}",
    ]


def lay_out(records: list[list[str]], one_line: bool) -> list[str]:
    if one_line:
        return [" ".join(record) for record in records]
    return [line for first, *rest in records for line in (first, *(f"   {line}" for line in rest), "")]
