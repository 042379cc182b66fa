"""`stepwire report`, as headless Chromium shows it."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

from tests.support import need

HOSTILE = "</pre><script>document.title='owned'</script><img src=x>"
TRAIN = f"""
import os, sys
for step in range(1, 30):
    print(f"step {{step}} loss={{1 / step}}")
print({HOSTILE!r})
if os.environ["SLURM_PROCID"] == "1":
    raise ValueError("a bad shard")
"""
# The page allows no script but its own, so the test drives it from a page around it.
DRIVER = """<!doctype html>
<iframe src="run.html" style="width: 360px"></iframe><pre id="result"></pre><script>
onload = () => {
  const page = frames[0].document, box = page.getElementById("search");
  box.value = "BAD SHARD";
  box.dispatchEvent(new Event("input"));
  result.textContent = JSON.stringify({
    title: page.title, verdict: page.querySelector(".verdict h2").textContent, text: page.body.textContent,
    marks: Array.from(page.querySelectorAll("mark"), (mark) => mark.textContent),
    logs: page.querySelectorAll("details.log:not([hidden])").length,
    curves: page.querySelectorAll("path.c0").length, images: page.images.length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  });
};
</script>"""


def in_browser(folder):
    need(shutil.which("chromium"), "needs Chromium")
    (folder / "driver.html").write_text(DRIVER)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder}/profile"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (folder / "driver.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r'<pre id="result">(.*?)</pre>', dom, re.DOTALL)[1]))


def test_a_failed_run_on_a_phone(fabric):
    (fabric.cwd / "train.py").write_text(TRAIN)
    command = sys.executable, "train.py", "--key=argument-secret"
    fabric.run("srun", "-n3", "-Jtrain", *command, env={"TOKEN": "variable-secret"}, check=False)
    fabric.run("report", "-o", "run.html")
    assert not re.search(rb"-secret|https?:|url\(", fabric.read("run.html"))
    page = in_browser(fabric.cwd)
    assert page["title"].endswith("train") and "rank 1" in page["verdict"]
    assert HOSTILE in page["text"] and page["images"] == 0
    assert (page["logs"], set(page["marks"]), page["overflow"]) == (1, {"bad shard"}, 0)
    assert page["curves"] >= 1 and b'class="blamed">task 1' in fabric.read("run.html")


def test_a_large_log_file_of_markup_stays_small_and_says_so(fabric):
    ranks = (f"{rank:4}: {n} {'&' * 200}\n" for n in range(60) for rank in range(1024))
    (fabric.cwd / "big.out").write_text("".join(ranks))
    page = fabric.run("report", "big.out", "-o", "-").stdout
    assert len(page) < 10_000_000 and page.count(b'<details class="log">') == 1024
    assert b"The middle of 1024 logs" in page and b"59 &amp;" in page
    assert fabric.run("report", "big.out", "-o", "big.out", check=False).returncode


def test_a_log_file_has_a_timeline_in_the_order_of_its_lines(fabric):
    lines = (
        f"{rank}: step {n} loss=0.5\n"
        for n in range(1000, 3000)
        for rank in range(2)
        if rank == 0 or n < 2000
    )
    (fabric.cwd / "run.out").write_text("".join(lines))
    page = fabric.out("report", "run.out", "-o", "-")
    [(left, width)] = re.findall(r'<rect x="([\d.]+)" width="([\d.]+)"[^>]* class="silent"', page)
    assert 78 <= float(left) <= 82 and float(left) + float(width) == 120 and "last line" in page
    assert "it/s" not in page and "rate" not in fabric.out("metrics", "run.out")


def test_files_share_a_scale_and_show_where_their_errors_are(fabric):
    (fabric.cwd / "logs").mkdir()
    (fabric.cwd / "logs/long").write_text("a line of 20 bytes.\n" * 1200)
    (fabric.cwd / "logs/short").write_text("a line of 20 bytes.\n" * 599 + "KeyError: a bad one\n")

    def boxes(kind, *files):
        page = fabric.out("report", *files, "-o", "-")
        assert "<summary>short " in page
        found = re.findall(rf'<rect x="([\d.]+)" width="([\d.]+)"[^>]* class="{kind}"', page)
        return [round((float(left) + float(width)) / 10) for left, width in found]

    assert boxes("wrote", "logs/long", "logs/short") == [12, 6]
    assert boxes("erred", "logs/long", "logs/short") == [6]
    assert boxes("erred", "logs/short") == [12]


def test_among_many_ranks_the_one_that_diverges_is_told(fabric):
    lines = [f"{rank:2}: step {n} loss=0.{n} {'.' * 1000}\n" for n in range(160) for rank in range(64)]
    (fabric.cwd / "run.out").write_text("".join(lines) + "63: step 160 loss=nan\n")
    page = fabric.out("report", "run.out", "-o", "-")
    assert "<li>loss became nan at step 160</li>" in page.partition("<h2>Progress</h2>")[2]


def test_a_place_that_cannot_be_written_is_named(fabric):
    (fabric.cwd / "run.out").write_text("ready\n")
    for path in (".", "missing/run.html", "/dev/full"):
        refused = fabric.run("report", "run.out", "-o", path, check=False)
        assert refused.returncode == 1
        assert re.fullmatch(rf".*cannot write {path} .*: give -o another path\n", refused.stderr.decode())


def test_an_array_has_a_curve_for_each_job(fabric):
    fabric.run("sbatch", "--wait", "-a", "1-2", "-Jsweep", "--wrap", "seq -f 'step %g loss=0.5' 9")
    page = fabric.out("report", "1001", "-o", "-")
    assert "Array 1001" in page and 'path d="M' in page and page.count('class="curve') == 2


def test_an_array_with_one_value_for_each_job_has_bars_and_blames_all_that_failed(fabric):
    script = "echo loss=0.$SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID = 2 ]"
    fabric.run("sbatch", "--wait", "-a", "1,2,4", "--wrap", script, check=False)
    page = fabric.out("report", "1001", "-o", "-")
    assert re.findall(r'width="([\d.]+)"[^>]* class="bar"', page) == ["30.00", "60.00", "120.00"]
    assert re.findall('class="blamed">([^<]+)', page) == ["1001_1", "1001_4"]
