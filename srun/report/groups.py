"""The section on errors and stacks: groups of tasks that behave alike."""

from collections import defaultdict

from stepwire.daemons.host.masking import Masker
from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import clip, counted
from stepwire.srun.diagnosis.read.groups import Group
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.stacks import describe, is_bystander, short_frame
from stepwire.srun.diagnosis.render.groups import node_list
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.diagnosis.render.screen import headline_of
from stepwire.srun.report.markup import Html, tag

BLAMED_STACK = "stack"
_GROUPS = 16
_STACKS = 4
_FRAMES = 30

_Stack = tuple[str, ...]


def section(diagnosis: Diagnosis, masker: Masker, left_out: list[str]) -> Html:
    """Adds to `left_out`."""
    culprits = {(each.step, each.task) for each in diagnosis.culprits}

    def is_innocent(group: Group) -> bool:
        members = (diagnosis.members[index] for index in group.tasks)
        return culprits.isdisjoint((each.step, each.task) for each in members)

    groups = sorted(diagnosis.groups, key=is_innocent)
    if groups[_GROUPS:]:
        left_out.append(f"{counted(len(groups) - _GROUPS, 'more group')} of tasks.")
    shown = [_group(group, diagnosis, masker) for group in groups[:_GROUPS]]
    has_blamed = bool(groups) and any(is_blamed for _, _, is_blamed in _stacks(groups[0], diagnosis))
    anchor = BLAMED_STACK if has_blamed else None
    return tag("section", tag("h2", "Errors and stacks"), *shown, id=anchor) if shown else Html()


def _stacks(group: Group, diagnosis: Diagnosis) -> list[tuple[str, _Stack, bool]]:
    """Each with whose it is, and whether they are to blame. Only the group's own ranks count."""
    members = [diagnosis.members[index] for index in group.tasks]
    tasks = {each.task for each in members if str(each.step) == diagnosis.verdict.step}
    whose: dict[tuple[_Stack, bool], list[Rank]] = defaultdict(list)
    for rank in diagnosis.ranks:
        if rank.task in tasks and rank.probe and rank.probe.stacks:
            whose[tuple(rank.probe.stacks[0]), rank.number in diagnosis.verdict.ranks].append(rank)
    found = []
    for (stack, is_blamed), ranks in whose.items():
        numbers = clip(format_ranks(each.number or 0 for each in ranks), 32)
        nodes = node_list(sorted({each.node for each in ranks} - {""}, key=natural_key))
        found.append((f"rank {numbers}{nodes}", stack, is_blamed))
    example, known = diagnosis.members[group.example], {stack for stack, _ in whose}
    process = f"a process of task {example.task}{node_list([example.node] if example.node else [])}"
    found += [(process, each, False) for each in dict.fromkeys(map(tuple, group.stacks)) if each not in known]
    return sorted((each for each in found if each[1] and not is_bystander(each[1])), key=lambda e: not e[2])


def _group(group: Group, diagnosis: Diagnosis, masker: Masker) -> Html:
    parts = [tag("h3", headline_of(group, diagnosis).lstrip("* "))]
    parts += [tag("pre", "\n".join(group.lines))] if group.lines else []
    stacks = _stacks(group, diagnosis)
    for who, stack, is_blamed in stacks[:_STACKS]:
        frames = [clip(short_frame(masker.text(frame)), 200) for frame in stack[:_FRAMES]]
        frames += [f"and {counted(len(stack) - _FRAMES, 'outer frame')}"] if stack[_FRAMES:] else []
        summary = tag("summary", f"{who}: in {clip(masker.text(describe(stack)), 200)}")
        parts.append(tag("details", summary, tag("pre", "\n".join(frames)), open="" if is_blamed else None))
    if stacks[_STACKS:]:
        parts.append(tag("p.faint", f"and {counted(len(stacks) - _STACKS, 'more stack')}"))
    return tag("div.group", *parts)
