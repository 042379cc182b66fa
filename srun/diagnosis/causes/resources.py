"""What the ranks' usage adds to a finding: figures, and at times another culprit."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.daemons.slurm.says.messages import OUT_OF_MEMORY
from stepwire.schemas.text import size_text
from stepwire.srun.diagnosis.causes.finding import Finding, verb
from stepwire.srun.diagnosis.causes.whose import DISK, MEMORY
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.timeline import SECOND_NS
from stepwire.srun.usage.concerns import Concern, concerns_of, gpu_of
from stepwire.srun.usage.flags import Need, memory_flag
from stepwire.srun.usage.history import NodeHistory, RankHistory, rank_names
from stepwire.srun.usage.memory import lasted_until, of_limit

_SEE_USAGE = "stepwire usage {job}"
_KILLED_CHILD = re.compile(r"killed by signal: Killed|SIGKILL|exit ?code.{0,3}-9\b|BrokenProcessPool")
_GPU_MEMORY = re.compile(r"(?i)(cuda|hip).{0,30}out.of.memory")
_OF_WRITING = re.compile(
    r"(?i)writ|\bsav(e|ing)|flush|checkpoint|unexpected pos|iostream|OSError|IOError|\bHDF|\bdisk\b|Bus error"
)
_NEARLY_FULL = 0.95
_REPORT_DELAY_NS = 10 * SECOND_NS
_REMARKS = 3


def _ranks(facts: Facts, used: Sequence[RankHistory]) -> list[Rank]:
    numbers = {each.number for each in used} - {None}
    return [rank for rank in facts.ranks if rank.number in numbers]


def _used_by(facts: Facts, ranks: Sequence[Rank]) -> list[RankHistory]:
    numbers = {rank.number for rank in ranks}
    return [each for each in facts.case.usage.ranks if each.number in numbers]


def _typed(advice: Sequence[str]) -> list[str]:
    return [each.replace("{", "{{").replace("}", "}}") for each in advice]


def _is_starved(node: NodeHistory) -> bool:
    points = node.usage.points[-3:]
    return bool(node.usage.oom_kills) or any(
        p.memory_kib >= _NEARLY_FULL * p.capacity_kib > 0 for p in points
    )


def _with_memory(facts: Facts, finding: Finding) -> Finding:
    if not (finding.advice == MEMORY[1] or (finding.kind == "error" and _KILLED_CHILD.search(finding.cause))):
        return finding
    own = _used_by(facts, finding.guilty)
    nodes = [each.node for each in own] or facts.case.usage.nodes
    node = max(nodes, key=lambda each: (_is_starved(each), each.peak_kib))
    is_short = _is_starved(node) or OUT_OF_MEMORY in finding.cause
    ended_ns = min(
        [node.time_ns(node.usage.ms), *(rank.ended_ns for rank in finding.guilty if rank.ended_ns)]
    )
    growth, step = next(
        (each for each in facts.case.growths if each[0].node is node and lasted_until(each[0], ended_ns)),
        (None, None),
    )
    if growth and (is_short or not own or set(own) & set(growth.ranks)):
        line = growth.words(step)
    elif is_short:
        line = f"{node.name} held {of_limit(node, node.peak_kib)}" + _largest(node.members)
    else:
        line = f"{node.name} had {size_text(_least_free_kib(node) * 1024)} of memory to spare when last seen"
        for peak_kib in sorted(each.series.peak_kib for each in own)[-1:]:
            line = f"{rank_names(own)} held at most {size_text(peak_kib * 1024)}, and {line}"
        if asked_kib := node.usage.request.memory_kib:
            share, asked = node.peak_kib / asked_kib, size_text(asked_kib * 1024)
            line += f"; the job used {share:.0%} of the {asked} that it asked for"
    finding = replace(finding, evidence=[line, *finding.evidence], advice=[_SEE_USAGE])
    if not is_short:
        return finding
    need = Need(given=node.usage.request, memory_kib=node.peak_kib, ran_out_of_memory=True)
    finding = replace(finding, fault="limit", advice=[memory_flag(need), _SEE_USAGE])
    if growth and (growers := _ranks(facts, growth.ranks)) and not set(growers) & set(finding.guilty):
        victim = [f"the kernel then killed {rank_names(own)}"] if own else []  # it takes the largest
        words, evidence = "ran the job out of memory", [line, *victim, *finding.evidence[1:]]
        return replace(
            finding, guilty=growers, words=words, cause=OUT_OF_MEMORY, evidence=evidence, basis=growth.node
        )
    if node.usage.oom_kills and OUT_OF_MEMORY not in finding.cause and finding.cause in finding.words:
        cause = f"{OUT_OF_MEMORY}, {finding.cause}"
        return replace(
            finding, cause=cause, words=finding.words.replace(finding.cause, cause), is_vague=False
        )
    return finding


def _least_free_kib(node: NodeHistory) -> int:
    return max(0, min(each.capacity_kib - each.memory_kib for each in node.usage.points[-3:]))


def _largest(ranks: Sequence[RankHistory]) -> str:
    largest = max(ranks, key=lambda each: each.series.peak_kib, default=None)
    if not largest or len(ranks) < 2:
        return ""
    return f"; the largest sample was {size_text(largest.series.peak_kib * 1024)}, of {rank_names([largest])}"


def _with_gpu_memory(facts: Facts, finding: Finding) -> Finding:
    for rank in _used_by(facts, finding.guilty)[:1] if _GPU_MEMORY.search(finding.cause) else ():
        if gpu := gpu_of(rank):
            held, peak = rank.series.gpus[gpu.index], max(each.memory_kib for each in gpu.points)
            sizes = [size_text(each * 1024) for each in (held, peak, gpu.total_kib)]
            line = f"it held {sizes[0]} on GPU {gpu.index}, and all processes there {sizes[1]} of {sizes[2]}"
            return replace(finding, evidence=[line, *finding.evidence])
    return finding


def _with_broken_gpu(facts: Facts, finding: Finding, concern: Concern) -> Finding:
    """A bug in another rank, or an end that came first, is not the GPU's doing."""
    ranks = _ranks(facts, concern.ranks)
    is_there = bool(set(ranks) & set(finding.guilty))
    came_later = 0 < finding.time_ns < concern.time_ns - _REPORT_DELAY_NS
    if came_later or (finding.fault in ("code", "limit") and finding.kind != "hang" and not is_there):
        return replace(finding, evidence=[*finding.evidence, concern.text])
    if is_there and all(rank.node == concern.nodes[0].name for rank in finding.guilty):
        return replace(finding, fault="node", advice=(), evidence=[concern.text, *finding.evidence])
    words = f"{verb(ranks, 'has', 'have')} a broken GPU: {concern.text}" if ranks else concern.text
    return Finding(
        "hang" if finding.kind == "hang" else "error",
        ranks,
        words,
        concern.text,
        [f"then: {finding.cause}"] * bool(finding.cause),
        concern.time_ns,
        nodes=[concern.nodes[0].name],
        basis=facts.look,
        fault="node",
    )


def _with_full_room(finding: Finding, concern: Concern) -> Finding:
    assert concern.room
    is_near = not finding.guilty or {rank.node for rank in finding.guilty} & {n.name for n in concern.nodes}
    is_told = finding.fault == "limit" and any(each.startswith(DISK) for each in finding.advice)
    if is_near and (is_told or (finding.fault != "node" and _OF_WRITING.search(finding.cause))):
        return replace(
            finding, fault="limit", advice=_typed(concern.advice), evidence=[concern.text, *finding.evidence]
        )
    return (
        replace(finding, evidence=[*finding.evidence, concern.text]) if concern.room.is_written else finding
    )


def with_usage(facts: Facts, finding: Finding) -> Finding:
    if not facts.case.usage.members:
        return finding
    has_failed = finding.kind in ("error", "killed")
    if has_failed:
        finding = _with_gpu_memory(facts, _with_memory(facts, finding))
    concerns = concerns_of(facts.case.usage)
    for concern in [each for each in concerns if each.kind == "full"][:1]:
        finding = _with_full_room(finding, concern)
    broken = sorted((each for each in concerns if each.kind == "broken gpu"), key=lambda each: each.time_ns)
    if broken and (has_failed or finding.kind == "hang" or (facts.look and facts.look.stalled)):
        return _with_broken_gpu(facts, finding, broken[0])
    kinds = {"broken gpu", "xid", "shared gpu"}
    kinds |= set() if has_failed or finding.kind == "hang" else {"crowded", "idle"}
    told = [each for each in concerns if each.kind in kinds][:_REMARKS]
    advice = dict.fromkeys([*(each for concern in told for each in concern.advice), *finding.advice])
    return replace(finding, evidence=[*finding.evidence, *(each.text for each in told)], advice=list(advice))
