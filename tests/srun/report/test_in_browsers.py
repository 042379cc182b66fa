"""The report as people use it: with a mouse, a finger and keys."""

import re
import sys

import pytest
from selenium.webdriver import Keys

from tests.browsers import BROWSERS, browser_called
from tests.support import Fabric

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browsers")]

HOSTILE = "</pre><script>document.title='owned'</script><img src=x>"
TRAIN = f"""
import os, sys
rate, rank = float(sys.argv[2]), os.environ["SLURM_PROCID"]
for step in range(101):
    loss = 1000 ** (1 + step / 50) if rate > 1 else rate * (200 - step)
    print(f"step {{step}} loss={{'nan' if loss > 5e7 else round(loss, 3)}}")
print({HOSTILE!r})
if (rate, rank) == (0.01, "1"):
    raise ValueError("a bad shard")
"""
PAINTED = """const canvas = document.querySelector("canvas"), rows = new Set(), size = canvas.width;
const pixels = canvas.getContext("2d").getImageData(0, 0, size, canvas.height).data;
for (let at = 0; at < pixels.length; at += 4)
  if (pixels[at + 3] > 99 && pixels[at + 2] - pixels[at] > 99 && pixels[at + 2] > 205)
    rows.add(Math.floor(at / 4 / size));
return rows.size"""
"""The height in pixels of the first curve, which is blue."""


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request):
    with browser_called(request.param, dark=request.param == "firefox") as browser:
        yield browser


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    fabric = Fabric(tmp_path_factory.mktemp("pages"))
    try:
        (fabric.cwd / "train.py").write_text(TRAIN)
        script = "set -- 0.02 0.01 5 1e-3; shift $SLURM_ARRAY_TASK_ID\n"
        script += f"srun {sys.executable} train.py --lr $1 --key=argument-secret"
        options = "--wait", "-n2", "-a0-3", "-Jtrain", "--wrap", script
        fabric.run("sbatch", *options, env={"TOKEN": "variable-secret"}, check=False)
        fabric.run("report", "1001", "-o", "sweep.html")
        fabric.run("report", "1001_1", "-o", "one.html")
        lines = [f"{rank}: line {n} {'.' * 150}\n" for n in range(40_000) for rank in range(1 + (n < 30_000))]
        lines.insert(60_000, "1: Traceback (most recent call last):\n1: KeyError: 'labels'\n")
        (fabric.cwd / "long.out").write_text(
            "".join(lines) + "srun: error: n1: task 1: Exited with exit code 1\n"
        )
        fabric.run("report", "long.out", "-o", "long.html")
        (fabric.cwd / "odd.out").write_text(
            "".join(f"epoch {n // 5} step {n % 5}/5 loss={n + 1}e-200 gain={n - 9}e250\n" for n in range(15))
        )
        script = "n=$((SLURM_RESTART_COUNT * 4)); seq $n $((n + 4)) | sed 's/.*/step &\\nloss=0.&5/'"
        script += '; [ "$SLURM_RESTART_COUNT" ] || { echo ready; sleep 600; }'
        job = fabric.out("sbatch", "--parsable", "-o", "again.out", "--wrap", script).strip()
        fabric.await_text("again.out", b"ready")
        fabric.run("scontrol", "requeue", job)
        fabric.run("wait", job)
        fabric.run("report", job, "-o", "again.html")
        fabric.run("report", "odd.out", "-o", "odd.html")
    finally:
        fabric.close()
    return fabric.cwd


def test_a_phone_shows_text_as_text_and_loads_nothing(browser, pages):
    page = (pages / "sweep.html").read_text()
    assert not re.search(r"-secret|url\(|(src|href)=\"[^#]", page) and "default-src 'none'" in page
    assert "Leon Sorokin" in page and "Permission is hereby granted" in page
    browser.open(pages / "sweep.html", width=360)
    assert browser.run("return [document.title, document.images.length]") == ["Array 1001 · train", 0]
    assert browser.run("return performance.getEntriesByType('resource')") == []
    assert HOSTILE in browser.texts("main")[0] and not browser.overflows()
    browser.open(pages / "one.html", width=360)
    assert browser.point(0.5, kind="touch") == "step 50: 1.5"


def test_a_curve_is_read_and_zoomed_by_mouse_and_keys(browser, pages):
    browser.open(pages / "one.html")
    assert browser.texts(".readout")[0] == "last: step 100: 1"
    assert browser.point(0.25) == "step 25: 1.75"
    browser.point(0.6, drag_to=0.8)
    assert browser.point(0.25) == "step 65: 1.35"
    area = browser.one(".area")
    area.send_keys(Keys.RIGHT, Keys.RIGHT, Keys.LEFT)
    assert browser.texts(".readout")[0] == "step 66: 1.34"
    area.send_keys("+")
    assert browser.point(0.1) == "step 62: 1.38"
    area.send_keys("0", Keys.HOME)
    assert browser.texts(".readout")[0] == "step 0: 2" and browser.point(0.9) == "step 90: 1.1"


def test_a_diverged_member_flattens_no_other(browser, pages):
    browser.open(pages / "sweep.html")
    assert "× nan at step 79 of 1001_2; ▲ beyond the scale" in browser.texts("figure")[0]
    assert browser.run(PAINTED) > 60 and browser.point(0.5, up=0.68) == "1001_0, step 50: 3"
    browser.one("[name=outliers]").click()
    assert browser.run(PAINTED) < 5 and "beyond the scale" not in browser.texts("figure")[0]
    browser.one("[name=log]").click()
    assert 5 < browser.run(PAINTED) < 20
    browser.all("figure .legend button")[2].click()
    assert browser.run(PAINTED) > 25
    browser.one("[name=smoothing]").send_keys(Keys.RIGHT * 50)
    assert browser.point(0.5, up=0.9) == "1001_0, step 50: 3, smoothed 3.02"


def test_members_are_sorted_by_any_column(browser, pages):
    browser.open(pages / "sweep.html")

    def sorted_by(heading):
        browser.all("th button")[browser.texts("th button").index(heading)].send_keys(Keys.ENTER)
        return "".join(name[-1] for name in browser.texts(".sortable td:first-child"))

    assert [sorted_by("--lr"), sorted_by("--lr"), sorted_by("best loss")] == ["3102", "2013", "3102"]
    assert [sorted_by("last loss"), sorted_by("last loss")] == ["3102", "0132"]
    browser.one(".sortable a").click()
    assert browser.sees(error := browser.one("#blamed-1")) and error.text == "ValueError: a bad shard"


def test_epochs_are_marked_and_any_magnitude_is_drawn(browser, pages):
    browser.open(pages / "odd.html")
    assert browser.point(0.5) == "step 7, epoch 1: 8e-200" and browser.point(0.5, plot=1).endswith(": -2e250")
    assert "an epoch begins" in browser.texts("figure")[0] and browser.run(PAINTED) > 100
    browser.one("[name=log]").click()
    assert "without values of 0 and less" in browser.texts("figure")[1] and browser.run(PAINTED) > 100


def test_an_attempts_border_is_marked_and_a_guessed_step_is_said_to_be_one(browser, pages):
    browser.open(pages / "again.html")
    assert browser.point(0.75) == "step 6 (guessed), attempt 1: 0.65"
    assert "an attempt begins" in (told := browser.texts("figure")[0]) and "each is guessed" in told
    assert "Attempts" in browser.texts("h2") and "other attempts" in browser.texts("#uncovered")[0]


def test_a_long_log_opens_at_its_error_and_a_search_says_what_it_lacks(browser, pages):
    browser.open(pages / "long.html", width=360)
    browser.one(".verdict a").click()
    assert browser.sees(error := browser.one("#blamed-1")) and error.text == "KeyError: 'labels'"
    assert not browser.one("#uncovered").is_displayed()
    browser.one("#search").send_keys("LINE 29000 .")
    assert browser.texts("#tally") == ["Matching lines: 2, in 2 of 3 logs. "]
    assert "from the middle of 1 log" in browser.one("#uncovered").text and not browser.overflows()
    assert [each.split()[1] for each in browser.texts(".hits span")[5:]] == [*map(str, range(28_998, 29_003))]
    assert browser.texts("mark") == ["line 29000 ."] * 2 and browser.texts(".hits button")[7] == "29001"
    browser.all(".hits button")[7].click()
    script = """const box = getSelection().getRangeAt(0).getBoundingClientRect();
        return [getSelection().toString().slice(0, 10), box.top > 0 && box.bottom < innerHeight]"""
    assert browser.run(script) == ["line 29000", True]
