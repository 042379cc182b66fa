"""Types that let a checker find a misspelt option or state. They cost nothing at run time."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from stepwire.schemas import jobs, steps
from stepwire.schemas.jobs import JobState

StepState = Literal["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "REQUEUED", "UNKNOWN"]

if TYPE_CHECKING:

    class JobInfo(jobs.Job, kw_only=True):
        state: JobState

    class Outcome(steps.Outcome, frozen=True, kw_only=True):
        state: StepState

else:
    JobInfo, Outcome = jobs.Job, steps.Outcome

_Count = int | str | None
_Path = str | bytes | os.PathLike[str] | os.PathLike[bytes] | None
_Hosts = _Path | Sequence[str]
_Limit = int | str | timedelta | None


class _CommonOptions(TypedDict, total=False):
    """`extra_options` takes those that only your Slurm knows, such as the options of its plug-ins."""

    nodes: _Count | tuple[int, int]
    ntasks: _Count
    ntasks_per_node: _Count
    tasks_per_node: _Count
    cpus_per_task: _Count
    nodelist: _Hosts
    required_nodes: _Hosts
    exclude: _Hosts
    excluded_nodes: _Hosts
    overcommit: bool | None
    output: _Path
    standard_output: _Path
    error: _Path
    standard_error: _Path
    input: _Path
    standard_in: _Path
    quiet: bool | None
    forward_files: _Path | Sequence[_Path]
    forward_ray: bool | None
    carry: bool | None
    job_name: _Path
    name: _Path
    chdir: _Path
    workdir: _Path
    working_directory: _Path
    work_dir: _Path
    set_env: Mapping[str, _Path] | None
    environment: Mapping[str, _Path] | None
    time: _Limit
    time_limit: _Limit
    cpus_per_gpu: _Count
    contiguous: bool | None
    oversubscribe: bool | None
    spread_job: bool | None
    use_min_nodes: bool | None
    verbose: bool | None
    container_mount_home: bool | None
    no_container_mount_home: bool | None
    container_remap_root: bool | None
    no_container_remap_root: bool | None
    container_entrypoint: bool | None
    no_container_entrypoint: bool | None
    container_entrypoint_log: bool | None
    container_writable: bool | None
    container_readonly: bool | None
    begin: str | datetime | timedelta | None
    consolidate_segments: bool | None
    deadline: str | datetime | timedelta | None
    hold: bool | None
    reboot: bool | None
    spread_segments: bool | None
    stepmgr: bool | None
    test_only: bool | None
    hang_after: Any
    notify: Any
    on_hang: Any
    on_failure: Any
    max_requeues: int | None
    warn_silent: Any
    extra_options: Mapping[str, object] | None
    nodefile: Any
    distribution: Any
    exclusive: Any
    open_mode: Any
    log_files_open_mode: Any
    export: Any
    signal: Any
    dependency: Any
    dependencies: Any
    backend: Any
    partition: Any
    partitions: Any
    account: Any
    gpus_per_task: Any
    gpus_per_node: Any
    mem: Any
    memory_per_node: Any
    mem_per_cpu: Any
    mem_per_gpu: Any
    gpus: Any
    gres: Any
    gres_per_node: Any
    qos: Any
    constraint: Any
    reservation: Any
    acctg_freq: Any
    cluster_constraint: Any
    comment: Any
    core_spec: Any
    cores_per_socket: Any
    cpu_freq: Any
    delay_boot: Any
    extra: Any
    extra_node_info: Any
    gpu_bind: Any
    gpu_freq: Any
    gpus_per_socket: Any
    gres_flags: Any
    hint: Any
    licenses: Any
    mail_type: Any
    mail_user: Any
    mcs_label: Any
    mem_bind: Any
    mincpus: Any
    network: Any
    nice: Any
    no_kill: Any
    ntasks_per_core: Any
    ntasks_per_socket: Any
    oom_kill_step: Any
    power: Any
    prefer: Any
    priority: Any
    profile: Any
    segment: Any
    sockets_per_node: Any
    switches: Any
    thread_spec: Any
    threads_per_core: Any
    time_min: Any
    tmp: Any
    tres_bind: Any
    tres_per_task: Any
    wait_all_nodes: Any
    wckey: Any
    mem_update: Any
    propagate: Any
    container: Any
    container_id: Any
    container_image: Any
    container_mounts: Any
    container_workdir: Any
    container_name: Any
    container_save: Any
    container_env: Any
    container_unshare: Any
    runtime: Any
    bb: Any
    bbf: Any
    clusters: Any
    cluster: Any
    gid: Any
    ntasks_per_gpu: Any
    ntasks_per_tres: Any
    resources: Any
    uid: Any
    x11: Any


class RunOptions(_CommonOptions, total=False):
    """The keywords of `run`."""

    overlap: bool | None
    multi_prog: bool | None
    label: bool | None
    unbuffered: bool | None
    pty: bool | None
    detach: bool | None
    disable_status: bool | None
    exact: bool | None
    quit_on_interrupt: bool | None
    whole: bool | None
    debugger_test: bool | None
    external_launcher: bool | None
    interactive: bool | None
    no_allocate: bool | None
    preserve_env: bool | None
    wait_for_children: bool | None
    relative: Any
    jobid: Any
    label_format: Any
    kill_on_bad_exit: Any
    wait: Any
    on_disconnect: Any
    mpi: Any
    accel_bind: Any
    cpu_bind: Any
    msg_timeout: Any
    resv_ports: Any
    slurmd_debug: Any
    threads: Any
    treewidth: Any
    immediate: Any
    bcast: Any
    bcast_exclude: Any
    compress: Any
    epilog: Any
    het_group: Any
    pack_group: Any
    prolog: Any
    send_libs: Any
    task_epilog: Any
    task_prolog: Any
    ignore_signals: Any


class SubmitOptions(_CommonOptions, total=False):
    """The keywords of `submit`."""

    parsable: bool | None
    array: _Count | Sequence[int | str]
    requeue: bool | None
    is_requeueable: bool | None
    no_requeue: bool | None
    wait: bool | None
    wrap: _Path
    ignore_pbs: bool | None
    script_args: Sequence[_Path] | None
    batch: Any
    get_user_env: Any
    kill_on_invalid_dep: Any
    export_file: Any
