"""A search passes over most of a large file, and finds the same lines as one that reads all of it."""

import os
import random
import re
import subprocess
import sys

import pytest

import stepwire
from stepwire.srun.needles import Needles
from tests.support import STEPWIRE

PATTERNS = [
    "zebra",
    "^zebra",
    "(?i)ZEBRA kiss",
    "(?i:ZEBRA)",
    "okapi|zebra$",
    "z(eb)+ra.*7",
    "(?:gnu)?zebra",
    "(?x) zeb ra",
    r":07 zebra",
    "zébra|[0-9]{7}",
]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_needles_rule_out_no_match(pattern):
    rng, compiled = random.Random(0), re.compile(pattern)
    words = ["zebra", "Zebra", " kiss", " \u212ai\u017fs", "okapi", "gnu", "7", ":07 ", "zébra", "1234567"]
    texts = ["".join(rng.choices(words, k=3)) for _ in range(2000)]
    matching = [each for each in texts if compiled.search(each)]
    assert matching and all(Needles(compiled).may_match(each.encode()) for each in matching)


def test_needles_rule_out_other_text():
    assert not any(Needles(re.compile(each)).may_match(b"step 7 loss 0.4") for each in PATTERNS[:3])


@pytest.fixture(scope="module", params=["{task}: ", "2030-01-02T03:04:07 {task}: ", "[rank{task}]: ", ""])
def log(request, tmp_path_factory):
    rng, lines = random.Random(1), []
    for number in range(40_000):
        task, text = number % 4, f"step {number} loss=0.5"
        if rng.random() < 0.001:
            text = rng.choice(["zebra", "Zebra kiss", "an okapi", "ze\x1b[1mbra", "zebebra 7"]) + text[4:]
        label = request.param.format(task=task)
        if rng.random() < 0.0003:  # srun's pieces, with other tasks' lines between them
            start = rng.choice(["zebra" + "x" * 1019, "x" * 1021 + "zeb", "x" * 1024])
            lines += [label + start, *[request.param.format(task=4) + "meanwhile " * 9] * 100]
            text = rng.choice(["ra", " zebra"])
        lines.append(label + text)
    (path := tmp_path_factory.mktemp("search") / "log").write_text("\n".join(lines) + "\nzebra")
    return path


def search(log, *flags):
    return subprocess.run([STEPWIRE, "logs", log, *flags], capture_output=True, check=True).stdout.decode()


def test_the_same_lines_as_a_whole_reading(log):
    lines = [line.text for line in stepwire.logs(log)]
    for pattern in PATTERNS[:3] + PATTERNS[4:6] + PATTERNS[8:9]:
        expected = [each for each in lines if re.search(pattern, each)]
        assert search(log, "--grep", pattern).splitlines() == expected
    plain = [each.replace("\x1b[1m", "") for each in lines]
    assert search(log, "--grep=zebra", "--clean").splitlines() == [each for each in plain if "zebra" in each]


def test_a_long_read_shows_a_bar_on_a_terminal_and_wipes_it(tmp_path):
    (tmp_path / "log").write_text("0: a\n1: b\n" * 50_000 + "1: zebra\n")
    program = (
        "import os, fcntl, termios; os.setsid()\n"
        "os.isatty(2) and fcntl.ioctl(2, termios.TIOCSCTTY, 0)\n"
        "from stepwire.srun import entry, meter; meter._QUIET_SECONDS = 0; entry.main()"
    )
    ours, theirs = os.openpty()
    command = [sys.executable, "-c", program, "logs", "log", "--grep=zebra", "--color=never"]
    subprocess.run(command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert re.search(r"\d% of 488\.3 KiB  log.*\r\x1b\[K.*zebra\r\n", shown, re.DOTALL)
    assert not subprocess.run(command, capture_output=True, cwd=tmp_path).stderr
