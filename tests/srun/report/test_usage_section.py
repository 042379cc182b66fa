"""The report's section on usage."""

import re
import sys
import time
from unittest.mock import Mock

from stepwire.daemons.host.masking import Masker
from stepwire.daemons.host.secrets import fingerprints
from stepwire.schemas.frames import Usage
from stepwire.schemas.usage import NodeUsage, RankPoint, RankSeries, Room, pack_usage
from stepwire.srun.reading.sendable import sendable
from stepwire.srun.reading.targets import Target
from stepwire.srun.report.usage import section
from stepwire.srun.usage import types
from stepwire.srun.usage.jobs import usage_of
from tests.srun.dashboard.dashboard_support import Stage

SECRET = "q7Zr4mXw9LpT2vKd8NsB5hYc"


def test_a_real_run_has_its_ranks_and_a_log_file_has_no_section(fabric):
    (fabric.cwd / "hold.py").write_text("import time\nheld = b'x' * 60 * 2**20\ntime.sleep(2)\nprint('done')")
    fabric.run("srun", "-n2", sys.executable, "hold.py")
    usage = fabric.out("report", "-o", "-").partition("<h2>Usage</h2>")[2].partition("</section>")[0]
    sizes = re.findall(r"<tr><td>[01]</td>.*?<td>([\d.]+) MiB</td>", usage)
    assert len(sizes) == 2 and all(60 <= float(each) < 100 for each in sizes)
    assert "<dt>memory</dt>" in usage and "memory in MiB" in usage and "Next time: <code>--mem" in usage
    (fabric.cwd / "run.out").write_text("ready\n")
    assert "Usage" not in fabric.out("report", "run.out", "-o", "-")


def test_a_secret_is_masked_before_its_path_is_cut_short(tmp_path):
    stage = Stage(tmp_path, 1)
    rooms = [
        Room(f"/{'d' * depth}/{SECRET}/out".encode(), 0, 0, 2**30, is_written=True) for depth in (45, 65)
    ]
    rank = RankSeries(task=0, program=f"<b>{SECRET}", points=[RankPoint(1000, 1024)])
    stage.add(0, Usage(time.time_ns(), pack_usage(NodeUsage(ms=1000, ranks=[rank], rooms=rooms))))
    catalog = stage.backend.catalog()
    target = Target(Mock(), catalog, catalog.job(1), None, 0)
    assert section(usage_of(target), []).count(SECRET[:8]) == 4
    page = section(usage_of(sendable(target, Masker([fingerprints({b"TOKEN": SECRET.encode()})]))), [])
    assert SECRET[:4] not in page and "<td>&lt;b&gt;****" in page and page.count("is full") == 2


def test_ten_thousand_ranks_stay_small_and_the_largest_is_shown():
    history = [types.UsageSample(n * 60, n * 2**20, 1) for n in range(48)]
    ranks = [
        types.RankUsage(
            rank=n,
            node=f"n{n // 8}",
            step="1.0",
            seconds=3000,
            memory_peak_bytes=2**30 * (9 if n == 7777 else 1),
            cpu_seconds=3000,
            history=history,
        )
        for n in range(10_000)
    ]
    left_out = []
    page = section(types.Usage(job="1", state="FAILED", ranks=ranks, findings=["x" * 9999] * 1250), left_out)
    assert len(page) < 30_000 and "<td>7777</td>" in page
    assert re.findall(r"\d+ more \w+", " ".join(left_out)) == ["1238 more remarks", "9984 more ranks"]
