"""Which of the files in a node's Ray folder a job forwards. Shells stand in for Ray's processes."""

import os
import subprocess
import time

import pytest

from stepwire.daemons.node.files.forwarder import Forwarder
from stepwire.daemons.node.files.ray_logs import RaySessions
from stepwire.fabric.publisher import Publisher
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import FileClaims
from stepwire.schemas.specs import Forwarding


@pytest.fixture
def start_worker(tmp_path):
    raylets = []

    def start(job, session):
        """Returns the worker's file."""
        logs = tmp_path / f"ray/session_2026-01-01_00-00-00_{session}/logs"
        logs.mkdir(parents=True, exist_ok=True)
        raylet = subprocess.Popen(
            ["raylet", "-c", "sh -c 'echo $$; read line'; true", f"--log_dir={logs}"],
            executable="/bin/sh",
            env={"SLURM_JOB_ID": str(job)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        raylets.append(raylet)
        path = logs / f"worker-ab-01-{int(raylet.stdout.readline())}.out"
        path.write_text(f"of job {job}\n")
        return path

    yield start
    for raylet in raylets:
        raylet.communicate()


@pytest.mark.parametrize("sessions", [(1, 1), (1, 2)], ids=["one session", "two sessions"])
def test_each_of_two_jobs_gets_its_own_workers(tmp_path, start_worker, sessions):
    jobs = {job: RaySessions(job, {b"RAY_TMPDIR": bytes(tmp_path)}) for job in (7, 8)}
    files = {job: start_worker(job, session) for job, session in zip(jobs, sessions, strict=True)}
    for job, found in jobs.items():
        assert [path for path in found.log_files(0) if bytes(tmp_path) in path] == [bytes(files[job])]


def test_an_earlier_attempts_lines_are_not_replayed(tmp_path, start_worker):
    earlier = tmp_path / "ray/session_2026-01-01_00-00-00_1/logs/worker-ab-01-4194305.out"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("first attempt\n")
    os.utime(earlier, (time.time() - 60,) * 2)
    forwarder = Forwarder(Forwarding(ray=True), 7, {b"RAY_TMPDIR": bytes(tmp_path)}, "/nowhere")
    start_worker(7, 1)
    publisher, written = Publisher(StepKey(7, 0, 1), 0, 0), []
    publisher.write = lambda stream, data, *rest: written.append(data)

    def grant(claims):
        forwarder.receive(FileClaims(granted=dict.fromkeys(claims.wanted)))

    for seconds in (2, 4, 6):
        forwarder.pump(publisher, grant, time.monotonic() + seconds)
    assert written == [b"of job 7\n"]
