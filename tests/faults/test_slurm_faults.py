import contextlib
import os
import re

import pytest

from tests.faults.rig import LoopDisk
from tests.faults.slurm_runner import SlurmRunner, losses, own_cluster
from tests.support import REPO, Fabric, need

LINES = [b"a;\n", b"b;\n", b"c;\n"]


@pytest.fixture(scope="module")
def slurm_conf():
    need(os.geteuid() == 0 and os.path.exists("/usr/sbin/slurmd"), "needs root and the slurm-wlm package")
    with own_cluster() as conf:
        yield conf


def test_no_slurm_job_is_harmed_and_no_loss_is_silent_under_random_faults(tmp_path, slurm_conf):
    with contextlib.closing(LoopDisk(tmp_path / "trial", 8)) as disk:
        need(disk.mounted, "needs a loop device")
    runner = SlurmRunner(tmp_path, seed=0, slurm_conf=slurm_conf)
    runner.faults_per_step = 18
    runner.run(36)
    assert runner.jobs.total() == 2
    assert len(runner.dealt) > len(runner.kinds) // 2


@pytest.mark.parametrize(
    ("shown", "found"),
    [(b"a;\nb;\nc;\n", (0, 0)), (b"a;\nb<gap>c;\n", (1, 0)), (b"a;\nc;\n", (0, 1)), (b"<gap>b;\n", (1, 1))],
)
def test_the_runner_tells_marked_losses_from_silent_ones(shown, found):
    assert losses(shown, LINES, "") == found


@pytest.mark.parametrize("shown", [b"a;\na;\nb;\nc;\n", b"b;\na;\nc;\n", b"a;\n;\nb;\nc;\n"])
def test_the_runner_refuses_doubled_and_misplaced_output(shown):
    with pytest.raises(AssertionError):
        losses(shown, LINES, "")


def test_the_requeue_example_resumes_while_one_viewer_follows(tmp_path, slurm_conf):
    settings = {"SLURM_CONF": slurm_conf, "STEPWIRE_LISTEN": "127.0.0.1"}
    with contextlib.closing(Fabric(tmp_path, **settings)) as fabric:
        shown = fabric.out(program=REPO / "examples/requeue/run.sh")
    assert re.findall(r"(?m)^step (\d+) loss", shown) == [str(step) for step in range(60)]
    saved = re.search(r"saved a checkpoint before step (\d+)", shown)[1]
    assert re.findall(r"starting at step (\d+)", shown) == ["0", saved]
