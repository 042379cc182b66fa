"""The CPU time and memory of `metrics` on long logs, against a loop that runs one findall on each line."""

import os
import random
import subprocess
import sys
import tempfile

_LINES = 400_000
_LOOP = r"""
import re, sys
pair = re.compile(r"(\w+)[= ]([-+]?\d[\d.]*(?:e[-+]?\d+)?)")
for line in open(sys.argv[1]):
    values = {name: float(value) for name, value in pair.findall(line)}
"""


def _labelled(line, rng):
    step, rank = divmod(line, 8)
    return f"{rank}: step {step} loss={rng.random():.4f} lr={1e-3 / (step + 1):.3e} grad_norm={rng.random() * 20:.3f}\n"


def _epochs(line, rng):
    epoch, step = divmod(line, 5000)
    return f"Epoch [{epoch}][{step}/5000] Loss: {rng.random()} Acc: {rng.random() * 100:.2f}\n"


def _cost(*command):
    """Seconds of CPU time, and MiB."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = status
    assert status == 0
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def _write(path, style, lines):
    rng = random.Random(0)
    with open(path, "w") as file:
        file.writelines(style(line, rng) for line in range(lines))


def measure():
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/run.out"
        metrics = [f"{os.path.dirname(sys.executable)}/stepwire", "metrics", path]
        for name, style in (("one writer with epochs", _epochs), ("8 labelled ranks", _labelled)):
            _write(path, style, _LINES)
            loops, ours = zip(
                *((_cost(sys.executable, "-c", _LOOP, path), _cost(*metrics)) for _ in range(3)), strict=True
            )
            figures[f"400,000 lines, {name}: CPU time, s"] = min(ours)[0]
            figures[f"400,000 lines, {name}: times that of the loop"] = min(ours)[0] / min(loops)[0]
        figures["400,000 lines: memory, MiB"] = min(ours)[1]
        _write(path, _labelled, 10 * _LINES)
        figures["4,000,000 lines: memory, MiB"] = _cost(*metrics)[1]
    return figures
