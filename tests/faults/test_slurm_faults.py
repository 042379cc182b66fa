import contextlib
import os

import pytest

from tests.faults.rig import LoopDisk
from tests.faults.slurm_runner import SlurmRunner, losses
from tests.support import need

LINES = [b"a;\n", b"b;\n", b"c;\n"]


def test_no_slurm_job_is_harmed_and_no_loss_is_silent_under_random_faults(tmp_path):
    need(os.geteuid() == 0 and os.path.exists("/usr/sbin/slurmd"), "needs root and the slurm-wlm package")
    with contextlib.closing(LoopDisk(tmp_path / "trial", 8)) as disk:
        need(disk.mounted, "needs a loop device")
    runner = SlurmRunner(tmp_path, seed=0)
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
