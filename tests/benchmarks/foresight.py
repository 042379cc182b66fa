"""How early and how right forecasts of the time limit are, on made-up runs. It needs no quiet machine."""

import itertools
import statistics

from tests.srun.foresight.made_up_runs import STYLES, UNKNOWN_TOTALS, run, watched

_LIMITS = (600, 4 * 3600, 48 * 3600)
_TOTAL = 8000


def _troubles(limit):
    return {
        "steady": {},
        "slow start": dict(start_up=limit * 0.03, warm_up=(10, 8)),
        "resumed": dict(first=_TOTAL * 2 // 5),
        "pauses": dict(pause=0.15),
    }


def _runs(styles, factors):
    kinds = itertools.product(styles.items(), _LIMITS, factors)
    for seed, ((name, style), limit, factor) in enumerate(kinds):
        for trouble, details in _troubles(limit).items():
            pieces = list(run(style, limit * factor, total=_TOTAL, seed=seed, **details))
            yield f"{name}, {trouble}, {factor} of {limit} s", pieces, limit


def measure(report=lambda *words: None):
    errors, shares, errands, missed, healthy, warned = [], [], [], 0, 0, 0
    for name, pieces, limit in _runs(STYLES, (1.2, 2, 5)):
        forecast, at, count = watched(pieces, limit)
        errands.append(count)
        missed += not forecast
        error = abs(forecast.needed / pieces[-1][0] - 1) if forecast else 1
        errors += [error] * bool(forecast)
        shares.append(at / limit)
        if error > 0.15 or at > limit / 10:
            report(name, error, at / limit)
    for name, pieces, limit in itertools.chain(_runs(STYLES, (0.3, 0.8, 0.97)), _runs(UNKNOWN_TOTALS, (30,))):
        if pieces[-1][0] < limit or pieces[-1][0] > limit * 20:
            forecast, _, count = watched(pieces, limit)
            healthy, warned = healthy + 1, warned + bool(forecast)
            errands.append(count)
            if forecast:
                report(name, forecast)
    return {
        "Runs that miss their limit": len(shares),
        "Of those, never told": missed,
        "Told within the first tenth": sum(share <= 0.1 for share in shares),
        "Median moment, % of the limit": 100 * statistics.median(shares),
        "Within 15% of the time needed": sum(error <= 0.15 for error in errors),
        "Median error, %": 100 * statistics.median(errors),
        "Largest error, %": 100 * max(errors),
        "Runs that fit, or whose total is unknown": healthy,
        "Of those, warned": warned,
        "Most errands for a job": max(errands),
    }
