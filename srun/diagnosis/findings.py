"""Examining steps: their journals, and the processes of those that still run."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.net.client import new_token
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.hostlist import compress, natural_key
from stepwire.schemas.ids import BATCH, STDERR, STDOUT, StepKey, task_stream
from stepwire.schemas.messages import Probe, ProbeReport
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.groups import Group, group_tasks
from stepwire.srun.diagnosis.last_words import read_last_words

_PROBES_AT_ONCE = 16
_COMPLETED_STEPS = 16
_STEPS = 512


class Member(Struct, frozen=True):
    step: StepKey
    task: int
    node: str
    pid: int | None


class Findings(Struct, kw_only=True):
    steps: list[StepState]
    members: list[Member]
    """The tasks of all steps in one row. Groups name tasks by their index here."""
    groups: list[Group]
    notes: list[str]
    """What could not be found out."""
    job_names: dict[int, str] = {}
    """As squeue shows them: an array's tasks go by 7_3."""


class _Examined(Struct):
    state: StepState
    lines: dict[int, list[str]]
    probes: list[TaskProbe]


def examine(backend: Backend, catalog: Catalog, keys: Sequence[StepKey], *, stacks: bool) -> Findings:
    """Tasks are compared across the steps, since a job may start one step for each node."""
    states = _worth_examining([catalog.state(key) for key in keys])
    running = [state.info.key for state in states if not state.outcome]
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        answers = dict(zip(running, pool.map(lambda key: _probe(backend, key, stacks), running), strict=True))
    steps, notes = [], []
    if len(states) < len(keys):
        notes.append(f"{len(keys) - len(states)} earlier steps are left out: name one as JOB.STEP")
    for key in (state.info.key for state in states):
        state, lines = read_last_words(catalog.reader(key))
        answer = [] if state.outcome else answers[key]
        steps.append(_Examined(state, lines, [] if isinstance(answer, str) else answer))
        notes += [answer] if isinstance(answer, str) else _probe_notes(state, answer)
    if stacks and not any(probe.stacks or probe.stack_error for step in steps for probe in step.probes):
        notes.append("no stacks: no task is running a Python process")
    members: list[Member] = []
    # The script is unlike any task, and would always be the odd one out.
    groups = _group([step for step in steps if step.state.info.key.step != BATCH], members)
    groups += _group([step for step in steps if step.state.info.key.step == BATCH], members)
    return Findings(
        job_names={job: catalog.job(job).display_id for job in {each.state.info.key.job for each in steps}},
        steps=[step.state for step in steps],
        members=members,
        groups=groups,
        notes=[*dict.fromkeys(notes)],
    )


def _worth_examining(states: list[StepState]) -> list[StepState]:
    """All that run, the newest that went wrong, and a few of the newest that completed."""
    left_out: set[StepKey] = set()
    for scripts in (False, True):
        ended = {
            state.info.key: state.outcome.state
            for state in states
            if state.outcome and (state.info.key.step == BATCH) == scripts
        }
        left_out.update([key for key in ended if ended[key] == "COMPLETED"][:-_COMPLETED_STEPS])
        left_out.update([key for key in ended if ended[key] != "COMPLETED"][:-_STEPS])
    return [state for state in states if state.info.key not in left_out]


def _probe(backend: Backend, key: StepKey, stacks: bool) -> list[TaskProbe] | str:
    try:
        with backend.client(key) as client:
            return client.call(Probe(key, new_token(), stacks), ProbeReport).tasks
    except NotFound:
        return []  # it has just ended
    except StepwireError as error:
        return f"the tasks' processes were not examined: {printable(str(error))}"


def _probe_notes(state: StepState, probes: list[TaskProbe]) -> list[str]:
    answered = {probe.task for probe in probes}
    mute = {
        source.node
        for task, known in state.tasks.items()
        if task not in answered and not known.exit and not state.outcome
        if (source := state.sources[known.source]).open and source.joined_ns
    }
    notes = [f"no answer from {compress(sorted(mute, key=natural_key))}: it may be down"] if mute else []
    return [*map(printable, notes + [probe.stack_error for probe in probes if probe.stack_error])]


def _group(steps: list[_Examined], members: list[Member]) -> list[Group]:
    """Groups the tasks as if they were one step's, and adds them to `members`."""
    if not steps:
        return []
    joint, lines, probes = StepState(steps[0].state.info, []), {}, []
    for step in steps:
        state, probed = step.state, {probe.task: probe for probe in step.probes}
        for task, known in sorted(state.tasks.items()):
            index = len(members)
            pid = probed[task].pid if task in probed else None
            members.append(Member(state.info.key, task, state.node_of_task(task), pid))
            joint.tasks[index] = replace(known, source=len(joint.sources) + known.source)
            lines[index] = step.lines[task]
            if task in probed:
                probes.append(replace(probed[task], task=index))
            for channel in (STDOUT, STDERR):
                if stream := state.streams.get(task_stream(task, channel)):
                    joint.streams[task_stream(index, channel)] = stream
        joint.sources += [replace(each, lost="ended") if state.outcome else each for each in state.sources]
    return group_tasks(joint, lines, probes)
