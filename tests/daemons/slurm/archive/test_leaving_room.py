"""Journals take a share of what is free, and give way."""

import errno
import os
import socket
import struct
import threading

import pytest

from stepwire.daemons.host.user_quota import UNLIMITED, ask_nfs_server
from stepwire.daemons.slurm.archive import archiver
from stepwire.daemons.slurm.archive.quota import sweep
from stepwire.daemons.slurm.archive.step_copy import StepCopy
from stepwire.daemons.store import room
from stepwire.daemons.store.catalog import Catalog
from stepwire.daemons.store.retention import measure
from stepwire.daemons.store.room import Refusal, Room
from stepwire.daemons.store.trash import Trash
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.schemas.limits import GIB, KIB, MIB
from stepwire.schemas.stored import Settings
from tests.daemons.slurm.spools import stored_job
from tests.support import wait_until


def used(spool):
    return measure(spool.home.jobs)[1]


@pytest.fixture
def quota(monkeypatch, tmp_path):
    """The user's limit in bytes, of which the journals take what they take."""
    limit = {"bytes": 100 * GIB}
    monkeypatch.setattr(room, "quota_left", lambda folder: max(0, limit["bytes"] - measure(folder)[1]))
    monkeypatch.setattr(room, "_QUOTA_SECONDS", 0)
    return limit


def test_the_share():
    settings = Settings()
    assert Room(free_bytes=9 * GIB).share(settings, GIB, 0) == GIB
    assert Room(free_bytes=0).share(settings, 0, 0) == 256 * KIB
    assert Room(free_bytes=0).share(Settings(disk_share_percent=100), 0, 0) == UNLIMITED
    unknown = Room(free_bytes=1000 * GIB, knows_quota=False)
    assert unknown.share(settings, 0, 0) == 256 * MIB
    assert unknown.share(Settings(total_quota_bytes=8 * GIB), 0, 0) == 100 * GIB
    refused = Room(free_bytes=1000 * GIB, knows_quota=False, refusal=Refusal(0, 50 * MIB))
    assert [refused.share(settings, 0, hours * 3600) for hours in (0, 1, 999)] == [
        5 * MIB,
        10 * MIB,
        256 * MIB,
    ]


@pytest.mark.parametrize("segment_bytes", [50_000, 700_000, 16 * MIB])
def test_a_step_keeps_its_start_and_its_end_record_within_its_share(spools, quota, segment_bytes):
    quota["bytes"] = 5 * MIB
    spool = spools(stored_job(7))
    step = spool.step(segment_bytes=segment_bytes).write(200, 10_000)
    step.finish()
    sweep(spool.home, Settings(), trash := Trash(spool.home.jobs), Room(free_bytes=5 * MIB - used(spool)))
    trash.close()
    assert used(spool) < 600 * KIB
    assert all(cause == "retention" or "leave room" in why for cause, why in step.gaps()) and step.gaps()
    assert Catalog(LocalDisk(spool.home.jobs)).state(step.key).outcome.state == "COMPLETED"


def test_finished_and_running_steps_give_way_as_the_home_fills(spools, quota):
    spool = spools(stored_job(7))
    spool.step(0).write(100, 10_000).finish()
    running = spool.step(1, segment_bytes=MIB).write(150, 10_000)
    running.await_copy()
    assert used(spool) > 2 * MIB
    quota["bytes"] = 3 * MIB
    wait_until(lambda: used(spool) < 400 * KIB)
    running.write(3).finish()
    assert "leave room" in running.gaps()[0][1]
    assert "removed.0" in os.listdir(f"{spool.home.jobs}/7")


def test_a_quota_that_shows_only_by_refusing_a_write(spools, monkeypatch):
    monkeypatch.setattr(room, "quota_left", lambda folder: None)
    spool, pour = spools(stored_job(7)), StepCopy._pour

    def pour_within_quota(self, data, target, offset):
        if used(spool) + len(data) > 3 * MIB:
            os.close(target)
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        pour(self, data, target, offset)

    monkeypatch.setattr(StepCopy, "_pour", pour_within_quota)
    step = spool.step(segment_bytes=2 * MIB)
    for _ in range(4):
        step.write(100, 10_000).await_copy()
    step.finish()
    assert used(spool) < 400 * KIB and step.gaps()


@pytest.mark.parametrize(
    ("answer", "left"),
    [
        ((1, 1024, 1, 5000, 4000, 1000), 3000 * KIB),
        ((2,), UNLIMITED),
        ((3,), None),
        ((1,), None),
        (None, None),
    ],
    ids=["quota", "no quota", "not allowed", "cut short", "silent"],
)
def test_asking_an_nfs_server(answer, left):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]

        def serve():
            for words in filter(None, [(port,), answer]):
                call, caller = server.recvfrom(1024)
                server.sendto(call[:4] + struct.pack(f">{5 + len(words)}I", 1, 0, 0, 0, 0, *words), caller)

        threading.Thread(target=serve, daemon=True).start()
        assert ask_nfs_server("127.0.0.1", b"/home", port) == left


def test_a_step_that_uses_up_the_quota_keeps_its_last_words(spools, monkeypatch):
    monkeypatch.setattr(archiver, "is_on_file_server", lambda folder: True)
    spool, pour = spools(stored_job(7)), StepCopy._pour
    step = spool.step().write(3)
    step.await_copy()
    assert os.path.getsize(f"{spool.home.root}/reserve") == 256 * KIB

    def pour_in_freed_room(self, data, target, offset):
        if os.path.exists(f"{spool.home.root}/reserve"):
            os.close(target)
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        pour(self, data, target, offset)

    monkeypatch.setattr(StepCopy, "_pour", pour_in_freed_room)
    step.write(3).finish()
    assert not os.path.exists(f"{spool.home.root}/reserve") and not step.gaps()
