"""Every option of srun, sbatch and salloc, and what Stepwire does about it.

Options that are refused are listed too: on top of a real Slurm, finding where the user's command starts
takes knowing which of them have a value.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Literal

from stepwire.schemas.times import parse_time_limit
from stepwire.srun.backend_table import BACKENDS
from stepwire.srun.options import values
from stepwire.srun.options.scanner import Flag, Scanner
from stepwire.srun.options.site_options import takes_next_word

Treatment = Literal["act", "export", "notice", "container", "refuse"]

SRUN = ("srun",)
SBATCH = ("sbatch",)
SALLOC = ("salloc",)
RUNNERS = SRUN + SBATCH
ALL = SRUN + SBATCH + SALLOC


class Option(Flag):
    def __init__(
        self,
        spelling: str,
        help: str = "",
        parse: Callable[[str], object] | None = None,
        *,
        treatment: Treatment = "act",
        of: tuple[str, ...] = ALL,
        field: str = "",
        variables: str = "",
        exported_as: str = "",
        keywords: str = "",
        own: bool = False,
        output: bool = False,
        repeatable: bool = False,
    ) -> None:
        """A variable written *_NAME stands for SLURM_NAME, SBATCH_NAME and SALLOC_NAME."""
        super().__init__(spelling, help, own)
        self.parse = parse or (values.parse_switch if self.takes == "nothing" else values.unicode_text)
        self.treatment = treatment
        self.commands = of
        self.field = field or (self.names[0].replace("-", "_") if treatment == "act" else "")
        """Where in Options the parsed value goes, if anywhere."""
        self.variables = [
            name.replace("*", prefix)
            for name in variables.split()
            for prefix in (("SLURM", "SBATCH", "SALLOC") if "*" in name else ("",))
        ]
        """Input variables; later ones win. SBATCH_* serve sbatch, SALLOC_* salloc, and all others srun."""
        self.exported_as = exported_as
        self.keywords = keywords.split()
        """Python names beside the long ones."""
        self.output = output or own
        """About input and output, so Stepwire must understand it even on top of a real Slurm."""
        self.repeatable = repeatable


def _all(treatment: Treatment, spellings: str, of: tuple[str, ...] = ALL) -> list[Option]:
    return [Option(spelling, treatment=treatment, of=of) for spelling in spellings.split()]


# fmt: off
TABLE = (
    # Shape
    Option("nodes|N=MIN[-MAX]", "number of nodes", values.parse_node_range,
           variables="SLURM_NNODES SLURM_JOB_NUM_NODES"),
    Option("ntasks|n=N", "number of tasks", values.parse_count, variables="SLURM_NPROCS SLURM_NTASKS"),
    Option("ntasks-per-node|tasks-per-node=N", "tasks on each node", values.parse_count,
           variables="SLURM_NTASKS_PER_NODE"),
    Option("cpus-per-task|c=N", "CPUs to count for each task; tasks are not bound to them",
           values.parse_count, variables="SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK"),
    Option("nodelist|w=HOSTS", "nodes to include: a host list, or a path with a slash", values.parse_hosts,
           keywords="required_nodes"),
    Option("nodefile|F=FILE", "nodes to include, from a file", values.parse_host_path, field="nodelist"),
    Option("exclude|x=HOSTS", "nodes to leave out", values.parse_hosts, keywords="excluded_nodes"),
    Option("relative|r=N", "start at this node of the job, counting from 0", values.parse_offset, of=SRUN),
    Option("distribution|m=ORDER", "order of tasks: block, cyclic or arbitrary", values.parse_distribution,
           variables="*_DISTRIBUTION"),
    Option("exclusive[=KIND]", "take whole nodes", values.parse_exclusive, variables="*_EXCLUSIVE"),
    Option("overcommit|O", "allow more tasks than CPUs", variables="*_OVERCOMMIT"),
    Option("overlap", "share CPUs with other steps", of=SRUN, variables="SLURM_OVERLAP"),
    Option("jobid=ID", "run in this job", values.parse_job_id, of=SRUN,
           variables="SLURM_JOBID SLURM_JOB_ID"),
    Option("multi-prog", "the command is a file that gives each task its own", of=SRUN),

    # Input and output
    Option("output|o=PATTERN", "file for stdout", values.parse_path, of=RUNNERS, output=True,
           variables="SLURM_STDOUTMODE SPUR_OUTPUT SRUN_OUTPUT SBATCH_OUTPUT", keywords="standard_output"),
    Option("error|e=PATTERN", "file for stderr (default: with stdout)", values.parse_path, of=RUNNERS,
           output=True, variables="SLURM_STDERRMODE SPUR_ERROR SRUN_ERROR SBATCH_ERROR",
           keywords="standard_error"),
    Option("input|i=PATTERN", "file for stdin; srun also takes all, none or a task", values.parse_path,
           of=RUNNERS, output=True, variables="SLURM_STDINMODE SRUN_INPUT SBATCH_INPUT",
           keywords="standard_in"),
    Option("open-mode=MODE", "append to output files, or truncate them", values.parse_open_mode, of=RUNNERS,
           output=True, variables="*_OPEN_MODE", keywords="log_files_open_mode"),
    Option("label|l", "put the task number before each line", of=SRUN, output=True,
           variables="SLURM_LABELIO SPUR_LABELIO"),
    Option("label-format=TEXT", "a label of your own, with {task}, {node} and {time}",
           values.parse_label_format, of=SRUN, own=True),
    Option("carry", "on Slurm, let Stepwire carry the output: whole long lines, live bars",
           of=RUNNERS, own=True, variables="STEPWIRE_CARRY"),
    Option("unbuffered|u", "make stdout a terminal, so that programs flush each line", of=SRUN, output=True,
           variables="SLURM_UNBUFFEREDIO"),
    Option("pty", "give task 0 a terminal", of=SRUN, output=True),
    Option("quiet|Q", "print no notices", output=True),
    Option("parsable", "print only the job id", of=SBATCH, output=True),
    Option("forward-files=GLOB", "add these node-local files to the output; may be repeated",
           values.parse_path, of=RUNNERS, own=True, repeatable=True, variables="STEPWIRE_FORWARD_FILES"),
    Option("forward-ray", "add Ray's worker and error logs to the output", of=RUNNERS, own=True,
           variables="STEPWIRE_FORWARD_RAY"),
    Option("warn-silent=SECONDS", "report tasks that write nothing for this long", values.parse_seconds,
           of=RUNNERS, own=True, variables="STEPWIRE_WARN_SILENT"),
    Option("hang-after=DURATION", "judge the job when it makes no progress for this long: 90, 10m, 1h30m",
           values.parse_duration, of=RUNNERS, own=True, variables="STEPWIRE_HANG_AFTER"),
    Option("on-hang=ACTION", "if it is hung: report (the default), cancel or requeue",
           values.OneOf("report", "cancel", "requeue"), of=RUNNERS, own=True, variables="STEPWIRE_ON_HANG"),
    Option("on-failure=ACTION", "if it fails: report (the default), cancel ranks that only wait, or requeue",
           values.OneOf("report", "cancel", "requeue"), of=RUNNERS, own=True,
           variables="STEPWIRE_ON_FAILURE"),
    Option("max-requeues=N", "how often --on-failure and --on-hang may requeue a job (default: 3)",
           values.parse_offset, of=RUNNERS, own=True, variables="STEPWIRE_MAX_REQUEUES"),
    Option("notify=COMMAND", "run this on a hang, failure, divergence, near limit or end; JSON on stdin",
           os.fsencode, of=RUNNERS, own=True, variables="STEPWIRE_NOTIFY"),

    # Life
    Option("job-name|J=NAME", "name of the job or step", values.parse_name,
           variables="SLURM_JOB_NAME SBATCH_JOB_NAME", keywords="name"),
    Option("chdir|D|workdir=DIR", "working directory", values.parse_path, variables="SLURM_WORKING_DIR",
           keywords="working_directory work_dir"),
    Option("export=LIST", "variables to pass on: ALL, NONE, or NAME[=VALUE],...", os.fsencode, of=RUNNERS,
           variables="SLURM_EXPORT_ENV SRUN_EXPORT_ENV SBATCH_EXPORT"),
    Option("set-env=NAME=VALUE", "set one variable to any text; may be repeated", values.parse_assignment,
           own=True, repeatable=True, keywords="environment"),
    Option("time|t=TIME", "limit, in whole minutes: M, M:S, H:M:S, D-H[:M[:S]]", parse_time_limit,
           variables="*_TIMELIMIT", keywords="time_limit"),
    Option("signal=[B:]SIGNAL[@SECONDS]", "signal to send before the time limit",
           values.parse_warning_signal, variables="*_SIGNAL"),
    Option("array|a=INDEXES", "one job for each index, as in 0-9:2%3", values.parse_array, of=SBATCH,
           variables="SBATCH_ARRAY_INX"),
    Option("dependency|d=LIST", "wait for other jobs, as in afterok:12", values.parse_dependencies,
           variables="SLURM_DEPENDENCY", keywords="dependencies"),
    Option("requeue", "allow the job to be requeued (the default)", of=SBATCH, variables="SBATCH_REQUEUE",
           keywords="is_requeueable"),
    Option("no-requeue", "forbid that", values.parse_negated_switch, of=SBATCH, field="requeue",
           variables="SBATCH_NO_REQUEUE"),
    Option("kill-on-bad-exit|K[=0|1]", "end all tasks when one fails", values.parse_switch, of=SRUN,
           variables="SLURM_KILL_BAD_EXIT"),
    Option("wait|W=SECONDS", "end all tasks this long after the first has ended", values.parse_whole_seconds,
           of=SRUN, field="wait_seconds", variables="SLURM_WAIT"),
    Option("wait|W", "return when the job has ended, with its exit code", of=SBATCH,
           variables="SBATCH_WAIT"),
    Option("wrap=COMMAND", "run this shell command in place of a script", os.fsencode, of=SBATCH),
    Option("ignore-pbs", "say nothing about #PBS and #BSUB lines", of=SBATCH, variables="SBATCH_IGNORE_PBS"),
    Option("detach", "start the step, print its id and return", of=SRUN, own=True),
    Option("on-disconnect=ACTION", "if srun is lost: detach (the default), or cancel (in Slurm's batch jobs)",
           values.OneOf("detach", "cancel"), of=SRUN, own=True, variables="STEPWIRE_ON_DISCONNECT"),
    Option("backend=NAME", "who launches tasks: local or slurm", values.OneOf(*BACKENDS), own=True),
    Option("help|h|usage", "show this text", output=True),
    Option("version|V", "show the version", output=True),

    # Passed on to the job, which may read them
    Option("partition|p=NAME", "sets SLURM_JOB_PARTITION", values.parse_partition, treatment="export",
           field="partition", variables="*_PARTITION", keywords="partitions"),
    Option("account|A=NAME", "sets SLURM_JOB_ACCOUNT", values.parse_name, treatment="export",
           field="account", variables="*_ACCOUNT"),
    Option("gpus-per-task=N", "sets SLURM_GPUS_PER_TASK, and splits CUDA_VISIBLE_DEVICES among tasks",
           values.parse_gpus, treatment="export", field="gpus_per_task", variables="*_GPUS_PER_TASK",
           exported_as="SLURM_GPUS_PER_TASK"),
    Option("gpus-per-node=N", "sets SLURM_GPUS_PER_NODE", values.parse_gpus, treatment="export",
           variables="*_GPUS_PER_NODE", exported_as="SLURM_GPUS_PER_NODE"),

    # Accepted with a notice: the same program runs, in the same place
    Option("mem=SIZE", "", values.parse_megabytes, treatment="notice", exported_as="SLURM_MEM_PER_NODE",
           variables="SBATCH_MEM_PER_NODE SALLOC_MEM_PER_NODE", keywords="memory_per_node"),
    Option("mem-per-cpu=SIZE", "", values.parse_megabytes, treatment="notice",
           exported_as="SLURM_MEM_PER_CPU", variables="SBATCH_MEM_PER_CPU SALLOC_MEM_PER_CPU"),
    Option("mem-per-gpu=SIZE", "", values.parse_megabytes, treatment="notice",
           exported_as="SLURM_MEM_PER_GPU", variables="SBATCH_MEM_PER_GPU SALLOC_MEM_PER_GPU"),
    Option("gpus|G=N", "", values.parse_gpus, treatment="notice", exported_as="SLURM_GPUS",
           variables="SBATCH_GPUS SALLOC_GPUS"),
    Option("cpus-per-gpu=N", "", values.parse_count, treatment="notice", exported_as="SLURM_CPUS_PER_GPU",
           variables="SBATCH_CPUS_PER_GPU SALLOC_CPUS_PER_GPU"),
    Option("gres=LIST", treatment="notice", variables="SBATCH_GRES SALLOC_GRES", keywords="gres_per_node"),
    Option("qos|q=NAME", treatment="notice", exported_as="SLURM_JOB_QOS", variables="SBATCH_QOS SALLOC_QOS"),
    Option("constraint|C=LIST", treatment="notice", variables="SBATCH_CONSTRAINT SALLOC_CONSTRAINT"),
    Option("reservation=NAME", treatment="notice", variables="SBATCH_RESERVATION SALLOC_RESERVATION"),
    Option("mpi=TYPE", "", values.parse_mpi, treatment="notice", of=SRUN, variables="SLURM_MPI_TYPE"),
    *_all("notice", """
        acctg-freq=V cluster-constraint=V comment=V contiguous core-spec|S=V cores-per-socket=V cpu-freq=V
        delay-boot=V extra=V extra-node-info|B=V gpu-bind=V gpu-freq=V gpus-per-socket=V gres-flags=V hint=V
        licenses|L=V mail-type=V mail-user=V mcs-label=V mem-bind|mem_bind=V mincpus=V network=V nice[=V]
        no-kill|k[=V] ntasks-per-core=V ntasks-per-socket=V oom-kill-step[=V] oversubscribe|s power=V prefer=V
        priority=V profile=V segment=V sockets-per-node=V spread-job switches=V thread-spec=V
        threads-per-core=V time-min=V tmp=V tres-bind=V tres-per-task=V use-min-nodes verbose|v
        wait-all-nodes=V wckey=V mem-update=V"""),
    *_all("notice", "propagate[=V]", RUNNERS),
    *_all("notice", """
        accel-bind=V cpu-bind|cpu_bind=V disable-status|X exact msg-timeout=V quit-on-interrupt
        resv-ports[=V] slurmd-debug=V threads|T=V treewidth=V whole""", SRUN),
    *_all("notice", "batch=V get-user-env[=V] kill-on-invalid-dep=V", SBATCH),
    *_all("notice", "bell no-bell", SALLOC),

    # Refused unless the user says how containers are run
    *_all("container", """
        container=V container-id=V container-image=V container-mounts=V container-workdir=V
        container-name=V container-save=V container-env=V container-mount-home no-container-mount-home
        container-remap-root no-container-remap-root container-entrypoint no-container-entrypoint
        container-entrypoint-log container-writable container-readonly container-unshare=V runtime=V"""),

    # Refused: each changes what runs, where, when or as whom
    *_all("refuse", """
        bb=V bbf=V begin|b=V clusters|M|cluster=V consolidate-segments deadline=V gid=V hold|H
        ntasks-per-gpu=V ntasks-per-tres=V reboot resources=V spread-segments stepmgr uid=V x11[=V]"""),
    *_all("refuse", "test-only", RUNNERS),
    *_all("refuse", "immediate|I[=V]", SRUN + SALLOC),
    *_all("refuse", """
        async bcast[=V] bcast-exclude=V compress[=V] debugger-test epilog=V external-launcher
        het-group|pack-group=V interactive no-allocate|Z preserve-env|E prolog=V send-libs[=V] task-epilog=V
        task-prolog=V wait-for-children ignore-signals=V""", SRUN),
    *_all("refuse", "export-file=V", SBATCH),
    *_all("refuse", "kill-command|K[=V] no-shell", SALLOC),
)
# fmt: on


def site_option(flag: str) -> Option:
    """One that only the real Slurm knows."""
    return Option(f"{flag.removeprefix('--')}[=V]", treatment="refuse")


def options_of(command: str) -> list[Option]:
    return [option for option in TABLE if command in option.commands]


@cache
def scanner_of(command: str) -> Scanner[Option]:
    return Scanner(command, options_of(command), partial(takes_next_word, command), command == "sbatch")
