"""Sampling: real processes, and folders of files for what this machine lacks."""

import os
import random
import subprocess
import sys
import threading
import time

import pytest

from stepwire.daemons.node.usage import history
from stepwire.daemons.node.usage.amd import AmdGpus
from stepwire.daemons.node.usage.cgroup import MemoryGauge, folders_of
from stepwire.daemons.node.usage.family import Families, Reading, last_counters
from stepwire.daemons.node.usage.nvidia import NvidiaGpus
from stepwire.daemons.node.usage.sampler import _record
from stepwire.daemons.node.usage.slow import Slow
from stepwire.fabric.publisher import Publisher
from stepwire.schemas.frames import Usage
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack
from stepwire.schemas.usage import (
    GpuPoint,
    GpuSeries,
    NodePoint,
    NodeUsage,
    RankPoint,
    RankSeries,
    Room,
    pack_usage,
    unpack_usage,
)
from tests.support import REPO, alive, wait_until

MIB = 1 << 20


@pytest.fixture
def python():
    """Starts a program, and waits for its first line. All of it ends with its input."""
    started = []

    def start(program, **options):
        process = subprocess.Popen([sys.executable, "-c", program], stdin=-1, stdout=-1, **options)
        started.append(process)
        process.stdout.readline()
        return process

    yield start
    for process in started:
        process.communicate()


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


def test_what_forked_workers_share_counts_once_and_what_they_copy_counts(python):
    program = """
import os, sys
data = bytearray(b"x" * (100 << 20))
ready, done = os.pipe()
for copied in (0, 0, 40 << 20):
    if not os.fork():
        data[:copied:4096] = bytes(copied // 4096)
        os.write(done, b".")
        os._exit(len(sys.stdin.read()))
    os.read(ready, 1)
print(flush=True); sys.stdin.read(); [os.wait() for _ in range(3)]
"""
    reading = Families().read({0: python(program).pid}, {}, 1000)[0, None]
    assert len(reading.pids) == 4
    assert 140 < reading.memory_kib / 1024 < 165 and 40 <= reading.children_kib / 1024 < 50


def test_a_mapped_file_is_no_memory(python, tmp_path):
    (tmp_path / "data").write_bytes(b"x" * 80 * MIB)
    program = (
        "import mmap, sys; file = open('data'); view = mmap.mmap(file.fileno(), 0, prot=1); view.find(b'y')"
    )
    process = python(program + "; print(flush=True); sys.stdin.read()", cwd=tmp_path)
    assert Families().read({0: process.pid}, {}, 0)[0, None].peak_kib < 20 * 1024


def test_a_peak_between_two_samples_is_seen(python):
    process = python("import sys; b'x' * (len(sys.argv) * 90 << 20); print(flush=True); sys.stdin.read()")
    reading = Families().read({0: process.pid}, {}, 0)[0, None]
    assert reading.memory_kib < 20 * 1024 < 85 * 1024 < reading.peak_kib


def test_cpu_time_of_a_worker_is_its_own_also_after_the_launcher_has_reaped_it(python):
    worker = (
        "import sys, time\\nwhile time.process_time() < 0.5: pass\\nprint(flush=True); sys.stdin.readline()"
    )
    program = f"""
import os, subprocess, sys
subprocess.run([sys.executable, "-c", "{worker}"], env=os.environ | dict(TORCHELASTIC_RUN_ID="a", RANK="7"))
print(flush=True); sys.stdin.read()
"""
    process, families = python(program), Families()
    first = families.read({3: process.pid}, {}, 0)
    assert first[3, 7].counters[0] >= 480 and first[3, None].counters[0] < 300
    process.stdin.write(b"\n")
    process.stdin.flush()
    process.stdout.readline()
    assert families.read({3: process.pid}, {}, 1)[3, None].counters[0] < 300
    process.stdin.close()
    process.stdin = None
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert last_counters(process.pid)[0] >= 480
    last = families.read({}, {3: last_counters(process.pid)}, 2)[3, None].counters[0]
    assert first[3, None].counters[0] <= last < 300


def test_a_task_counts_once_though_its_parent_still_lives_at_the_last_sample(python):
    task = (
        "import sys, time\\nwhile time.process_time() < 0.5: pass\\nprint(flush=True); sys.stdin.readline()"
    )
    program = f"""
import subprocess, sys
subprocess.run([sys.executable, "-c", "{task}"])
print(flush=True); sys.stdin.read()
"""
    parent, families = python(program), Families()
    families.read({0: parent.pid}, {}, 0)
    parent.stdin.write(b"\n")
    parent.stdin.flush()
    parent.stdout.readline()
    last = last_counters(parent.pid)
    assert families.read({}, {0: last}, 1)[0, None].counters[0] == last[0]


def test_a_ranks_binding_is_that_of_its_program_and_not_of_what_outlives_it():
    series = RankSeries(task=0)
    _record(series, Reading([1], peak_kib=5000, program="python3", cores="0-7"), 0, 48)
    _record(series, Reading([1], peak_kib=4000, program="python3", cores="0"), 1, 48)
    _record(series, Reading([2], peak_kib=100, program="cat", cores="0-7"), 2, 48)
    assert series.cores == "0"


VERSION_2 = {
    "job_7/memory.max": 1000 * MIB,
    "job_7/memory.stat": f"anon {300 * MIB}\nfile {690 * MIB}\nshmem {20 * MIB}\nanon_thp {200 * MIB}\n",
    "job_7/step_0/memory.max": 1000 * MIB,
    "job_7/step_0/memory.events": "oom 3\noom_kill 2\n",
    "job_7/step_0/task_0/memory.max": "max",
}
VERSION_1 = {
    "job_7/memory.limit_in_bytes": 1000 * MIB,
    "job_7/memory.stat": f"rss 0\ntotal_cache {690 * MIB}\ntotal_rss {300 * MIB}\ntotal_shmem {20 * MIB}\n",
    "job_7/step_0/task_0/memory.limit_in_bytes": 9223372036854771712,
    "job_7/step_0/task_0/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
}


@pytest.mark.parametrize(
    "files, memberships, kind",
    [
        (VERSION_2, "0::/job_7/step_0/task_0\n", "cgroup2 cgroup2 rw"),
        (VERSION_1, "4:cpu,memory:/job_7/step_0/task_0\n0::/\n", "cgroup cgroup rw,cpu,memory"),
    ],
)
def test_a_cgroup_gives_the_limit_and_leaves_file_cache_out(tmp_path, files, memberships, kind):
    write(tmp_path, files | {"meminfo": "MemTotal: 9000000 kB\nMemAvailable: 500 kB\n"})
    mounts = f"1 0 0:1 / / rw - ext4 disk rw\n2 1 0:2 / {tmp_path} rw shared:1 - {kind}\n"
    gauge = MemoryGauge(folders_of(memberships.encode(), mounts.encode()), str(tmp_path / "meminfo"))
    assert gauge.read(5) == (320 * 1024, 1000 * 1024, 1000 * 1024, 2)
    assert MemoryGauge([], str(tmp_path / "meminfo")).read(5) == (5, 505, 0, 0)


def test_amds_gpus_from_sysfs(tmp_path):
    device, errors = "drm/renderD129/device", "drm/renderD129/device/ras/umc_err_count"
    write(
        tmp_path,
        {
            "kfd/kfd/topology/nodes/0/gpu_id": 0,
            "kfd/kfd/topology/nodes/1/gpu_id": 51545,
            "kfd/kfd/topology/nodes/1/properties": "simd_count 4\ndrm_render_minor 129\n",
            "kfd/kfd/proc/12/vram_51545": 7 * MIB,
            f"{device}/gpu_busy_percent": "93\n",
            f"{device}/mem_info_vram_used": 8 * MIB,
            f"{device}/hwmon/hwmon3/power1_input": 412_000_000,
            errors: "ue: 4\nce: 9\n",
        },
    )
    amd = AmdGpus(str(tmp_path))
    (gpu,) = amd.read([11, 12])
    assert (gpu.busy_percent, gpu.watts, gpu.processes, gpu.faults) == (93, 412, {12: 7 * MIB}, [])
    write(tmp_path, {errors: "ue: 5\nce: 9\n"})
    assert amd.read([])[0].faults == ["an uncorrectable ECC error"]


def test_nvml_is_left_out_when_it_hangs_or_is_missing(tmp_path, monkeypatch):
    write(tmp_path, {"count": 1, "0.busy": 40, "0.pids": "12 1024\n", "0.xid": 79})
    build = ["gcc", "-shared", "-fPIC", f'-DSTATE="{tmp_path}"', REPO / "tests/usage/nvml.c"]
    subprocess.run([*build, "-o", tmp_path / "libnvidia-ml.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    nvidia = NvidiaGpus(0)
    wait_until(lambda: (gpus := nvidia.read(0)) and gpus[0].xids == [79])
    assert (nvidia.read(0)[0].busy_percent, nvidia.read(0)[0].processes) == (40, {12: 1024})
    write(tmp_path, {"hang": 1})
    minutes = iter(range(60, 10**6, 60))
    wait_until(lambda: nvidia.read(next(minutes)) is None)
    assert "stopped answering" in nvidia.trouble
    nvidia.close()
    os.waitpid(nvidia._pid, 0)
    (tmp_path / "libnvidia-ml.so.1").write_text("no library")
    nvidia = NvidiaGpus(0)
    wait_until(lambda: not alive(nvidia._pid))
    assert nvidia.read(0) is None and nvidia.trouble
    os.waitpid(nvidia._pid, 0)


def test_a_source_that_hangs_is_asked_once():
    slow, answer, calls = Slow(), threading.Event(), []
    for seconds in (0, 1, 2):
        slow.ask(lambda: (calls.append(1), answer.wait())[1], seconds)
    assert slow.hangs(60) and slow.newest is None
    answer.set()
    wait_until(lambda: not slow.hangs(60))
    assert slow.newest and calls == [1]


def test_an_older_collector_gets_no_report():
    publisher = Publisher(StepKey(1, 0), 0, time.monotonic())
    publisher.acknowledge(Ack(0, MIB, 0))
    assert not publisher.may_send(Usage)
    publisher.acknowledge(Ack(0, MIB, 0, newest_tag=13))
    assert publisher.may_send(Usage)


def test_a_day_keeps_its_peak_and_takes_under_a_megabyte_however_urgent():
    r, pace, journal_bytes = random.Random(1), history.ReportPace(), 0
    rank, gpu = RankSeries(task=0, program="python3"), GpuSeries(index=0, name="NVIDIA H100 80GB HBM3")
    usage = NodeUsage(ranks=[rank], gpus=[gpu], rooms=[Room(b"/scratch/some/folder", 0, 10**12, 10**13)] * 3)
    for seconds in range(10, 86400, 10):
        ms, kib = seconds * 1000 + r.randrange(999), 10**9 if seconds == 5000 else r.randrange(10**8)
        history.extend(rank.points, RankPoint(ms, kib, kib // 2, *(ms * n for n in range(1, 8))), 48)
        history.extend(usage.points, NodePoint(ms, kib, 10**9), 48)
        history.extend(gpu.points, GpuPoint(ms, kib, ms // 2, ms // 3), 48)
        if pace.is_due(seconds, 1, urgent=True):
            pace.reported(seconds, size := len(pack_usage(usage)))
            journal_bytes += size + 100
    assert journal_bytes < 10**6
    assert max(each.memory_kib for each in rank.points) == 10**9 and len(rank.points) == 48
    assert rank.points[0].ms < 11_000 and rank.points[-1].ms - rank.points[-2].ms < 120_000
    assert unpack_usage(pack_usage(usage)) == usage
