"""What one run of a script left, free of what differs between any two runs on plain Slurm."""

import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from tests.twins.site import Job

_ACCIDENTS = [
    (rb"(?m)^srun: job \d+ (queued and waiting for|has been allocated) resources\n", b""),
    (rb"(?m)^srun: (Job \d+ step creation .*disabled, retrying.*|Step created for .*)\n", b""),
    (rb"(?m)^srun: error: \S+: task", b"srun: error: NODE: task"),
    (rb"slurmstepd-\w+:", b"slurmstepd:"),
    (rb" ON \S+ CANCELLED", b" ON NODE CANCELLED"),
    (rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?", b"TIME"),
    (rb"(?m)^(\++ sbatch .*-w) \S+", rb"\1 NODE"),
]
_ACCIDENTAL_VALUES = re.compile(
    r"HOSTNAME|SLURMD_NODENAME|SLURM_(\w*(NODELIST|_PORT|_PID|_TIME|SLUID)|TOPOLOGY_ADDR)"
)


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    reads: int
    writes: int


@dataclass
class Outcome:
    facts: dict[str, str] = field(default_factory=dict)  # exit codes, job states, step ids and modes
    files: dict[str, bytes] = field(default_factory=dict)
    environments: dict[str, dict[str, str]] = field(default_factory=dict)
    costs: dict[str, Cost] = field(default_factory=dict)
    complaints: dict[str, str] = field(default_factory=dict)  # about viewers and the journal
    was_asked_why: bool = False


def kinds_of(name: str) -> list[str]:
    return name.split(".")[1:]


def _cost(data: bytes) -> Cost:
    """Between the first two readings."""
    before, after = ([float(word) for word in line.split()] for line in data.splitlines()[:2])
    seconds, reads, writes = (late - early for early, late in zip(before, after, strict=True))
    return Cost(round(seconds, 2), int(reads), int(writes))


def _environment(data: bytes) -> dict[str, str]:
    pairs = (each.partition("=") for each in data.decode(errors="replace").split("\0") if each)
    return {name: "ANY" if _ACCIDENTAL_VALUES.fullmatch(name) else value for name, _, value in pairs}


def collect(run_folder: Path, work: Path, jobs: list[Job]) -> Outcome:
    def general(data: bytes) -> bytes:
        data = data.replace(bytes(run_folder), b"RUN")
        for index, job in enumerate(jobs):
            data = re.sub(rb"(?<!\d)%d(?!\d)" % job.id, b"JOB%d" % index, data)
        return data

    outcome = Outcome()
    for index, job in enumerate(jobs):
        outcome.facts[f"state of job {index}"] = f"{job.state} {job.exit_code}"
        outcome.facts[f"name of job {index}"] = job.name
        command = re.sub(r"/\S+/job\d+/slurm_script", "SPOOLED", job.command)
        outcome.facts[f"command of job {index}"] = general(command.encode()).decode()
    for path in sorted(work.rglob("*")):
        name = str(path.relative_to(work))
        outcome.facts[f"mode of {name}"] = stat.filemode(path.lstat().st_mode)
        if not path.is_file() or name == "job.sh":
            continue
        data, kinds = path.read_bytes(), kinds_of(name)
        if "cost" in kinds and data.count(b"\n") > 1:
            outcome.costs[name] = _cost(data)
        elif "env" in kinds:
            outcome.environments[name] = _environment(general(data))
        else:
            for pattern, replacement in _ACCIDENTS if "err" in kinds else ():
                data = re.sub(pattern, replacement, data)
            outcome.files[name] = general(data)
    return outcome
