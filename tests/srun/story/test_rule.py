"""The table by which a job is requeued, and what Slurm is asked for it."""

import pytest

from stepwire.schemas.story import Reach, Ruling, Standing, Trouble
from stepwire.srun.backends.slurm.job_state.requeueing import fields_in, flags_like, standing_in
from stepwire.srun.story.rule import rule

SHOWN = """JobId=7 JobName=a ExcNodeList=n9 Requeue=0
   Priority=1 Nice=0 Account=lab QOS=(null)
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:02 TimeLimit=01:00:00 TimeMin=N/A
   PreemptEligibleTime=2030-01-01T00:00:00 PreemptTime=None
   Partition=gpu AllocNode:Sid=login:1
   ReqNodeList=(null) ExcNodeList=n[7-8]
   NodeList=n[1-3]
   NumNodes=3 NumCPUs=192 NumTasks=12 CPUs/Task=4 ReqB:S:C:T=0:0:*:*
   ReqTRES=cpu=32,mem=20G,node=2,gres/gpu=8
   MinCPUsNode=16 MinMemoryNode=10G MinTmpDiskNode=0
   Features=[a100|h100]&ib DelayBoot=00:00:00
   Comment=try Reservation=mine
   TresPerNode=gres/gpu:h100:4
   TresPerTask=cpu=4,gres/gpu=1
"""


def trouble(fault, *nodes, step=None, likeness="a", **more):
    return Trouble(kind="error", fault=fault, nodes=nodes, likeness=likeness, reach=Reach(step=step), **more)


def ruled(now, *before, most=3, objection="", **facts):
    earlier = [Ruling(attempt=n, trouble=each, action="requeue", done=True) for n, each in enumerate(before)]
    standing = Standing(**{"attempt": len(before), "is_running": True, "nodes": ("n1", "n2"), **facts})
    return rule(now, earlier, standing, most, objection)


@pytest.mark.parametrize(
    ("ruling", "action", "excluded", "reason"),
    [
        (ruled(trouble("node", "n2")), "requeue", ("n2",), ""),
        (ruled(trouble("node", "n2"), trouble("node", "n3")), "requeue", ("n2",), ""),
        (ruled(trouble("node", "n2"), objection="too few"), "requeue", (), "could never run: too few"),
        (ruled(trouble("node", "n2"), required=("n2",)), "requeue", (), "--nodelist"),
        (ruled(trouble("node", "login; rm")), "requeue", (), "none of the job's nodes"),
        (ruled(trouble("node", "n2"), refusal="forbidden"), "none", (), "forbidden"),
        (ruled(trouble("node", "n2"), most=0), "none", (), "--max-requeues is 0"),
        (ruled(trouble("code", "n2")), "none", (), "code"),
        (ruled(trouble("limit", "n2")), "none", (), "limit"),
        (ruled(trouble("unknown", "n2")), "requeue", (), ""),
        (ruled(trouble("unknown", was_sent=True)), "none", (), "on purpose"),
        (ruled(trouble("unknown"), attempt=9), "requeue", (), ""),
        (ruled(trouble("unknown"), trouble("unknown")), "none", (), "no new progress"),
        (ruled(trouble("unknown", step=140), trouble("unknown", step=150)), "none", (), "no new progress"),
        (ruled(trouble("unknown", step=160), trouble("unknown", step=150)), "requeue", (), ""),
        (ruled(trouble("unknown", likeness="b"), trouble("unknown")), "requeue", (), ""),
        (
            ruled(trouble("unknown"), trouble("unknown"), trouble("unknown", likeness="b")),
            "none",
            (),
            "0 ended",
        ),
        (ruled(trouble("unknown", step=9), trouble("unknown", step=1), most=1), "none", (), "1 requeue"),
    ],
)
def test_the_table(ruling, action, excluded, reason):
    assert (ruling.action, ruling.excluded, bool(ruling.reason)) == (action, excluded, bool(reason))
    assert reason in ruling.reason


def test_a_node_that_a_dying_errand_did_not_leave_out_goes_with_the_next_requeue():
    missed = Ruling(attempt=0, trouble=trouble("node", "n3"), action="requeue", excluded=("n3",))
    standing = Standing(attempt=1, is_running=True, nodes=("n1", "n2"))
    assert rule(trouble("node", "n1"), [missed], standing, 3).excluded == ("n3", "n1")


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        (Reach(epoch=3, step=5, total=100), Reach(epoch=2, step=90, total=100)),
        (Reach(step=80, total=900), Reach(step=150, total=1000)),
        (Reach(completed_steps=1, step=1), Reach(step=900)),
        (Reach(step=0), Reach()),
    ],
)
def test_progress_counts_through_epochs_stages_and_counts_that_start_over(later, earlier):
    assert later.is_beyond(earlier) and not later.is_beyond(later)


def test_slurm_is_asked_about_a_job_with_the_same_needs():
    fields = fields_in(SHOWN)
    assert standing_in(fields) == Standing(
        attempt=2, is_running=True, nodes=("n1", "n2", "n3"), excluded=("n7", "n8")
    )
    assert " ".join(flags_like(fields)) == (
        "--partition=gpu --account=lab --time=01:00:00 --cpus-per-task=4 --mincpus=16 --mem=10G "
        "--constraint=[a100|h100]&ib --nodes=2-3 --ntasks=8 --gres=gpu:h100:4 --gpus-per-task=1"
    )
    preempted = SHOWN.replace("PreemptTime=None", "PreemptTime=2030-01-01T00:10:00")
    assert not standing_in(fields_in(preempted)).is_running
