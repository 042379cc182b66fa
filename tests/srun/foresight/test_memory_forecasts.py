"""Forecasts of the memory limit."""

import math

import pytest

from stepwire.daemons.hub.outlook import Outlook
from stepwire.daemons.node.usage.history import extend
from stepwire.schemas.frames import Usage
from stepwire.schemas.jobs import NO_LIMIT_SECONDS
from stepwire.schemas.usage import NodePoint, NodeUsage, Request, pack_usage
from stepwire.srun.foresight.memory_limit import lasting_growth
from stepwire.srun.usage.history import StepUsage, add_node
from tests.srun.foresight.made_up_runs import KEY, MadeUpJob, bar

GIB = 1 << 20
HOUR = 3600


def leak(second):
    """It meets 64 GiB after an hour."""
    return 4 + second / 60


def told(gib, line=lambda second: f"step {second} loss 2\n", limit=None, until=HOUR):
    """The watchdog's first forecast, when it came, and the number of errands."""
    made, outlook, errands, points = MadeUpJob(limit), Outlook(limit or NO_LIMIT_SECONDS), 0, []
    for second in range(10, until, 10):
        made.write(second, line(second))
        extend(points, NodePoint(second * 1000, int(gib(second) * GIB), 64 * GIB), 48)
        if second % 60 == 0:
            usage = NodeUsage(ms=second * 1000, limit_kib=64 * GIB, points=points, request=Request(64 * GIB))
            made.report(Usage(made.now_ns(KEY), pack_usage(usage)))
            outlook.see_memory(points)
        if outlook.advance(10, {}, wrote=True):
            outlook.begin_look()
            errands += 1
            if found := [each for each in made.forecasts() if each.resource == "memory"]:
                return found[0], second, errands
    return None, until, errands


def test_a_leak_is_told_in_time_with_the_memory_that_would_last():
    forecast, at, errands = told(leak)
    assert at <= HOUR / 2 and errands <= 3 and at + forecast.seconds_left == pytest.approx(HOUR, rel=0.02)
    assert "grew 1.0 GiB a minute" in forecast.text and forecast.advice == ["stepwire usage 7.0"]
    forecast, _, _ = told(leak, lambda second: f"step {second}/7200\n", limit=3 * HOUR)
    assert forecast.needed == pytest.approx(124 * GIB * 1024, rel=0.02)
    assert forecast.advice[0] == "--mem=149G"


@pytest.mark.parametrize(
    "details",
    [
        dict(gib=leak, limit=3000, until=3000),
        dict(gib=leak, line=lambda second: f"step {second}/3000\n", until=3000),
        dict(gib=leak, line=lambda second: bar("Loading data: ", second, 9000, second)),
        dict(gib=leak, line=lambda second: f"read {second} rows\n"),
        dict(gib=lambda second: 55 * (1 - math.exp(-second / 300))),
        dict(gib=lambda second: min(leak(second), 15)),
    ],
    ids=["time ends first", "work ends first", "loading", "no steps", "levels off", "stops"],
)
def test_growth_that_does_no_harm_is_not_told(details):
    assert told(**details)[0] is None


def test_our_own_errands_do_not_hide_the_growth_of_a_small_job():
    points = [NodePoint(n * 2000, (50 + n * 12 + 45 * (n in (9, 17))) << 10, 800 << 10) for n in range(26)]
    add_node(step := StepUsage(), "n0", 0, NodeUsage(ms=50_000, limit_kib=800 << 10, points=points))
    assert lasting_growth(step).bytes_per_second == pytest.approx(6 << 20, rel=0.05)


def test_level_memory_costs_no_errand_and_a_full_job_gets_none():
    assert told(lambda second: 40 + second % 70 / 500)[2] == 0
    assert told(lambda second: 63.97, limit=HOUR)[2] == 0 < told(lambda second: 60, limit=HOUR)[2]
