import asyncio
import time
from unittest.mock import Mock

from stepwire.daemons.slurm.says.accounts import Account
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk, replace_file
from stepwire.schemas.frames import Exit, TaskExited, Usage
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.stored import JOB_FORMAT, StoredJob
from stepwire.schemas.usage import (
    GpuPoint,
    GpuSeries,
    NodePoint,
    NodeUsage,
    RankPoint,
    RankSeries,
    Request,
    Room,
    pack_usage,
)
from stepwire.srun.dashboard import gauges, list_model
from stepwire.srun.dashboard.gauges import Gauge, LiveUsage
from stepwire.srun.dashboard.steps import PaneScope, Steps
from stepwire.srun.dashboard.usage_drawing import gauge_strip
from stepwire.srun.logfiles.catalog import FILES_JOB, FileCatalog
from tests.srun.dashboard.dashboard_support import Stage, seated

GIB = 2**20


def report(task, gibs, *, workers=(None,), xids=None, rooms=()):
    """Each rank uses two cores, and the GPU works for 90% of the time."""
    samples = [(n * 10_000, gib * GIB) for n, gib in enumerate(gibs, 1)]
    points = [RankPoint(ms, kib, cpu_ms=2 * ms) for ms, kib in samples]
    gpu = [GpuPoint(ms, 30 * GIB, ms * 9 // 10) for ms, _ in samples]
    usage = NodeUsage(
        ms=samples[-1][0],
        limit_kib=64 * GIB,
        points=[NodePoint(ms, kib * len(workers), 64 * GIB) for ms, kib in samples],
        ranks=[
            RankSeries(
                task=task,
                worker=each,
                program="train.py",
                peak_kib=max(gibs) * GIB,
                gpus={0: GIB},
                points=points,
            )
            for each in workers
        ],
        gpus=[
            GpuSeries(index=0, name="H100", total_kib=80 * GIB, tells_use=True, xids=xids or {}, points=gpu)
        ],
        rooms=list(rooms),
    )
    return Usage(time.time_ns(), pack_usage(usage))


def test_panes_findings_and_the_usage_page_follow_the_reports(tmp_path):
    stage = Stage(tmp_path, 3)
    stage.backend.accounts = lambda job: []
    for task in range(3):
        stage.write(task, b"ready\n")

    async def use():
        async with seated(stage.backend, 1, size=(130, 40)) as seat:
            await seat.see("no step has run for long enough", after="u")
            stage.add(0, report(0, [1, 2, 3]))
            await seat.see("3.0 GiB of 64.0 GiB (5%)", "memory in GiB", "● rank 0", "train.py", "H100")
            await seat.see("mem 3.0 GiB of 64.0 GiB · 2.0 cores · GPU 90% 30.0 GiB", after="escape")
            stage.add(0, report(0, [1, 2, 9, 5]))
            for task in (1, 2):
                stage.add(task, report(task, [1, 1, 1], xids={79: 5}))
            await seat.see(
                "mem 5.0 GiB", "GPU 0 of n2 reported Xid 79, it has fallen off the bus; the like on n3"
            )
            stage.add(0, TaskExited(0, Exit(), time.time_ns()))
            await seat.see("peak 9.0 GiB of 64.0 GiB · 2.0 cores")
            await seat.see("usage: memory, cores", after="?")

    asyncio.run(use())


class PlainCatalog(FileCatalog):
    """As on Slurm, a job's files are known only to a catalog that has been asked for its steps."""

    is_listed = False

    def job(self, job):
        return Job(
            id=job, name="plain", user="u", kind="sbatch", state="COMPLETED", started_ns=1, ended_ns=10**11
        )

    def steps(self, job):
        self.is_listed = True
        return super().steps(job)

    def reader(self, key):
        assert self.is_listed
        return super().reader(key)


def test_a_plain_job_has_the_figures_of_slurms_accounts_from_one_question(tmp_path):
    (tmp_path / "run.out").write_text("ready\n")
    zeros = dict.fromkeys(("task", "read_kib", "written_kib", "gpu_kib"), 0)
    sizes = {"peak_kib": GIB, "node_kib": GIB, "given": Request(memory_kib=4 * GIB)}
    account = Account(step="batch", tasks=1, node="n1", cpu_seconds=50, seconds=100, cpus=1, **sizes, **zeros)
    backend = Mock(catalog=lambda: PlainCatalog([bytes(tmp_path / "run.out")]))
    backend.accounts.return_value = [account]

    async def use():
        async with seated(backend, FILES_JOB) as seat:
            await seat.see("ready")
            await seat.see("1.0 GiB of 4.0 GiB (25%)", "0.50 of 1", "from Slurm's accounts", after="u")

    asyncio.run(use())
    assert backend.accounts.call_count == 1


def test_a_node_is_read_again_only_when_it_has_reported(tmp_path, monkeypatch):
    stage, reads = Stage(tmp_path, 3), Mock(wraps=gauges.read_usage)
    monkeypatch.setattr(gauges, "read_usage", reads)
    steps = Steps(stage.backend.catalog(), 1, None, None)
    usage = LiveUsage(steps)

    def update():
        steps.refresh()
        list(usage.update())
        return reads.call_count

    stage.add(0, report(0, [1, 2], workers=(0, 1), rooms=[Room(b"/unused", 0, 0, 2**30)]))
    stage.add(1, Usage(time.time_ns(), b"damaged"))
    assert update() == 2 and not usage.findings
    stage.write(0, b"only output\n")
    assert update() == 2
    stage.add(0, report(0, [1, 2, 3], workers=(0, 1), rooms=[Room(b"/out", 0, 0, 2**30, is_written=True)]))
    assert update() == 3 and usage.findings[0].text.startswith("/out on n1 is full")
    node, worker = usage.gauge(PaneScope("n1")), usage.gauge(PaneScope("n1", StepKey(1, 0), 0, 1))
    assert (node.memory_bytes, node.cores, worker.memory_bytes, worker.cores) == (6 * 2**30, 4, 3 * 2**30, 2)
    assert usage.gauge(PaneScope("n2")) is usage.gauge(PaneScope("n3")) is None


def test_a_gauge_says_less_as_its_pane_narrows():
    gauge = Gauge(int(61.2 * 2**30), 64 * 2**30, 7.5, 0.93, 70 * 2**30, False)
    texts = [gauge_strip(gauge, width).text for width in range(80)]
    assert all(len(text) <= width for width, text in enumerate(texts))
    assert [each.strip() for each in dict.fromkeys(texts)] == [
        "",
        "mem 61G/64G",
        "mem 61G/64G GPU 93%",
        "mem 61G/64G 7.5c GPU 93%",
        "mem 61G/64G · 7.5 cores · GPU 93%",
        "mem 61.2 GiB of 64.0 GiB · 7.5 cores · GPU 93% 70.0 GiB",
    ]


def test_the_list_spares_a_file_server_and_still_sees_a_requeue(tmp_path, monkeypatch):
    def store(job, state):
        stored = StoredJob(job=Job(id=job, name="old", user="u", kind="sbatch", state=state))
        replace_file(f"{tmp_path}/{job}/job", JOB_FORMAT.dumps(stored))

    def wait(seconds):
        for _ in range(seconds):
            clock.monotonic.return_value += 1
            model.poll()
            model.work(float("inf"))
            model.publish()

    Stage(tmp_path, 1).write(0, b"ready\n")
    for job in range(2, 12):
        store(job, "COMPLETED")
    clock, disk = Mock(wraps=time), Mock(wraps=LocalDisk(str(tmp_path)))
    clock.monotonic.return_value = 0
    monkeypatch.setattr(list_model, "time", clock)
    catalog = Catalog(disk)
    catalog.pause_seconds = lambda job, waited_seconds: min(6, waited_seconds / 4)
    model = list_model.ListModel(catalog)
    model.request = list_model.ListRequest(job=1, job_rows=20, preview_rows=5)
    wait(30)
    disk.reset_mock()
    store(5, "PENDING")
    wait(60)
    assert len(disk.mock_calls) <= 150 and model.picture.rows[5].state == "PENDING"
