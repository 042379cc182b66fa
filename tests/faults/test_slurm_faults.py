import contextlib
import os
import re
import time

import pytest

from tests.faults.rig import LoopDisk
from tests.faults.slurm_runner import SlurmRunner, losses, own_cluster
from tests.support import REPO, Fabric, need, wait_until

LINES = [b"a;\n", b"b;\n", b"c;\n"]


@pytest.fixture(scope="module")
def slurm_conf(tmp_path_factory):
    need(os.geteuid() == 0 and os.path.exists("/usr/sbin/slurmd"), "needs root and the slurm-wlm package")
    with contextlib.closing(LoopDisk(tmp_path_factory.mktemp("trial") / "disk", 8)) as disk:
        need(disk.mounted, "needs a loop device")
    with own_cluster() as conf:
        yield conf


def test_no_slurm_job_is_harmed_and_no_loss_is_silent_under_random_faults(tmp_path, slurm_conf):
    runner = SlurmRunner(tmp_path, seed=0, slurm_conf=slurm_conf)
    runner.faults_per_step = 18
    runner.run(36)
    assert runner.jobs.total() == 2
    assert len(runner.dealt) > len(runner.kinds) // 2


class OneLongCut(SlurmRunner):
    def _deal(self, count):
        relay, shown = self._relays[1], self._viewer.path.read_bytes
        relay.cut()
        wait_until(lambda: b"has left the fabric" in shown(), 30, "news of the cut")
        relay.mend()
        wait_until(lambda: b"is back on the fabric" in shown(), 30, "news of the return")
        self.notices = [line for line in shown().splitlines() if b'"kind":"node"' in line]
        self.dealt["cut link"] += count


def test_viewers_hear_when_a_node_leaves_and_returns_and_lose_nothing(tmp_path, slurm_conf):
    runner = OneLongCut(tmp_path, seed=2, slurm_conf=slurm_conf)
    runner.run(1)
    assert [re.search(rb"node (\S+)", each)[1] for each in runner.notices] == [b"n2", b"n2"]


class FullAtTheEnd(SlurmRunner):
    def _deal(self, count):
        disk = self._disks["runtime"]
        disk.fill()
        wait_until(lambda: b"No space left" in self._viewer.path.read_bytes(), what="news of the full folder")
        self._mends.append((time.monotonic() + 8, 0, disk.mend, "runtime"))
        self.dealt["fill runtime"] += count


def test_a_step_that_ends_while_the_runtime_folder_is_full_is_not_called_killed(tmp_path, slurm_conf):
    FullAtTheEnd(tmp_path, seed=2, slurm_conf=slurm_conf).run(1)
    shown = (tmp_path / "work/json.out").read_text()
    assert "broke off" in shown
    assert '"state":"COMPLETED"' in shown
    assert "killed" not in shown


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
        # The example hands its job's id to the real scancel, so it must not heed this.
        shown = fabric.out(program=REPO / "examples/requeue/run.sh", env={"STEPWIRE_BACKEND": "local"})
    assert re.findall(r"(?m)^step (\d+) loss", shown) == [str(step) for step in range(60)]
    saved = re.search(r"saved a checkpoint before step (\d+)", shown)[1]
    assert re.findall(r"starting at step (\d+)", shown) == ["0", saved]
