import pytest

from stepwire.daemons.local.environment import batch_variables, job_variables, step_variables, task_variables
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import ArrayMember, Job, Share
from stepwire.schemas.specs import JobSpec, Process, Shape, StepSpec
from stepwire.schemas.steps import Placement

SHARES = (Share("n1", 4, 2), Share("n2", 4, 2))


def variables(shape, **fields):
    job = Job(id=38, name="wrap", user="ann", kind="sbatch", shares=SHARES, **fields)
    return job_variables(job, JobSpec(name="wrap", kind="sbatch", shape=shape, exports={"SLURM_GPUS": "2"}))


def test_job_variables():
    array = ArrayMember(job=37, index=3, count=2, lowest=1, highest=3, stride=2)
    expected = {
        "SLURM_JOB_ID": "38",
        "SLURM_NODELIST": "n[1-2]",
        "SLURM_NTASKS": "4",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_TASKS_PER_NODE": "2(x2)",
        "SLURM_JOB_CPUS_PER_NODE": "4(x2)",
        "SLURM_ARRAY_JOB_ID": "37",
        "SLURM_ARRAY_TASK_ID": "3",
        "SLURM_RESTART_COUNT": "1",
        "SLURM_GPUS": "2",
    }
    assert (
        expected.items()
        <= variables(Shape(ntasks_per_node=2, cpus_per_task=2), array=array, attempt=1).items()
    )


def test_what_was_not_asked_for_is_not_set():
    unset = {"SLURM_NTASKS", "SLURM_CPUS_PER_TASK", "SLURM_RESTART_COUNT", "SLURM_JOB_ACCOUNT"}
    assert unset.isdisjoint(variables(Shape(min_nodes=2)))


def test_step_variables():
    spec = StepSpec(name="x", process=Process())
    placements = [Placement("n1", (0, 1)), Placement("n4", (2,))]
    expected = {"SLURM_STEP_NODELIST": "n[1,4]", "SLURM_NTASKS": "3", "SLURM_TASKS_PER_NODE": "2,1"}
    assert expected.items() <= step_variables(StepKey(38, 0), spec, placements).items()
    assert step_variables(StepKey(38, BATCH), spec, placements[:1]) == {}
    assert (
        batch_variables(Job(id=1, name="", user="", kind="sbatch", shares=SHARES))["SLURM_CPUS_ON_NODE"]
        == "4"
    )


def test_task_variables():
    assert task_variables(1, "n3", (2, 3), 1, Process()) == {
        "SLURM_PROCID": "3",
        "SLURM_LOCALID": "1",
        "SLURM_NODEID": "1",
        "SLURM_GTIDS": "2,3",
        "SLURMD_NODENAME": "n3",
    }


@pytest.mark.parametrize(("visible", "own"), [(None, "2,3"), (b"4,5,6,7", "6,7"), (b"4", "4"), (b"", "")])
def test_gpus_are_split(visible, own):
    environment = {} if visible is None else {b"CUDA_VISIBLE_DEVICES": visible}
    process = Process(environment=environment, gpus_per_task=2)
    assert task_variables(0, "n1", (0, 1), 1, process)["CUDA_VISIBLE_DEVICES"] == own
