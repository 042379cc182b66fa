"""The diagnosis as one screen of text, and as data."""

from collections import Counter
from typing import Any

import msgspec

from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.stored import ENDED_BY_SLURM
from stepwire.schemas.text import clip, counted, printable
from stepwire.srun.diagnosis.read.groups import Group, with_victims_as_one
from stepwire.srun.diagnosis.read.stacks import in_library, is_bystander, short_frame
from stepwire.srun.diagnosis.render.groups import condition, foremost, job_list, node_list, task_list
from stepwire.srun.diagnosis.render.result import Diagnosis
from stepwire.srun.logfiles.catalog import FILES_JOB, has_files_for_nodes

_NOTES = 3
_STACKS = 2
_FRAMES = 4


def screen(job: Job, diagnosis: Diagnosis, rows: int, columns: int) -> list[str]:
    """At most `rows` lines. What tasks said is cut to `columns`."""
    head = [clip(line, columns * 2) for line in diagnosis.verdict.lines] if diagnosis.steps else []
    head.append(_title(job, diagnosis))
    head += diagnosis.array.lines(columns) if diagnosis.array else []
    groups = with_victims_as_one(diagnosis.groups)
    everywhere = Counter(
        tuple(stack) for group in diagnosis.groups for stack in group.stacks * len(group.tasks)
    )
    head += [f"reason: {reason}" for reason in _reasons(job, diagnosis)[:_NOTES]]
    head += [f"note: {note}" for note in diagnosis.notes[:_NOTES]]
    for count in range(min(len(groups), rows), -1, -1):
        shown = foremost(groups, count)
        lines = list(head)
        for group in shown:
            lines.append(headline_of(group, diagnosis))
            detailed = group is shown[0] or group.failed_first
            details = [f"| {line}" for line in (group.lines if detailed else group.lines[-1:])]
            lines += [clip(f"    {line}", columns) for line in details or [_no_lines(group, diagnosis)]]
            lines += [clip(f"    {line}", columns) for line in _stack_lines(group.stacks, everywhere)]
        if hidden := len(groups) - count:
            tasks = len(diagnosis.members) - sum(len(group.tasks) for group in shown)
            lines.append(f"  and {counted(tasks, 'more task')} in {counted(hidden, 'group')}: see --json")
        if len(lines) <= rows:
            break
    return lines


def as_data(job: Job, diagnosis: Diagnosis) -> dict[str, Any]:
    def member(index: int) -> dict[str, Any]:
        found = diagnosis.members[index]
        return {"step": str(found.step), "task": found.task, "node": found.node, "pid": found.pid}

    return {
        "job": diagnosis.array.id if diagnosis.array else job.id,
        "array": msgspec.to_builtins(diagnosis.array),
        "state": job.state,
        "verdict": msgspec.to_builtins(diagnosis.verdict),
        "forecasts": msgspec.to_builtins([*diagnosis.forecasts]),
        "steps": [
            {
                "id": str(state.info.key),
                "name": printable(state.info.name),
                "state": state.outcome.state if state.outcome else "RUNNING",
                "task_count": state.info.task_count,
            }
            for state in diagnosis.steps
        ],
        "groups": [
            {
                "tasks": [member(index) for index in group.tasks],
                "nodes": group.nodes,
                "state": group.state,
                "exit_code": group.exit.code if group.exit else None,
                "signal": group.exit.signal if group.exit else None,
                "activity": group.activity or None,
                "silent_seconds": round(group.silent_seconds, 3),
                "odd": group.odd,
                "failed_first": group.failed_first,
                "example": member(group.example),
                "lines": group.lines,
                "stacks": group.stacks,
            }
            for group in diagnosis.groups
        ],
        "ranks": [
            {
                "rank": rank.number,
                "task": rank.task,
                "node": rank.node,
                "state": rank.state,
                "exit_code": rank.exit.code if rank.exit else None,
                "signal": rank.exit.signal if rank.exit else None,
                "stack": rank.probe.stacks[0] if rank.probe and rank.probe.stacks else [],
            }
            for rank in diagnosis.ranks
        ],
        "reasons": _reasons(job, diagnosis),
        "notes": diagnosis.notes,
    }


def _title(job: Job, diagnosis: Diagnosis) -> str:
    if diagnosis.array:
        count = sum(group.count for group in diagnosis.array.groups)
        return f"array {diagnosis.array.id} ({clip(printable(job.name), 30)}): {count} jobs, {job.state}"
    if job.kind == "file":
        return f"{printable(job.name)}: {counted(len(diagnosis.members), 'writer')}"
    if len(diagnosis.steps) == 1:
        info, outcome = diagnosis.steps[0].info, diagnosis.steps[0].outcome
        what, name, state = (
            f"step {step_name(info.key, diagnosis)}",
            info.name,
            outcome.state if outcome else "RUNNING",
        )
    else:
        what, name, state = f"job {job.display_id}", job.name, job.state
        state += f", {len(diagnosis.steps)} steps" if diagnosis.steps else ""
    tally: Counter[str] = Counter()
    for group in diagnosis.groups:
        tally[group.state] += len(group.tasks)
    tasks = ", ".join(f"{count} {how}" for how, count in tally.items())
    return f"{what} ({clip(printable(name), 30)}): {state}" + (f"; tasks: {tasks}" if tasks else "")


def _reasons(job: Job, diagnosis: Diagnosis) -> list[str]:
    # Slurm's reason for a running job is left over from its start.
    reasons = [job.reason] if not diagnosis.array and job.state != "RUNNING" else []
    for state in diagnosis.steps:
        reasons += [f"lost node {each.node}: {each.lost}" for each in state.sources if each.lost]
        reasons += [state.outcome.reason] if state.outcome else []
    idle = {"", "NonZeroExitCode"} | ({"time limit", ENDED_BY_SLURM} if "TimeLimit" in reasons else set())
    return [printable(reason) for reason in dict.fromkeys(reasons) if reason not in idle]


def _job_list(jobs: set[int], diagnosis: Diagnosis) -> str:
    return job_list([diagnosis.job_names.get(job, str(job)) for job in sorted(jobs)])


def step_name(key: StepKey, diagnosis: Diagnosis) -> str:
    """A member of an array goes by its index, as in 7_3.0."""
    return f"{diagnosis.job_names.get(key.job, key.job)}.{key.step_name}"


def headline_of(group: Group, diagnosis: Diagnosis) -> str:
    members = [diagnosis.members[index] for index in group.tasks]
    steps = {member.step for member in members}
    several_steps = len(diagnosis.steps) > 1
    example = diagnosis.members[group.example]
    jobs = {step.job for step in steps}
    of_step = f" of step {step_name(example.step, diagnosis)}"
    if example.step.job == FILES_JOB:
        of_step = f" of {next(each.info.name for each in diagnosis.steps if each.info.key == example.step)}"
    if len(jobs) > 1:
        kind = "batch scripts" if example.step.step == BATCH else "tasks"
        who = f"{len(members)} {kind} of jobs {clip(_job_list(jobs, diagnosis), 24)}"
    elif example.step.step == BATCH:
        of_an_array = any(state.info.key.job not in jobs for state in diagnosis.steps)
        who = "batch script" + (f" of job {_job_list(jobs, diagnosis)}" if of_an_array else "")
    elif len(steps) > 1 and example.step.job == FILES_JOB:
        who = f"{len(members)} tasks of {len(steps)} files"
    elif len(steps) > 1:
        who = f"{len(members)} tasks of steps {clip(format_ranks(key.step for key in steps), 24)}"
    else:
        who = task_list([member.task for member in members])
        who += of_step if several_steps and (example.step.job != FILES_JOB or example.step.step > 0) else ""
    in_files = all(has_files_for_nodes(state) for state in diagnosis.steps if state.info.key in steps)
    text = f"{'*' if group.odd else ' '} {who}{node_list(group.nodes, in_files)}: {condition(group)}"
    if group.speaker is not None:
        speaker = diagnosis.members[group.speaker]
        of_its_step = f" of step {step_name(speaker.step, diagnosis)}" * (len(steps) > 1)
        text += f"; the lines are those of task {speaker.task}{of_its_step}"
    elif len(jobs) > 1 and group.lines and not group.failed_first:
        text += f"; the lines are those of {_job_list({example.step.job}, diagnosis)}"
    if not group.failed_first or example.step.step == BATCH:
        return text
    if len(members) == 1:
        return f"{text}, failed first"
    return (
        f"{text}; task {example.task}{of_step * (len(steps) > 1)} on {printable(example.node)} failed first"
    )


def _no_lines(group: Group, diagnosis: Diagnosis) -> str:
    member = diagnosis.members[group.example]
    unknown = any(
        each.info.key == member.step and each.may_have_written(member.task) for each in diagnosis.steps
    )
    return "(no line here is known to be its own)" if unknown else "(no output)"


def _stack_lines(stacks: list[list[str]], everywhere: Counter[tuple[str, ...]]) -> list[str]:
    """The rarest first."""
    distinct = Counter(tuple(stack) for stack in stacks if stack and not is_bystander(stack))
    order = sorted(
        distinct, key=lambda stack: (all(map(in_library, stack)), everywhere[stack], in_library(stack[0]))
    )
    lines = []
    for stack in order[:_STACKS]:
        own = [frame for frame in stack[1:] if not in_library(frame)] or list(stack[1:])
        innermost, *callers = map(short_frame, [stack[0], *own[: _FRAMES - 1]])
        lines.append(f"in {innermost}" + (f", {distinct[stack]} processes" if distinct[stack] > 1 else ""))
        lines += [f"  from {caller}" for caller in callers]
    if len(order) > _STACKS:
        lines.append(f"and {counted(len(order) - _STACKS, 'more stack')}: see --json")
    return lines
