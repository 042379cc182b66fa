"""The CPU time and memory of `metrics` and `report` on long logs, against a loop of one findall a line."""

import os
import random
import sys
import tempfile

from tests.support import STEPWIRE

_LINES = 400_000
_LOOP = r"""
import re, sys
pair = re.compile(r"(\w+)'?(?:=|: | )([-+]?\d[\d.]*(?:e[-+]?\d+)?)")
for line in open(sys.argv[1]):
    values = {name: float(value) for name, value in pair.findall(line)}
"""


def _labelled(ranks):
    def style(line, rng):
        step, rank = divmod(line, ranks)
        values = f"loss={rng.random():.4f} lr={1e-3 / (step + 1):.3e} grad_norm={rng.random() * 20:.3f}"
        return f"{rank:{len(str(ranks - 1))}}: step {step} {values}\n"

    return style


def _unlabelled(line, rng):
    turn, step = divmod(line, 150)
    return (
        f"step {turn // 8 * 150 + step} loss={rng.random():.4f} lr=1e-3 grad_norm={rng.random() * 20:.3f}\n"
    )


def _epochs(line, rng):
    epoch, step = divmod(line, 5000)
    return f"Epoch [{epoch}][{step}/5000] Loss: {rng.random():.4f} Acc: {rng.random() * 100:.2f}\n"


def _unrounded(line, rng):
    names = "loss", "kl", "entropy", "reward", "value", "clip", "lr", "norm"
    return f"step {line} " + " ".join(f"{name}={rng.lognormvariate(-2, 3)}" for name in names) + "\n"


_STYLES = {
    "one writer with epochs": _epochs,
    "eight unrounded numbers": _unrounded,
    "8 ranks without labels": _unlabelled,
    "512 labelled ranks": _labelled(512),
    "64 labelled ranks": _labelled(64),
    "8 labelled ranks": _labelled(8),
}


def _cost(*command):
    """Seconds of CPU time, and MiB."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, used = os.wait4(os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0)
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
        loop, metrics = (sys.executable, "-c", _LOOP, path), (STEPWIRE, "metrics", path)
        report = STEPWIRE, "report", path, "-o", "-"
        for name, style in _STYLES.items():
            _write(path, style, _LINES)
            loops, ours = zip(*((_cost(*loop), _cost(*metrics)) for _ in range(3)), strict=True)
            figures[f"400,000 lines, {name}: CPU time, s"] = min(ours)[0]
            figures[f"400,000 lines, {name}: times that of the loop"] = min(ours)[0] / min(loops)[0]
            figures[f"400,000 lines, {name}: memory, MiB"] = min(ours)[1]
            search = min(_cost(STEPWIRE, "logs", path, "--grep=zebra") for _ in range(3))
            figures[f"400,000 lines, {name}: logs --grep, times the loop"] = search[0] / min(loops)[0]
            page = min(_cost(*report) for _ in range(3))
            figures[f"400,000 lines, {name}: report, times the loop"] = page[0] / min(loops)[0]
            figures[f"400,000 lines, {name}: report, memory, MiB"] = page[1]
        figures["metrics --csv on the last: CPU time, s"] = _cost(*metrics, "--csv")[0]
        _write(path, _labelled(8), 10 * _LINES)
        figures["4,000,000 lines, 8 labelled ranks: memory, MiB"] = _cost(*metrics)[1]
        figures["4,000,000 lines, 8 labelled ranks: report, memory, MiB"] = _cost(*report)[1]
    return figures
