"""A job's usage: from its journals, or else from Slurm's accounts."""

import time
from collections.abc import Mapping
from contextlib import suppress
from math import ceil

from msgspec.structs import replace

from stepwire.daemons.slurm.says.accounts import Account
from stepwire.daemons.slurm.says.listings import OUT_OF_MEMORY_REASON
from stepwire.schemas.errors import StepwireError, UsageError
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import clip, printable
from stepwire.schemas.usage import Request
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.arrays import overall
from stepwire.srun.reading.targets import Target
from stepwire.srun.usage import figures
from stepwire.srun.usage.concerns import concerns_of
from stepwire.srun.usage.flags import Need, flags_for, greatest
from stepwire.srun.usage.history import NodeHistory, StepUsage, node_names, read_usage
from stepwire.srun.usage.memory import growths
from stepwire.srun.usage.types import NodeUse, RankUsage, Usage

_STEPS = 512
_WORKING_SCRIPT_KIB = 100 * 1024
_BRIEF_SECONDS = 5
_NEARLY_FULL = 0.8
_ACCOUNTING_SECONDS = 30
"""Slurm's usual pause between samples. Of a shorter step it has seen only the start."""


def _findings(step: StepUsage, state: StepState) -> list[str]:
    """Memory that grows is no fault in a step that had room for it."""
    was_killed = any(task.exit and task.exit.shell_code == 137 for task in state.tasks.values())
    leaks = [
        each.words()
        for each in growths(step)
        if was_killed or each.node.usage.oom_kills or each.end_kib >= _NEARLY_FULL * each.capacity_kib
    ]
    if starved := [each.name for each in step.nodes if each.usage.oom_kills]:
        leaks.append(f"the kernel has killed a process for lack of memory on {node_names(starved)}")
    failed = bool(state.outcome and state.outcome.exit.failed)
    return leaks + [
        each.text for each in concerns_of(step) if failed or not each.room or each.room.is_written
    ]


def _add_step(usage: Usage, step: StepUsage, state: StepState, zero_ns: int, *, is_alone: bool) -> None:
    name = f"{usage.job}.{state.info.key.step_name}"
    usage.ranks += figures.rank_figures(step, name, zero_ns)
    usage.nodes += [figures.node_figures(node, name) for node in step.nodes]
    usage.gpus += [figures.gpu_figures(n, gpu, name, zero_ns) for n in step.nodes for gpu in n.usage.gpus]
    if is_alone or state.info.key.step != BATCH:  # the GPUs of a script are its steps' to use
        usage.findings += [text if is_alone else f"step {name}: {text}" for text in _findings(step, state)]
    notes: dict[str, list[str]] = {"no usage was recorded": step.unheard} if step.unheard else {}
    for node in step.nodes:
        for note in node.usage.notes:
            notes.setdefault(printable(note), []).append(node.name)
    usage.notes += [f"step {name} on {node_names(nodes)}: {note}" for note, nodes in notes.items()]


def _cpus_of_a_task(node: NodeHistory) -> float:
    request = node.usage.request
    return request.cpus / max(1, request.tasks, len({each.series.task for each in node.members}))


def _need(steps: Mapping[StepKey, StepUsage], shown: Mapping[StepKey, StepUsage]) -> Need:
    nodes = [node for step in steps.values() for node in step.nodes]
    workers = [node for step in shown.values() for node in step.nodes]
    used = [
        len({gpu for rank in node.usage.ranks for gpu in rank.gpus})
        for node in workers
        if node.usage.knows_gpus
    ]
    # Where steps share the job out unevenly, no one figure fits.
    is_divided = len({(node.usage.request.cpus_per_task, node.usage.request.gpus) for node in workers}) > 1
    given = max((node.usage.request for node in nodes), key=lambda each: (each.cpus, each.memory_kib))
    is_reshaped = len({max(1, node.usage.request.cpus_per_task) for node in nodes}) > 1
    return Need(
        given=given,
        memory_kib=figures.peak_of_a_node(nodes),
        ran_out_of_memory=any(node.usage.oom_kills for node in nodes),
        cpus_per_task=0 if is_divided or is_reshaped else max(map(figures.cores_per_task, shown.values())),
        had_cpus_per_task=max(map(_cpus_of_a_task, workers)),
        gpus=None if is_divided else max(used, default=None),
    )


def _works_itself(script: StepUsage) -> bool:
    return any(each.series.peak_kib >= _WORKING_SCRIPT_KIB or each.series.gpus for each in script.members)


def _from_journals(usage: Usage, target: Target) -> tuple[Need | None, list[StepKey]]:
    """With the steps that ran for a while and have no samples, as in a container."""
    catalog, states, steps, unsampled = target.catalog, {}, {}, []
    keys = target.steps()
    usage.notes += [f"{len(keys) - _STEPS} earlier steps are left out"] * (len(keys) > _STEPS)
    for key in keys[-_STEPS:]:
        states[key] = state = catalog.state(key)
        ended_ns = state.outcome.ended_ns if state.outcome else catalog.now_ns(key)
        usage.seconds = max(usage.seconds, (ended_ns - next(iter(states.values())).info.started_ns) / 1e9)
        if (step := read_usage(catalog.reader(key), state)).members:
            steps[key] = step
        elif ended_ns - state.info.started_ns > _BRIEF_SECONDS * 1e9:
            unsampled.append(key)
    has_steps = any(key.step != BATCH for key in [*steps, *unsampled])
    shown = {
        key: step for key, step in steps.items() if key.step != BATCH or not has_steps or _works_itself(step)
    }
    zero_ns = min((state.info.started_ns for state in states.values()), default=0)
    for key, step in shown.items():
        _add_step(usage, step, states[key], zero_ns, is_alone=len(shown) + len(unsampled) == 1)
    return _need(steps, shown) if shown else None, unsampled


def _from_accounts(usage: Usage, accounts: list[Account]) -> Need:
    workers = [each for each in accounts if each.step != "batch" or each.peak_kib >= _WORKING_SCRIPT_KIB]
    for each in workers or accounts:
        name, cores = f"{usage.job}.{each.step}", each.cpus / each.tasks
        usage.ranks.append(
            RankUsage(
                rank=each.task,
                node=each.node,
                step=name,
                seconds=each.seconds or usage.seconds,
                memory_peak_bytes=each.peak_kib * 1024,
                cpu_seconds=each.cpu_seconds,
                cores_given=cores or None,
                read_bytes=each.read_kib * 1024,
                written_bytes=each.written_kib * 1024,
                gpu_memory_peak_bytes=each.gpu_kib * 1024,
            )
        )
        limit_bytes = each.given.memory_kib * 1024 or None
        usage.nodes.append(
            NodeUse(
                node=each.node,
                step=name,
                memory_peak_bytes=each.node_kib * 1024,
                memory_limit_bytes=limit_bytes,
            )
        )
    usage.notes.append(
        "from Slurm's accounts: each step's largest task, with the tasks' average CPU time. "
        "Slurm may miss a short peak, and may count file cache"
    )
    busiest = max(each.cpu_seconds / max(1, each.seconds or usage.seconds) for each in workers or accounts)
    given = max((each.given for each in accounts), key=lambda each: each.memory_kib, default=Request())
    had = max(each.cpus / each.tasks for each in workers or accounts)
    cpus = max(1, ceil(min(busiest * 1.25, had)))
    if cpus > 1 and any(each.step == "batch" for each in workers or accounts):
        usage.notes.append(f"the script needs {cpus} CPUs; the accounts do not tell for how many tasks")
        cpus = 0
    is_seen = any((each.seconds or usage.seconds) > _ACCOUNTING_SECONDS for each in workers or accounts)
    memory_kib = max(each.node_kib for each in accounts) * is_seen
    return Need(given=given, memory_kib=memory_kib, cpus_per_task=cpus, had_cpus_per_task=had)


def usage_of(target: Target, *, ask_slurm: bool = True) -> Usage:
    if target.job.kind == "file":
        raise UsageError("a log file does not tell what its job used: name the job by its id")
    is_array = target.whole_array and target.job.array and target.job.array.count > 1
    usage, need = _of_array(target) if is_array else _of_job(target, ask_slurm)
    usage.advice = flags_for(need) if need else []
    if need and usage.advice and not (need.is_whole or need.ran_out_of_memory) and target.step is None:
        unknown = "not every member has completed" if is_array else "the job has not completed"
        note = f"{unknown}, so the flags ask for no less than it had: the busiest part may not have come"
        usage.notes.insert(0, note)
    return usage


def _of_array(target: Target) -> tuple[Usage, Need | None]:
    members = target.members()
    whole, needs = overall(members), []
    usage = Usage(job=str(whole.array.job if whole.array else whole.id), state=whole.state)
    usage.time_limit_seconds = whole.finite_limit_seconds
    for job in (each for each in members if each.started_ns):
        if files_of(target.catalog, job.id):
            target.require_one_job()  # each would cost a call to sacct
        own, need = _of_job(target.of_member(job), ask_slurm=False)
        usage.seconds = max(usage.seconds, own.seconds)
        usage.ranks += own.ranks
        usage.nodes += own.nodes
        usage.gpus += own.gpus
        usage.findings += [f"job {own.job}: {text}" for text in own.findings]
        usage.notes += [f"job {own.job}: {text}" for text in own.notes]
        needs += [need] if need else []
    if not (usage.ranks or usage.notes):
        usage.notes.append("the array has not started")
    if not needs:
        return usage, None
    need = greatest(needs)
    return usage, replace(need, is_whole=need.is_whole and len(needs) == len(members))


def _of_job(target: Target, ask_slurm: bool) -> tuple[Usage, Need | None]:
    job = target.job
    is_last = target.attempt >= job.attempt
    usage = Usage(job=job.display_id, state=job.state if is_last else "REQUEUED")
    usage.time_limit_seconds = job.finite_limit_seconds
    is_plain = files_of(target.catalog, job.id) is not None
    need, unsampled = (None, []) if is_plain else _from_journals(usage, target)
    if is_last and target.step is None and job.started_ns:
        usage.seconds = max(
            usage.seconds, ((job.ended_ns or time.time_ns() * is_plain) - job.started_ns) / 1e9
        )
    accounts: list[Account] = []
    if ask_slurm and is_last and job.started_ns and (is_plain or unsampled):
        with suppress(StepwireError):
            accounts = target.backend.accounts(job)
    names = {key.step_name for key in unsampled}
    if accounts := [each for each in accounts if is_plain or each.step in names]:
        usage.source = "journal" if need else "sacct"
        accounted = _from_accounts(usage, accounts)
        is_larger = need is None or not 0 < accounted.memory_kib <= need.memory_kib
        need = accounted if is_larger else need
    if lacking := sorted(names - {each.step for each in accounts}):
        usage.notes.append(f"no usage is known of step {clip(', '.join(lacking), 40)}, as for a container")
        need = None
    elif need:
        need.seconds, need.is_whole = usage.seconds, usage.state == "COMPLETED" and target.step is None
        need.ran_out_of_memory |= is_last and job.reason == OUT_OF_MEMORY_REASON
    if not (usage.ranks or usage.notes):
        usage.notes.append(_why_nothing(target, is_plain))
    return usage, need


def _why_nothing(target: Target, is_plain: bool) -> str:
    if not target.job.started_ns:
        return "the job has not started"
    if is_plain:
        return (
            "it ran without Stepwire, and Slurm's accounts have no figures: submit it with `stepwire sbatch`"
        )
    return "no step has run for long enough to be sampled"
