"""What sacct and sstat say that a job's steps have used."""

import re

from msgspec import Struct

from stepwire.schemas.text import printable
from stepwire.schemas.usage import Request

SSTAT_FIELDS = (
    "JobID,NTasks,MaxRSS,MaxRSSTask,MaxRSSNode,AveCPU,AveDiskRead,AveDiskWrite,TRESUsageInTot,TRESUsageInMax"
)
SACCT_FIELDS = f"{SSTAT_FIELDS},ElapsedRaw,AllocTRES,TotalCPU,ReqTRES"

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)([KMGTP]?)")
_DURATION = re.compile(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+(?:\.[0-9]+)?)")


class Account(Struct, frozen=True, kw_only=True):
    """Of one step."""

    step: str
    tasks: int
    task: int
    node: str
    peak_kib: int
    """Of that task, which was the largest."""
    node_kib: int
    cpu_seconds: float
    """This and the two after it are the tasks' average."""
    read_kib: int
    written_kib: int
    gpu_kib: int
    seconds: int
    cpus: int
    given: Request
    """To the job, on each node."""


def _kib(text: str) -> int:
    match = _SIZE.fullmatch(text)
    return int(float(match[1]) * 1024 ** " KMGTP".index(match[2] or " ") / 1024) if match else 0


def _seconds(text: str) -> float:
    parts = match.groups("0") if (match := _DURATION.fullmatch(text)) else ()
    return sum(float(part) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=False))


def _count(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _resources(text: str) -> dict[str, str]:
    return {name: value for name, _, value in (each.partition("=") for each in text.split(","))}


def accounts_in(sacct: str, sstat: str = "") -> list[Account]:
    """sacct has no use of a step that still runs, and sstat has only that."""
    names, rows = SACCT_FIELDS.split(","), dict[str, dict[str, str]]()
    for line in [*sacct.splitlines(), *sstat.splitlines()]:
        row = dict(zip(names, line.split("|"), strict=False))
        rows.setdefault(row["JobID"].partition(".")[2], dict.fromkeys(names, "")).update(row)
    of_job = _resources(",".join(rows.get("", {}).get(name, "") for name in ("ReqTRES", "AllocTRES")))
    nodes = max(1, _count(of_job.get("node", "")))
    given = Request(
        memory_kib=_kib(of_job.get("mem", "")) // nodes, cpus=_count(of_job.get("cpu", "")) // nodes
    )
    found = (_account(step, row, given) for step, row in rows.items() if step not in ("", "extern"))
    return [each for each in found if each.peak_kib or each.cpu_seconds]


def _account(step: str, row: dict[str, str], given: Request) -> Account:
    tasks, allotted, peak_kib = (
        max(1, _count(row["NTasks"])),
        _resources(row["AllocTRES"]),
        _kib(row["MaxRSS"]),
    )
    total_kib = _kib(_resources(row["TRESUsageInTot"]).get("mem", ""))
    nodes = max(1, _count(allotted.get("node", "")))
    return Account(
        step=printable(step),
        tasks=tasks,
        task=_count(row["MaxRSSTask"]),
        node=printable(row["MaxRSSNode"]),
        peak_kib=peak_kib,
        node_kib=max(peak_kib, min(total_kib, peak_kib * -(-tasks // nodes))),
        cpu_seconds=_seconds(row["TotalCPU"]) / tasks or _seconds(row["AveCPU"]),
        read_kib=_kib(row["AveDiskRead"]),
        written_kib=_kib(row["AveDiskWrite"]),
        gpu_kib=_kib(_resources(row["TRESUsageInMax"]).get("gres/gpumem", "")),
        seconds=_count(row["ElapsedRaw"]),
        cpus=_count(allotted.get("cpu", "")),
        given=given,
    )
