"""squeue, sinfo, scontrol, sacct and scancel, without a fabric."""

import random
import shlex
import subprocess
import sys
from contextlib import suppress

import pytest

from stepwire.schemas.errors import NotFound, StepwireError, UnknownOption, UsageError
from stepwire.schemas.frames import Exit
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import ArrayMember, Job, Share
from stepwire.schemas.messages import JobList
from stepwire.schemas.status import NodeStatus, StepStatus
from stepwire.schemas.steps import Outcome, SourceState, StepInfo, StepState
from stepwire.srun.commands.slurm_names import sacct, scancel, scontrol, sinfo, squeue
from stepwire.srun.commands.slurm_names.selection import parse_targets

SECOND = 10**9
NOW = 1_800_000_000 * SECOND
STARTED = NOW - 62 * SECOND


def make_job(id, state="RUNNING", name="wrap", index=None, **fields):
    array = (
        None if index is None else ArrayMember(job=7, index=index, count=4, lowest=0, highest=3, throttle=1)
    )
    if state != "PENDING":
        fields |= {"shares": (Share("n1", 2, 1), Share("n2", 1, 1)), "started_ns": STARTED}
    return Job(id=id, name=name, user="ann", kind="sbatch", state=state, array=array, **fields)


JOBS = [
    make_job(5, "FAILED", "a long job name", exit=Exit(code=3), ended_ns=NOW - 2 * SECOND),
    make_job(6, name="\x1b[2Jx", work_dir=b"/\xff\t", stdout=b"/o", time_limit_seconds=300),
    make_job(7, index=0),
    *(make_job(7 + index, "PENDING", index=index, reason="JobArrayTaskLimit") for index in (1, 2, 3)),
]
STEPS = [
    StepStatus(key=StepKey(6, BATCH), name="batch", nodes=["n1"], task_count=1, started_ns=STARTED),
    StepStatus(
        key=StepKey(6, 0), name="work", nodes=["n1", "n2"], task_count=2, started_ns=NOW, detached=True
    ),
]
LISTING = JobList(JOBS, STEPS)
NODES = [NodeStatus(name=f"n{n}", cpus=8, used_cpus=2 if n == 1 else 0, up=n != 4) for n in range(1, 5)]


class Store:
    def job_ids(self):
        return [job.id for job in JOBS]

    def job(self, id):
        if id not in self.job_ids():
            raise NotFound(str(id))
        return JOBS[id - 5]

    def steps(self, job):
        return [StepKey(5, 0), StepKey(5, BATCH)] if job == 5 else []

    def state(self, key):
        info = StepInfo(
            key=key, name="batch" if key.step == BATCH else "work", task_count=1, started_ns=STARTED
        )
        return StepState(
            info, [SourceState("n1")], outcome=Outcome(state="FAILED", exit=Exit(3), ended_ns=NOW)
        )


def arguments(module, line):
    return module.COMMAND_LINE.parse(shlex.split(line))


def queue(line, exact_paths=False):
    return squeue.report(arguments(squeue, line), {}, LISTING, NOW, exact_paths)


def account(line):
    return sacct.report(arguments(sacct, line), {}, Store(), NOW)


def cancels(line, **environ):
    parsed = arguments(scancel, line)
    requests = scancel.plan(parsed, scancel.chosen_targets(parsed), JOBS, environ)
    return [(request.job, request.step, request.signal, request.scope) for request in requests]


def test_squeue_default():
    assert queue("") == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        "         7_[1-3%1]      main     wrap      ann PD       0:00      1 (JobArrayTaskLimit)",
        r"                 6      main \x1b[2Jx      ann  R       1:02      2 n[1-2]"
        " (detached: stepwire sattach 6.0)",
        "               7_0      main     wrap      ann  R       1:02      2 n[1-2]",
    ]


@pytest.mark.parametrize(
    ("line", "lines"),
    [
        ("-j 7_0 -o '[%8j][%.8j][%.3j]'", ["[NAME    ][    NAME][NAM]", "[wrap    ][    wrap][wra]"]),
        ("-h -j6 -o '%R %l %L %C %Z'", [r"n[1-2] 5:00 3:58 3 /\xff\x09"]),
        ("-h -j 5", []),
        ("-h -t all -j 5 -o %T", ["FAILED"]),
        ("-h -r -t pd --jobs=7_[1,3],6 -o %i", ["7_1", "7_3"]),
        ("-h -u bob", []),
        ("-h -n wrap -u ann -S -t -o %i", ["7_0", "7_[1-3%1]"]),
        ("-h -j 7_0 -O 'jobid:4,name:.6|,state'", ["7     wrap|RUNNING             "]),
        ("-s -h -j 6 -o '%i %j %N'", ["6.0 work n[1-2]", "6.batch batch n1"]),
        ("-h -s 6.batch -o %M", ["1:02"]),
    ],
)
def test_squeue(line, lines):
    assert queue(line) == lines


def test_squeue_paths_and_errors():
    assert queue("-h -j6 -o %Z", exact_paths=True) == ["/\udcff\t"]
    for line, error in [
        ("-j 99", NotFound),
        ("-o %!", UsageError),
        ("-t x", UsageError),
        ("--x", UnknownOption),
    ]:
        with pytest.raises(error):
            queue(line)


@pytest.mark.parametrize(
    ("line", "lines"),
    [
        ("-h -o '%D %N %c %C'", ["4 n[1-4] 8 2/22/8/32"]),
        ("-h -N -n n[2-3] -o '%N %c'", ["n2 8", "n3 8"]),
        ("-h -p gpu -o '%P %G'", ["gpu (null)"]),
        ("-h -r -o '%T %N'", ["mixed n1", "idle n[2-3]"]),
        (
            "-t idle",
            [
                "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
                "main*        up   infinite      2   idle n[2-3]",
            ],
        ),
    ],
)
def test_sinfo(line, lines):
    assert sinfo.report(arguments(sinfo, line), {}, NODES) == lines


def test_sacct_default():
    assert account("-j 5") == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        "5            a long jo+       main                     3     FAILED      3:0 ",
        "5.batch           batch                                1     FAILED      3:0 ",
        "5.0                work                                1     FAILED      3:0 ",
    ]


@pytest.mark.parametrize(
    ("line", "lines"),
    [
        (
            "-o JobID,State,NodeList --parsable2 -j 7 -j 99",
            ["JobID|State|NodeList", "7_0|RUNNING|n[1-2]", "7_[1-3%1]|PENDING|None assigned"],
        ),
        ("-nXpb -j 5", ["5|FAILED|3:0|"]),
        ("-nP -j 5.0 -o jobid,elapsed,maxrss", ["5|00:01:00|", "5.0|00:01:02|"]),
        ("-nX -j 5 --format=jobid%3,state%-8", ["  5 FAILED   "]),
        ("-nXP -S now-1 -s r,f -o jobid", ["6", "7_0"]),
        ("-nXP -S 2020-01-02T03:04 -s f -o jobid", ["5"]),
    ],
)
def test_sacct(line, lines):
    assert account(line) == lines


def test_scancel():
    assert [job for job, *_ in cancels("7")] == [10, 9, 8, 7]
    assert [job for job, *_ in cancels("-u ann -t R", SLURM_JOB_ID="7")] == [6, 7]
    assert [job for job, *_ in cancels("7_[1-2] 5")] == [9, 8]
    assert cancels("7 --signal USR2 -b") == [(7, None, 12, "batch")]
    assert cancels("--signal=KILL 6") == [(6, None, None, "steps")]
    assert cancels("6.batch,7.0") == [(7, 0, None, "steps"), (6, BATCH, None, "steps")]


def test_scancel_with_empty_values_cancels_nothing():
    assert cancels("-n ''") == cancels("-u ''") == cancels("-w ''") == []
    for line in ("", "-u ann ''"):
        with pytest.raises(UsageError):
            cancels(line)


def test_scontrol_records():
    plain, one_line = arguments(scontrol, ""), arguments(scontrol, "-o")
    lines = scontrol.show_jobs(plain, parse_targets(["6"]), JOBS, NOW, True)
    assert lines[0] == r"JobId=6 JobName=\x1b[2Jx"
    assert lines[-5:] == ["   WorkDir=/\udcff\t", "   StdErr=/o", "   StdIn=/dev/null", "   StdOut=/o", ""]
    [step] = scontrol.show_steps(one_line, parse_targets(["6.0"]), LISTING)
    assert {"StepId=6.0", "NodeList=n[1-2]", "Tasks=2", "Name=work"} <= set(step.split())
    [node] = scontrol.show_nodes(one_line, ["n1"], NODES)
    assert {"CPUTot=8", "State=MIXED"} <= set(node.split())
    with pytest.raises(NotFound):
        scontrol.show_jobs(plain, parse_targets(["99"]), JOBS, NOW, True)


def test_an_arrays_first_task_requeues_only_itself():
    jobs = [make_job(7, index=0), make_job(8, index=1)]
    assert scontrol.jobs_to_requeue(parse_targets(["7"]), jobs, {}) == jobs
    assert scontrol.jobs_to_requeue(parse_targets(["7"]), jobs, {"SLURM_JOB_ID": "7"}) == jobs[:1]


def test_host_lists_need_no_fabric():
    program = """import sys
from stepwire.srun.commands.slurm_names.scontrol import main
main(["show", "hostname", "n[1-2]"])
main(["show", "hostlist", "n1,n2,n7"])
print("zmq" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"n1\nn2\nn[1-2,7]\nFalse\n"


@pytest.mark.parametrize("module", [sacct, scancel, scontrol, sinfo, squeue])
def test_help(module, capfd):
    assert module.main(["--help"]) == 0
    assert capfd.readouterr().out.startswith(f"Usage: {module.__name__.rpartition('.')[2]} ")


def test_every_field_can_be_shown():
    assert len(queue("-t all -O " + ",".join(field.name for field in squeue.JOB_FIELDS))) == 5
    assert len(queue("-s -o %all")) == 3
    assert len(sinfo.report(arguments(sinfo, "-o %all"), {}, NODES)) == 5
    assert len(account("-P -j 5,7 -o " + ",".join(sacct.FIELDS))) == 6


def test_fuzz():
    rng = random.Random(5)
    pieces = [*"%.,:_[]-+*/07ijN² \udcff", "9" * 30, "now", "batch", "jobid", "all", "0001-01-01"]
    commands = {queue: "joOtSuw", account: "joSEsN", cancels: "stuwQ"}
    for _ in range(4000):
        command = rng.choice(list(commands))
        value = shlex.quote("".join(rng.choices(pieces, k=rng.randrange(1, 5))))
        with suppress(StepwireError):
            command(f"-{rng.choice(commands[command])} {value}")


@pytest.mark.parametrize("module", [sacct, scancel, sinfo, squeue])
def test_a_fabric_is_one_cluster(module):
    assert not arguments(module, "--clusters all -M stepwire").operands
    with pytest.raises(UsageError, match="no cluster"):
        arguments(module, "-M other")
