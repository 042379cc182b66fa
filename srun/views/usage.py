"""A job's usage as tables and charts, for the terminal, the dashboard and the report."""

from collections.abc import Sequence

from stepwire.schemas.text import age_text, clip, counted, size_text
from stepwire.srun.progress.plot import Chart
from stepwire.srun.usage.types import RankUsage, Usage

_ROWS = 16
_CURVES = 6

Table = list[list[str]]
"""Its first row has the headings."""


def _without_empty_columns(table: Table) -> Table:
    kept = [any(row[index] for row in table[1:]) for index in range(len(table[0]))]
    return [[cell for cell, is_kept in zip(row, kept, strict=True) if is_kept] for row in table]


def cores_text(rank: RankUsage) -> str:
    used = f"{rank.cpu_seconds / max(rank.seconds, 0.001):.2f}"
    return f"{used} of {rank.cores_given:g}" if rank.cores_given else used


def notable(ranks: Sequence[RankUsage], count: int) -> list[RankUsage]:
    """Of too many, those with the most memory, and those with the most and the least CPU time."""
    by_cpu = sorted(ranks, key=lambda each: each.cpu_seconds)
    by_memory = sorted(ranks, key=lambda each: -each.memory_peak_bytes)
    chosen = list(dict.fromkeys(map(id, [*by_memory[:1], *by_cpu[-1:], *by_cpu[:1], *by_memory])))[:count]
    return [each for each in ranks if id(each) in chosen]


def rank_table(usage: Usage, rows: int = _ROWS) -> Table:
    has_steps = len({each.step for each in usage.ranks}) > 1
    table = [["STEP", "RANK", "NODE", "PROGRAM", "MEMORY", "CORES", "READ", "WRITTEN", "GPU", "GPU MEMORY"]]
    for rank in notable(usage.ranks, rows):
        table.append(
            [
                rank.step * has_steps,
                str(rank.rank),
                rank.node,
                rank.program,
                size_text(rank.memory_peak_bytes),
                cores_text(rank),
                size_text(rank.read_bytes),
                size_text(rank.written_bytes),
                ",".join(map(str, rank.gpus)),
                size_text(rank.gpu_memory_peak_bytes) * bool(rank.gpu_memory_peak_bytes),
            ]
        )
    return _without_empty_columns(table)


def gpu_table(usage: Usage, rows: int = _ROWS) -> Table:
    """Of too many, the damaged and the idlest."""
    gpus = usage.gpus
    gpus = sorted(gpus, key=lambda each: (not each.faults, each.busy or 0))[:rows] if gpus[rows:] else gpus
    table = [["NODE", "GPU", "NAME", "MEMORY", "BUSY", "POWER", "HEALTH"]]
    for gpu in gpus:
        table.append(
            [
                gpu.node,
                str(gpu.index),
                clip(gpu.name, 28),
                f"{size_text(gpu.memory_peak_bytes)} of {size_text(gpu.memory_bytes)}",
                "" if gpu.busy is None else f"{gpu.busy:.0%}",
                f"{gpu.watts:.0f} of {gpu.most_watts} W" * bool(gpu.watts),
                ", ".join(gpu.faults) or "no fault",
            ]
        )
    return _without_empty_columns(table)


def _against(used: str, share: float | None, given: str) -> str:
    return used if share is None else f"{used} of {given} ({share:.0%})"


def totals(usage: Usage) -> Table:
    """Use against request. It has no headings."""
    rows, limit = [], usage.time_limit_seconds
    if node := max(usage.nodes, key=lambda each: each.memory_peak_bytes, default=None):
        peak, given = node.memory_peak_bytes, node.memory_limit_bytes
        words = _against(size_text(peak), peak / given if given else None, size_text(given or 0))
        rows.append(["memory", f"{words} at most, on {node.node}"])
    if usage.ranks:
        used = sum(each.cpu_seconds for each in usage.ranks)
        had = sum((each.cores_given or 0) * each.seconds for each in usage.ranks)
        rows.append(["CPU", _against(age_text(used), used / had if had else None, age_text(had))])
    if busy := [each.busy for each in usage.gpus if each.busy is not None]:
        rows.append(["GPU", f"{counted(len(busy), 'GPU')} busy {sum(busy) / len(busy):.0%} of the time"])
    rooms = [room for node in usage.nodes for room in node.rooms[:1]]
    if rooms:
        free, path = min(
            (min(r.free_bytes, r.free_bytes if r.quota_left_bytes is None else r.quota_left_bytes), r.path)
            for r in rooms
        )
        rows.append(["room", f"{size_text(free)} left in {clip(path, 60)}"])
    if usage.seconds:
        rows.append(
            ["time", _against(age_text(usage.seconds), limit and usage.seconds / limit, age_text(limit or 0))]
        )
    return rows


def charts(usage: Usage) -> list[tuple[str, list[str], Chart]]:
    """Each with its title, and the names of its curves."""
    ranks = notable([each for each in usage.ranks if len(each.history) > 2], _CURVES)
    has_steps = len({each.step for each in ranks}) > 1
    names = [f"{each.step} " * has_steps + f"rank {each.rank}" for each in ranks]
    unit, size = ("GiB", 2**30) if any(each.memory_peak_bytes >= 2**30 for each in ranks) else ("MiB", 2**20)
    gpus = sorted((each for each in usage.gpus if len(each.history) > 2), key=lambda each: each.busy or 0)
    gpus = gpus[: _CURVES - 1] + gpus[_CURVES - 1 :][-1:]
    found = [
        (
            f"memory in {unit}",
            names,
            [[(p.seconds, p.memory_bytes / size) for p in r.history] for r in ranks],
        ),
        ("cores in use", names, [[(p.seconds, p.cores) for p in r.history[1:]] for r in ranks]),
        (
            "GPU busy, in percent",
            [f"{each.node} GPU {each.index}" for each in gpus if each.busy is not None],
            [[(p.seconds, p.busy * 100) for p in g.history] for g in gpus if g.busy is not None],
        ),
    ]
    return [(title, own, Chart(curves, "seconds", from_zero=True)) for title, own, curves in found if curves]


def aligned(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
