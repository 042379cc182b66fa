"""Findings as one screen of text, and as data."""

from collections import Counter
from typing import Any

import msgspec

from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import Job
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import printable
from stepwire.srun.diagnosis.findings import Findings
from stepwire.srun.diagnosis.groups import Group, with_victims_as_one
from stepwire.srun.diagnosis.stacks import in_library, is_bystander, short_frame
from stepwire.srun.diagnosis.wording import clip, condition, counted, foremost, job_list, node_list, task_list
from stepwire.srun.logfiles.catalog import FILES_JOB, has_files_for_nodes

_NOTES = 3
_STACKS = 2
_FRAMES = 4


def screen(job: Job, findings: Findings, rows: int, columns: int) -> list[str]:
    """At most `rows` lines. What tasks said is cut to `columns`."""
    head = [clip(line, columns * 2) for line in findings.verdict.lines] if findings.steps else []
    head.append(_title(job, findings))
    head += findings.array.lines(columns) if findings.array else []
    groups = with_victims_as_one(findings.groups)
    everywhere = Counter(
        tuple(stack) for group in findings.groups for stack in group.stacks * len(group.tasks)
    )
    head += [f"reason: {reason}" for reason in _reasons(job, findings)[:_NOTES]]
    head += [f"note: {note}" for note in findings.notes[:_NOTES]]
    for count in range(min(len(groups), rows), -1, -1):
        shown = foremost(groups, count)
        lines = list(head)
        for group in shown:
            lines.append(headline_of(group, findings))
            detailed = group is shown[0] or group.failed_first
            details = [f"| {line}" for line in (group.lines if detailed else group.lines[-1:])]
            lines += [clip(f"    {line}", columns) for line in details or [_no_lines(group, findings)]]
            lines += [clip(f"    {line}", columns) for line in _stack_lines(group.stacks, everywhere)]
        if hidden := len(groups) - count:
            tasks = len(findings.members) - sum(len(group.tasks) for group in shown)
            lines.append(f"  and {counted(tasks, 'more task')} in {counted(hidden, 'group')}: see --json")
        if len(lines) <= rows:
            break
    return lines


def as_data(job: Job, findings: Findings) -> dict[str, Any]:
    def member(index: int) -> dict[str, Any]:
        found = findings.members[index]
        return {"step": str(found.step), "task": found.task, "node": found.node, "pid": found.pid}

    return {
        "job": findings.array.id if findings.array else job.id,
        "array": msgspec.to_builtins(findings.array),
        "state": job.state,
        "verdict": msgspec.to_builtins(findings.verdict),
        "steps": [
            {
                "id": str(state.info.key),
                "name": printable(state.info.name),
                "state": state.outcome.state if state.outcome else "RUNNING",
                "task_count": state.info.task_count,
            }
            for state in findings.steps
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
            for group in findings.groups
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
            for rank in findings.ranks
        ],
        "reasons": _reasons(job, findings),
        "notes": findings.notes,
    }


def _title(job: Job, findings: Findings) -> str:
    if findings.array:
        count = sum(group.count for group in findings.array.groups)
        return f"array {findings.array.id} ({clip(printable(job.name), 30)}): {count} jobs, {job.state}"
    if job.kind == "file":
        return f"{printable(job.name)}: {counted(len(findings.members), 'writer')}"
    if len(findings.steps) == 1:
        info, outcome = findings.steps[0].info, findings.steps[0].outcome
        what, name, state = f"step {info.key}", info.name, outcome.state if outcome else "RUNNING"
    else:
        what, name, state = f"job {job.display_id}", job.name, job.state
        state += f", {len(findings.steps)} steps" if findings.steps else ""
    tally: Counter[str] = Counter()
    for group in findings.groups:
        tally[group.state] += len(group.tasks)
    tasks = ", ".join(f"{count} {how}" for how, count in tally.items())
    return f"{what} ({clip(printable(name), 30)}): {state}" + (f"; tasks: {tasks}" if tasks else "")


def _reasons(job: Job, findings: Findings) -> list[str]:
    reasons = [job.reason] if not findings.array else []
    for state in findings.steps:
        reasons += [f"lost node {each.node}: {each.lost}" for each in state.sources if each.lost]
        reasons += [state.outcome.reason] if state.outcome else []
    return [printable(reason) for reason in dict.fromkeys(reasons) if reason not in ("", "NonZeroExitCode")]


def _job_list(jobs: set[int], findings: Findings) -> str:
    return job_list([findings.job_names.get(job, str(job)) for job in sorted(jobs)])


def headline_of(group: Group, findings: Findings) -> str:
    members = [findings.members[index] for index in group.tasks]
    steps = {member.step for member in members}
    several_steps = len(findings.steps) > 1
    example = findings.members[group.example]
    jobs = {step.job for step in steps}
    if len(jobs) > 1:
        kind = "batch scripts" if example.step.step == BATCH else "tasks"
        who = f"{len(members)} {kind} of jobs {clip(_job_list(jobs, findings), 24)}"
    elif example.step.step == BATCH:
        of_an_array = any(state.info.key.job not in jobs for state in findings.steps)
        who = "batch script" + (f" of job {_job_list(jobs, findings)}" if of_an_array else "")
    elif len(steps) > 1:
        who = f"{len(members)} tasks of steps {clip(format_ranks(key.step for key in steps), 24)}"
    else:
        who = task_list([member.task for member in members])
        who += f" of step {example.step}" if several_steps and example.step.job != FILES_JOB else ""
    in_files = all(has_files_for_nodes(state) for state in findings.steps if state.info.key in steps)
    text = f"{'*' if group.odd else ' '} {who}{node_list(group.nodes, in_files)}: {condition(group)}"
    if not group.failed_first or example.step.step == BATCH:
        return text
    if len(members) == 1:
        return f"{text}, failed first"
    step = f" of step {example.step}" if len(steps) > 1 else ""
    return f"{text}; task {example.task}{step} on {printable(example.node)} failed first"


def _no_lines(group: Group, findings: Findings) -> str:
    member = findings.members[group.example]
    unknown = any(
        each.info.key == member.step and each.may_have_written(member.task) for each in findings.steps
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
