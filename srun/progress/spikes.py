"""The value of a loss that stands out most from those around it. No I/O."""

from stepwire.srun.progress.result import Series

_FACTOR = 3
_WIDTH, _AROUND = 3, 20
"""In points: how wide a spike may be on each side, and with how many it is compared."""
_CANDIDATES = 50


def spike_in(loss: Series) -> str:
    points, found = loss.points, []
    values = [y for _, y in points]
    inner = range(_WIDTH + 1, len(values) - _WIDTH - 1) if len(values) > 2 * _AROUND else ()
    jumps = [at for at in inner if values[at] > _FACTOR * values[at - _WIDTH - 1] > 0]
    for at in sorted(jumps, key=lambda at: -values[at])[:_CANDIDATES]:
        around = values[max(0, at - _AROUND) : at - _WIDTH] + values[at + _WIDTH + 1 : at + _AROUND]
        if values[at] > _FACTOR * max(around) and values[at] == max(values[at - _WIDTH : at + _WIDTH + 1]):
            found.append(points[at])
    if not found or loss.axis == "sample":
        return ""
    (x, y), more = found[0], f", the highest of {len(found)}" * (len(found) > 1)
    return f"{loss.name} spiked to {y:.4g} at {loss.axis} {x:.10g}{more}"
