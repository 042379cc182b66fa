"""The report of a job on a real Slurm, in both browsers."""

import sys

import pytest

from tests.browsers import BROWSERS, browser_called

pytestmark = pytest.mark.xdist_group("slurm")

TRAIN = """import os
def read_shard(): raise ValueError("a bad shard")
for step in range(201):
    print(f"step {step} loss={(400 - step) / 100}")
if os.environ["SLURM_PROCID"] == "2":
    read_shard()
"""


def test_a_value_is_read_from_a_curve_and_the_verdict_leads_to_the_traceback(cluster):
    cluster.write("train.py", TRAIN)
    options = "--parsable", "--wait", "-N2", "-n4", "--wrap", f"srun {sys.executable} train.py"
    job = cluster.out("sbatch", *options, check=False).strip()
    cluster.run("report", job, "-o", "run.html")
    for name in BROWSERS:
        with browser_called(name) as browser:
            browser.open(cluster.cwd / "run.html")
            assert browser.point(0.25) == "step 50: 3.5"
            assert browser.one(".verdict h2").text.startswith("rank 2 on n")
            browser.one(".verdict a").click()
            assert browser.one(".log summary").text.startswith("task 2 on n")
            first, last = browser.all(".log b")[:2]
            assert (first.text, last.text) == (
                "Traceback (most recent call last):",
                "ValueError: a bad shard",
            )
            assert browser.sees(first) and browser.sees(last)
