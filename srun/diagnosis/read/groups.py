"""Sorting a step's tasks into groups that behave alike, the odd ones first. No I/O."""

import time
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.frames import Exit
from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.srun.diagnosis.read.forms import likenesses

_URGENCY = ("lost", "failed", "starting", "running", "ended", "completed")
_SHORTEST_PAUSE_SECONDS = 0.5
_PAUSE_RATIO = 4
_SETTLED_SECONDS = 2.0


class Group(Struct, frozen=True, kw_only=True):
    tasks: list[int]
    nodes: list[str]
    state: str
    """lost, failed, starting, running, completed, or ended in a way that is not known."""
    exit: Exit | None
    activity: str
    """As in TaskProbe; empty without a probe."""
    example: int
    """The task whose lines and stacks these are: the first to end, or the one that is silent longest."""
    lines: list[str]
    stacks: list[list[str]]
    silent_seconds: float
    """Since any task of the group wrote. For tasks that have ended: how long they were silent before."""
    never_wrote: bool = False
    """In a step in which others write, so that its silence means nothing."""
    quiet: bool
    """Running, and silent for much longer than other running tasks."""
    failed_first: bool
    """`example` is the step's first failure."""
    odd: bool
    """To blame; or a minority, set against a larger group, where nobody is."""
    victim: bool = False
    """Another task of its step is to blame."""
    mixed: bool = False
    """It joins tasks that ended in different ways."""
    speaker: int | None = None
    """The task whose lines these are, if `example` has none."""


class _Condition(Struct, frozen=True):
    state: str
    exit: Exit | None
    activity: str
    quiet: bool
    blamed: bool
    placed: bool
    """False for one that has failed on an unknown node."""


def group_tasks(
    state: StepState,
    lines: Mapping[int, Sequence[str]],
    probes: Iterable[TaskProbe] = (),
    now_ns: int | None = None,
    blamed: Collection[int] = (),
) -> list[Group]:
    """`lines` has each task's last lines, oldest first; the newest decides which tasks are alike."""
    now_ns = state.outcome.ended_ns if state.outcome else now_ns or time.time_ns()
    probed = {probe.task: probe for probe in probes if probe.task in state.tasks}
    states = {task: task_state(state, task) for task in state.tasks}
    silences = {task: _silence(state, task, now_ns) for task in state.tasks}
    # In many programs only one task ever prints.
    writers = [task for task in states if states[task] == "running" and state.has_written(task)]
    quiet = _quiet_tasks({task: silences[task] for task in writers})
    failures = [task for task in states if states[task] == "failed"]
    first_failure = min(failures, key=lambda task: (state.tasks[task].exited_ns, task), default=None)

    conditions: dict[_Condition, list[int]] = defaultdict(list)
    for task, how in sorted(states.items()):
        activity = probed[task].activity if task in probed and how == "running" else ""
        placed = bool(state.node_of_task(task)) or how != "failed"
        condition = _Condition(how, state.tasks[task].exit, activity, task in quiet, task in blamed, placed)
        conditions[condition].append(task)
    members = [
        (condition, alike)
        for condition, tasks in conditions.items()
        for alike in _alike(
            state,
            tasks,
            lines,
            probed,
            condition.state != "running" or min(silences[task] for task in tasks) >= _SETTLED_SECONDS,
        )
    ]
    any_wrote = any(map(state.has_written, state.tasks))
    largest = max((len(tasks) for _, tasks in members), default=0)
    groups = []
    for condition, tasks in members:
        example = min(tasks, key=lambda task: state.tasks[task].exited_ns or -silences[task])
        rare = len(tasks) * 2 <= largest and (condition.state != "completed" or bool(failures))
        if tasks == writers and condition.activity in ("", "sleeping", "computing"):
            rare = False
        groups.append(
            Group(
                tasks=tasks,
                nodes=sorted({state.node_of_task(task) for task in tasks} - {""}, key=natural_key),
                state=condition.state,
                exit=condition.exit,
                activity=condition.activity,
                example=example,
                lines=list(lines.get(example, ())),
                stacks=probed[example].stacks if example in probed else [],
                silent_seconds=min(silences[task] for task in tasks),
                never_wrote=any_wrote and not any(map(state.has_written, tasks)),
                quiet=condition.quiet,
                failed_first=example == first_failure,
                odd=condition.blamed and len(blamed) < len(states) if blamed else rare,
                victim=bool(blamed) and not condition.blamed and condition.state != "completed",
            )
        )
    return sorted(_odd_first(groups), key=lambda group: group.example not in blamed)


def _alike(
    state: StepState,
    tasks: list[int],
    lines: Mapping[int, Sequence[str]],
    probed: Mapping[int, TaskProbe],
    settled: bool,
) -> Iterable[list[int]]:
    """By their last line and their place."""
    last = {task: lines[task][-1] if lines.get(task) else "" for task in tasks}
    forms = likenesses(last, {task: state.node_of_task(task) for task in tasks}, settled)
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for task in tasks:
        alike[forms[task], _place(probed.get(task))].append(task)
    return alike.values()


def with_victims_as_one(groups: Sequence[Group]) -> list[Group]:
    """The largest group of victims speaks for them all. Often only rank 0 has lines."""
    victims = [group for group in groups if group.victim]
    if len(victims) < 2:
        return list(groups)
    largest = max(victims, key=lambda group: len(group.tasks))
    lender = None if largest.lines else next((group for group in victims if group.lines), None)
    joint = replace(
        largest,
        tasks=sorted(task for group in victims for task in group.tasks),
        nodes=sorted({node for group in victims for node in group.nodes}, key=natural_key),
        lines=(lender or largest).lines,
        speaker=lender.example if lender else None,
        mixed=len({(group.state, group.exit) for group in victims}) > 1,
    )
    return [
        joint if group is victims[0] else group for group in groups if group is victims[0] or not group.victim
    ]


def _odd_first(groups: list[Group]) -> list[Group]:
    """A rare line counts only against a common one: many programs print a different line in each task."""
    peers: dict[Hashable, list[int]] = defaultdict(list)
    for group in groups:
        peers[group.state, group.exit, group.activity, group.quiet].append(len(group.tasks))
    totals = {condition: sum(sizes) for condition, sizes in peers.items()}
    agreeing = {condition for condition, sizes in peers.items() if max(sizes) * 2 > totals[condition]}

    def oddness(group: Group) -> tuple[float, ...]:
        condition = group.state, group.exit, group.activity, group.quiet
        return (
            group.state != "lost",
            group.state == "completed" and not group.odd,
            len(group.tasks) if condition in agreeing else totals[condition],
            not group.failed_first,
            _URGENCY.index(group.state),
            len(group.tasks),
            -group.silent_seconds,
        )

    return sorted(groups, key=oddness)


def task_state(state: StepState, task: int) -> str:
    known = state.tasks[task]
    if known.exit:
        return "failed" if known.exit.failed else "completed"
    source = state.sources[known.source]
    if source.lost == UNKNOWN or (state.outcome and state.outcome.state == UNKNOWN):
        return "ended"  # a log file does not say how
    if source.lost or state.outcome:
        return "lost"
    return "running" if source.joined_ns else "starting"


def _silence(state: StepState, task: int, now_ns: int) -> float:
    heard_ns = state.last_heard_ns(task) or state.info.started_ns
    return max(0.0, ((state.tasks[task].exited_ns or now_ns) - heard_ns) / 1e9)


def _quiet_tasks(silences: Mapping[int, float]) -> set[int]:
    """Those beyond the widest gap between the tasks' silences, if it is a wide one."""
    pauses = sorted(max(seconds, _SHORTEST_PAUSE_SECONDS) for seconds in silences.values())
    ratio, threshold = max(((long / short, long) for short, long in pairwise(pauses)), default=(0, 0))
    return {task for task in silences if silences[task] >= threshold} if ratio >= _PAUSE_RATIO else set()


def _place(probe: TaskProbe | None) -> Hashable:
    """Where a task's Python processes are. One that computes is on another line at each look."""
    if probe is None:
        return frozenset()
    if probe.activity == "computing":
        return frozenset(tuple(frame.rpartition(":")[0] for frame in stack) for stack in probe.stacks)
    return frozenset(map(tuple, probe.stacks))
