"""Reports, hooks and removed steps on local nodes, and reports of plain log files."""

import contextlib
import shutil

from tests.faults.rig import SmallDisk
from tests.sending import check_removed_steps, check_what_is_sent_on
from tests.support import Fabric, need, wait_until


def test_nothing_private_is_sent_on(fabric):
    check_what_is_sent_on(fabric)


def test_removed_steps_are_announced(fabric):
    check_removed_steps(fabric)


def test_journals_leave_room_on_a_small_disk(tmp_path):
    with contextlib.closing(SmallDisk(tmp_path / "home", 64)) as disk:
        need(disk.mounted, "mounting a tmpfs takes root")
        with contextlib.closing(Fabric(tmp_path)) as fabric:
            assert len(fabric.run("srun", "head", "-c", 100_000_000, "/dev/urandom").stdout) == 100_000_000
            wait_until(lambda: shutil.disk_usage(fabric.home).used < 8 << 20)
            assert b"retention" in fabric.run("logs").stderr


def test_a_log_files_secrets_do_not_survive_the_reports_cuts(fabric):
    secret = "Zq8vN3xK7mP2wL9tR4yB6cD1fG5hJ0sA"
    errors = "".join(f"{rank}: ValueError: {'x' * (90 * rank + 70)} {secret}\n" for rank in range(7))
    (fabric.cwd / "run.log").write_text(
        errors + "0: " + f"{secret} " * 20_000 + "\n1: api_key=123456789\n" * 2
    )
    page = fabric.out("report", "run.log", "-o", "-", env={"MY_TOKEN": secret})
    assert "ValueError" in page and "*" * 32 in page
    assert not any(part in page for part in (secret[:5], secret[-5:], "123456789", "1.23457e"))
