"""Requeueing a job without some nodes. It is never held, so no death of ours can leave it so.

Slurm changes ExcNodeList only while a job is pending. A requeued job is that at once, while its processes
still have their grace time, and it may not start again for two minutes after they have ended.
"""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from stepwire.schemas import hostlist
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.story import Standing
from stepwire.srun.backends.slurm.job_state.queue import run_real

_FIELD = re.compile(r"(?<!\S)([A-Z][\w/:]*)=(\S*)")
_UNSET = ("", "(null)", "N/A", "None", "0", "UNLIMITED", "Partition_Limit")
_TRIES = 3
_PAUSE_SECONDS = 1.0
_FLAGS = {
    "Partition": "partition",
    "Account": "account",
    "QOS": "qos",
    "Reservation": "reservation",
    "TimeLimit": "time",
    "CPUs/Task": "cpus-per-task",
    "MinCPUsNode": "mincpus",
    "MinMemoryNode": "mem",
    "MinMemoryCPU": "mem-per-cpu",
    "MinTmpDiskNode": "tmp",
    "Features": "constraint",
    "ReqNodeList": "nodelist",
}
_GPU_FLAGS = {"TresPerJob": "gpus", "TresPerTask": "gpus-per-task", "MemPerTres": "mem-per-gpu"}

Fields = Mapping[str, str]


def fields_in(shown: str) -> Fields:
    """Of `scontrol show job`, without those that are unset. A job's name or comment may look like one."""
    own = [line for line in shown.splitlines()[1:] if not re.match(r"\s*\w*(Comment|Command|Line)=", line)]
    fields = dict(reversed(_FIELD.findall("\n".join(own))))
    return {name: text for name, text in fields.items() if text not in _UNSET}


def _insist(*words: str) -> str:
    for _ in range(_TRIES - 1):
        with suppress(StepwireError):
            return run_real("scontrol", *words)
        time.sleep(_PAUSE_SECONDS)
    return run_real("scontrol", *words)


def _show(name: str) -> Fields:
    return fields_in(_insist("show", "job", name))


def _nodes(fields: Fields, name: str) -> tuple[str, ...]:
    return tuple(hostlist.expand(fields.get(name, "")))


def standing_in(fields: Fields) -> Standing:
    refusal = "" if "Requeue" in fields else "--no-requeue or the site forbids it"
    return Standing(
        attempt=int(fields.get("Restarts", 0)),
        is_running=fields.get("JobState") == "RUNNING" and "PreemptTime" not in fields,
        refusal=refusal if "BatchFlag" in fields else "it is no batch job",
        nodes=_nodes(fields, "NodeList"),
        required=_nodes(fields, "ReqNodeList"),
        excluded=_nodes(fields, "ExcNodeList"),
    )


def standing(name: str) -> Standing:
    return standing_in(_show(name))


def _resources(text: str) -> list[str]:
    """As sbatch takes them. Slurm prints gres:gpu:2, gres/gpu:2 or gres/gpu=2, by release."""
    return [each[5:].replace("=", ":") for each in text.split(",") if each.startswith(("gres:", "gres/"))]


def flags_like(fields: Fields) -> list[str]:
    """For a job that needs what this one does. Before Slurm 23.02, that is all that it was given."""
    flags = [f"--{flag}={fields[name]}" for name, flag in _FLAGS.items() if name in fields]
    asked = dict(re.findall(r"\b(cpu|node)=(\d+)", fields.get("ReqTRES") or fields.get("TRES", "")))
    nodes = int(asked.get("node") or fields.get("NumNodes", "1").partition("-")[0])
    flags.append(f"--nodes={nodes}" + ("" if (most := fields.get("NumNodes")) is None else f"-{most}"))
    if fields.get("NumTasks", "").isdecimal() and "cpu" in asked:
        with suppress(ValueError):
            fitting = int(asked["cpu"]) // int(fields.get("CPUs/Task", 1))
            flags.append(f"--ntasks={max(nodes, min(int(fields['NumTasks']), fitting))}")
    if per_node := _resources(fields.get("TresPerNode", "")):
        flags.append(f"--gres={','.join(per_node)}")
    for name, flag in _GPU_FLAGS.items():
        gpus = [each[4:] or "1" for each in _resources(fields.get(name, "")) if each.startswith("gpu")]
        flags += [f"--{flag}={','.join(gpus)}"] if gpus else []
    return flags + ["--contiguous"] * ("Contiguous" in fields)


def _refusal(fields: Fields, without: Sequence[str]) -> str:
    excluded = hostlist.compress([*_nodes(fields, "ExcNodeList"), *without])
    flags = flags_like(fields) + [f"--exclude={excluded}"] * bool(excluded)
    try:
        run_real("sbatch", "--test-only", *flags, "--wrap=true")
    except StepwireError as error:
        return f"Slurm says: {str(error).removeprefix('allocation failure: ')}"
    return ""


def _has_spares(fields: Fields, without: Sequence[str]) -> bool:
    """For each of those nodes, the partition has another with the same CPUs, memory, GPUs and features."""
    listed = run_real("sinfo", "-hN", f"--partition={fields.get('Partition', '')}", "-o%N %c %m %G %f")
    kinds = dict(line.partition(" ")[::2] for line in listed.splitlines())
    taken = {*_nodes(fields, "NodeList"), *_nodes(fields, "ExcNodeList"), *without}
    return Counter(map(kinds.get, without)) <= Counter(kinds[node] for node in kinds.keys() - taken)


def objection(name: str, without: Sequence[str]) -> str:
    """Slurm judges a job like this one, since an update of ExcNodeList is not checked."""
    try:
        fields = _show(name)
        if "HetJobId" in fields:
            return "that is not tried for a heterogeneous job"
        refusal = _refusal(fields, without)
        # A site may refuse it either way: for a limit on submissions, or since it comes from a compute node.
        if refusal and "Reservation" not in fields and _refusal(fields, ()):
            return "" if _has_spares(fields, without) else "its partition has no other node of that kind"
        return refusal
    except StepwireError as error:
        return f"Slurm says: {error}"


def requeue(name: str, attempt: int, without: Sequence[str]) -> str:
    """Slurm's state counts, and not how a command ends: the requeue's own signals may meet that."""
    now, trouble = standing(name), "it is no longer running"
    if now.is_running and now.attempt == attempt:
        try:
            _insist("requeue", "Incomplete", name)  # or one that was just cancelled would return
        except StepwireError as error:
            trouble = str(error)
        now = standing(name)
    if now.attempt <= attempt:
        raise StepwireError(trouble)
    if set(without).issubset(now.excluded):
        return ""
    nodes = hostlist.compress(sorted({*now.excluded, *without}, key=hostlist.natural_key))
    try:
        _insist("update", f"JobId={name}", f"ExcNodeList={nodes}")
    except StepwireError as error:
        return str(error)
    return ""
