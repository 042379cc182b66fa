"""Our series against what a trainer has written to its own files."""

from pathlib import Path

import pytest

RECORDED = Path(__file__).parent / "recorded"


def assert_filed(run, expected):
    """`expected` has each name's steps and values. Events hold 32 bits."""
    for name, points in expected.items():
        series = run.series[name]
        assert series.axis == "step" and series.source, name
        assert [x for x, _ in series.points] == [x for x, _ in points], name
        assert [y for _, y in series.points] == pytest.approx([y for _, y in points], rel=1e-6), name


def assert_printed(kind, run, expected):
    """To the digits that are printed."""
    if kind == "lightning":
        assert "metrics.csv" in run.warnings[0]
        return
    for name, points in expected.items():
        series = run.series[name]
        assert not series.source
        if kind == "lightning-tqdm-csv":  # its bar shows every step, and counts from 1
            own, close = {x - 1: y for x, y in series.points}, {"abs": 0.0051}
            assert [*own] == ([*range(60)] if name == "train_loss" else [x for x, _ in points])
        else:
            steps_per_x = {"trainer": 1, "trainer-without-bars": 20}[kind]
            own, close = {x * steps_per_x: y for x, y in series.points}, {"rel": 5e-4}
            assert [x * steps_per_x for x, _ in series.points] == [x for x, _ in points], name
        assert [own[x] for x, _ in points] == pytest.approx([y for _, y in points], **close), name
