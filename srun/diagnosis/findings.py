"""Examining steps: their journals, and the processes of those that still run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.net.client import new_token
from stepwire.schemas import limits
from stepwire.schemas.errors import NotFound, StepwireError, Unreachable
from stepwire.schemas.hostlist import compress, natural_key
from stepwire.schemas.ids import BATCH, STDERR, STDOUT, StepKey, task_stream
from stepwire.schemas.jobs import Job
from stepwire.schemas.messages import Probe, ProbeReport
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.backends.base import Backend
from stepwire.srun.diagnosis.arrays import ArrayFindings, group_members
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.divergence import traced_back
from stepwire.srun.diagnosis.groups import Group, group_tasks
from stepwire.srun.diagnosis.hindsight import earlier_hangs, fall_of_rate, with_evidence, with_standing_hang
from stepwire.srun.diagnosis.judging import NO_PROGRESS, choose, judge_step, urgency, verdict_on
from stepwire.srun.diagnosis.last_words import read_last_words, read_transcripts
from stepwire.srun.diagnosis.left_behind import find_left_behind
from stepwire.srun.diagnosis.likeness import form_of
from stepwire.srun.diagnosis.log_verdicts import with_pointer, with_true_numbers, with_unseen_ranks
from stepwire.srun.diagnosis.outside_causes import ended_with_its_job, with_slurms_cause
from stepwire.srun.diagnosis.quotes import telling_lines
from stepwire.srun.diagnosis.ranks import Rank, ranks_of, with_remarks
from stepwire.srun.diagnosis.slurms_lines import NODE_FAILURE, with_slurms_word
from stepwire.srun.diagnosis.unlabelled import with_sruns_word
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.diagnosis.without_journal import first_error, look_without_journal
from stepwire.srun.diagnosis.wording import clip, job_list
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.logfiles.labels import LabelReader
from stepwire.srun.reading.arrays import overall
from stepwire.srun.reading.missing import missing_notes, own_files
from stepwire.srun.reading.targets import Target

_PROBES_AT_ONCE = 16
_ASKED_PATIENCE_SECONDS = 6.0
"""For a collector that gives no sign of life, as when its node has crashed."""
_COMPLETED_STEPS = 16
_STEPS = 512
_NOTED_KINDS = ("mixed", "unheard", "hidden")
_WRITERS_WITH_A_RATE = 256
"""Of more, too little of each could be read in the time that a verdict may take."""


class Member(Struct, frozen=True):
    step: StepKey
    task: int
    node: str
    pid: int | None


class Findings(Struct, kw_only=True):
    verdict: Verdict
    steps: list[StepState]
    members: list[Member]
    """The tasks of all steps in one row. Groups name tasks by their index here."""
    groups: list[Group]
    ranks: list[Rank]
    """Of the step that the verdict is about."""
    notes: list[str]
    """What could not be found out."""
    job_names: dict[int, str] = {}
    """As squeue shows them: an array's tasks go by 7_3."""
    array: ArrayFindings | None = None


class _Examined(Struct):
    state: StepState
    lines: dict[int, list[str]]
    probes: list[TaskProbe]
    blame: Blame
    ranks: list[Rank]
    now_ns: int
    """By the clock of its journal."""


Probes = Mapping[StepKey, Sequence[TaskProbe]]


def diagnose(target: Target, *, stacks: bool | None = None, asked: bool = True) -> tuple[Job, Findings]:
    """What `why` says of a target. Running tasks are probed; by default with stacks, if the key allows.

    Unless the user has `asked` for it, the look pauses nothing and starts no step.
    """
    saved, notes = look_without_journal(target, visit=asked and stacks is not False)
    keys = target.steps()
    for other in target.jobs(known=[target.job.id]):
        keys += replace(
            target, job=other, attempt=target.attempt if target.one_attempt else other.attempt
        ).steps()
    # Why a job waits is not stored: only its scheduler knows.
    job = target.current() if target.job.state == "PENDING" else target.job
    if target.one_attempt and target.attempt < job.attempt:
        job = replace(job, state="REQUEUED", reason="")
    backend = None if notes or saved else target.backend
    stacks = stacks if backend else None
    findings = examine(target.catalog, keys, backend=backend, stacks=stacks, asked=asked, saved=saved)
    findings.notes[:0] = first_error(target, findings.verdict.lines) + notes
    if missing := missing_notes(target):
        findings = _despite_missing_steps(target, findings, missing)
    if target.whole_array and len(members := target.members()) > 1:
        job, findings.array = overall(members), group_members(members, partial(_cause, target.catalog, keys))
    return job, findings


def _despite_missing_steps(target: Target, findings: Findings, notes: list[str]) -> Findings:
    """What went wrong may have been in one of them, and the job's own file may still tell."""
    verdict = findings.verdict
    if files := own_files(target):
        if not findings.steps:
            findings = diagnose(files)[1]
            return replace(findings, notes=notes + findings.notes)
        notes = notes + first_error(files, verdict.lines)
    if not findings.steps:
        verdict = replace(verdict, summary=notes[0])
    elif verdict.kind in ("ended", "healthy", "unknown"):
        verdict = replace(verdict, summary=f"of the steps that have a journal: {verdict.summary}")
    return replace(findings, verdict=verdict, notes=notes + findings.notes)


def _cause(catalog: Catalog, keys: Sequence[StepKey], member: Job) -> str:
    verdict = examine(catalog, [key for key in keys if key.job == member.id]).verdict
    return verdict.cause if verdict.kind != "unknown" else ""


def examine(
    catalog: Catalog,
    keys: Sequence[StepKey],
    *,
    backend: Backend | None = None,
    stacks: bool | None = None,
    asked: bool = False,
    saved: Probes | None = None,
) -> Findings:
    """Without a back end to ask, it judges by the journals, and by probes that were `saved` earlier.

    Tasks are compared across the steps, since a job may start one step for each node.
    """
    states = _worth_examining([catalog.state(key) for key in keys])
    jobs = {job: catalog.job(job) for job in {state.info.key.job for state in states}}
    running = [
        each.info.key for each in states if not ended_with_its_job(jobs[each.info.key.job], each).outcome
    ]
    answers = probe_steps(backend, running, stacks=stacks, asked=asked) if backend else {}
    steps, notes = [], []
    if len(states) < len(keys):
        notes.append(f"{len(keys) - len(states)} earlier steps are left out: name one as JOB.STEP")
    for key in (state.info.key for state in states):
        answer = answers.get(key, "")
        probes = list((saved or {}).get(key, ()) if isinstance(answer, str) else answer)
        steps.append(step := _examine_step(jobs[key.job], catalog, key, probes))
        notes += [printable(each.text) for each in step.state.notices if each.kind in _NOTED_KINDS]
        if key in answers and not step.state.outcome:
            notes += [answer] if isinstance(answer, str) else _probe_notes(step.state, answer)
    notes[:0] = [printable(each.stack_error) for step in steps for each in step.probes if each.stack_error]
    if stacks and not any(probe.stacks or probe.stack_error for step in steps for probe in step.probes):
        notes.append("no stacks: no task is running a Python process or a program of its own")
    verdict, decisive = _verdict(jobs, steps)
    for state in (step.state for step in decisive[:1]):
        key = state.info.key
        if sum(map(state.has_written, state.tasks)) <= _WRITERS_WITH_A_RATE:
            verdict = replace(verdict, evidence=verdict.evidence + fall_of_rate(catalog.reader(key)))
        notes += earlier_hangs(catalog, key)
    members: list[Member] = []
    # The script is unlike any task, and would always be the odd one out.
    groups = _group([step for step in steps if step.state.info.key.step != BATCH], members, decisive)
    groups += _group([step for step in steps if step.state.info.key.step == BATCH], members, decisive)
    return Findings(
        verdict=verdict,
        job_names={job.id: job.display_id for job in jobs.values()},
        steps=[step.state for step in steps],
        members=members,
        groups=groups,
        ranks=[rank for step in decisive[:1] for rank in step.ranks if rank.number is not None],
        notes=[*dict.fromkeys(notes)],
    )


def _examine_step(job: Job, catalog: Catalog, key: StepKey, probes: list[TaskProbe]) -> _Examined:
    reader = catalog.reader(key)
    lines = read_last_words(reader)[1]
    state, end = reader.state_at()
    state = ended_with_its_job(job, state)
    ranks = ranks_of(state, read_transcripts(reader, state, end), probes)
    if files := files_of(catalog, key.job):
        ranks = _in_log_file(catalog, key, ranks, files.labels_of(key))
    now_ns = state.outcome.ended_ns if state.outcome else catalog.now_ns(key)
    blame = judge_step(job, state, ranks, now_ns)
    if files and catalog.steps(key.job) == [replace(key, step=BATCH)]:
        blame = with_sruns_word(ranks, blame)
    if files and state.outcome and job.state != "COMPLETED":
        blame = with_pointer(ranks, with_slurms_word(ranks, with_unseen_ranks(ranks, blame)))
    if not files:
        blame = with_slurms_cause(job, catalog, state, ranks, blame)
    if blame.kind == "diverged":
        blame = traced_back(reader, end, ranks) or blame
    blame = with_standing_hang(state, ranks, blame, now_ns)
    blame, probes = with_evidence(job, reader, state, blame) or (blame, probes)
    lines |= telling_lines(ranks, blame)
    if state.info.mixed:  # only a task that has the blame alone is known to have written them
        own = {rank.task for rank in blame.guilty if rank.node and rank.transcripts}
        lines = {task: said if task in own else [] for task, said in lines.items()}
    if files and not probes:
        blame = with_true_numbers(ranks, blame, files.labels_of(key), unlabelled=key.step == BATCH)
    seen = {(task.task, each.rank): each for task in probes for each in task.workers or [task]}
    for rank in ranks:  # of a step that has ended, from the evidence
        rank.probe = rank.probe or seen.get((rank.task, rank.number)) or seen.get((rank.task, None))
    return _Examined(state, lines, probes, blame, ranks, now_ns)


def _in_log_file(catalog: Catalog, key: StepKey, ranks: list[Rank], labels: LabelReader) -> list[Rank]:
    """There, what launchers say of the ranks is in the batch step, and the ranks' own lines are not."""
    keys, script = catalog.steps(key.job), StepKey(key.job, BATCH, key.attempt)
    if script not in keys or len(keys) == 1:
        return ranks
    if key == script:
        return [rank for rank in ranks if rank.transcripts]
    reader = catalog.reader(script)
    return with_remarks(
        ranks, list(read_transcripts(reader, *reader.state_at()).values()), labels.local_ranks
    )


def _verdict(jobs: Mapping[int, Job], steps: Sequence[_Examined]) -> tuple[Verdict, list[_Examined]]:
    """With the steps that it rests on: one, or in an array one of each job that has the same trouble."""
    if not steps:
        return Verdict(kind="unknown", summary="nothing has run yet"), []
    by_job: dict[int, list[_Examined]] = defaultdict(list)
    for step in steps:
        by_job[step.state.info.key.job].append(step)
    chosen = [
        own[choose(jobs[job], [(each.state, each.blame) for each in own])]
        for job, own in sorted(by_job.items())
    ]
    first = min(chosen, key=lambda step: urgency(step.blame))
    undecided = first.blame.kind == "unknown" or first.blame.cause == NO_PROGRESS
    if undecided and len(jobs) == 1 and (found := _left_behind(steps)):
        return found
    key, cause = first.state.info.key, form_of(first.blame.cause)
    alike = [
        step for step in chosen if (step.blame.kind, form_of(step.blame.cause)) == (first.blame.kind, cause)
    ]
    where = (
        f"step {key}"
        if sum(each.state.info.key.step != BATCH for each in steps) > 1 and key.step != BATCH
        else ""
    )
    if jobs[key.job].kind == "file":
        where = first.state.info.name if key.step > 0 else ""  # one of several files
    if len(jobs) > 1:
        names = [jobs[step.state.info.key.job].display_id for step in alike]
        where = f"job{'s' * (len(names) > 1)} {clip(job_list(names), 32)}"
    running = [each for each in steps if each.state.info.key.step != BATCH and not each.state.outcome]
    if len(jobs) == 1 and len(running) > 1 and first.blame.kind in ("unknown", "healthy"):
        if all(each.blame.kind == first.blame.kind and not each.blame.cause for each in running):
            return _of_all(running)
    # In a file, lines without a label may be any rank's.
    alone = len(by_job[key.job]) == 1 and jobs[key.job].kind != "file"
    return verdict_on(first.state, first.blame, where, alone), alike


def _of_all(running: Sequence[_Examined]) -> tuple[Verdict, list[_Examined]]:
    """None of these steps stands out, so the headline is about the job."""
    newest = max(running, key=lambda step: max((rank.heard_ns for rank in step.ranks), default=0))
    where = (
        f"the last to write was step {newest.state.info.key}"
        if any(rank.heard_ns for rank in newest.ranks)
        else ""
    )
    verdict = verdict_on(newest.state, newest.blame, where, alone=False)
    how = "all are at work" if verdict.kind == "healthy" else "none stands out"
    summary = f"the job has {len(running)} running steps, and {how}"
    return replace(verdict, summary=summary, evidence=[verdict.summary, *verdict.evidence]), [newest]


def _left_behind(steps: Sequence[_Examined]) -> tuple[Verdict, list[_Examined]] | None:
    """Compares the ranks of all running steps as those of one."""
    running = [step for step in steps if step.state.info.key.step != BATCH and not step.state.outcome]
    now_ns = max((step.now_ns for step in running), default=0)
    blame = find_left_behind([rank for step in running for rank in step.ranks], now_ns)
    if blame is None:
        return None
    stuck = [step for step in running if not set(blame.guilty).isdisjoint(step.ranks)]
    for step in stuck:
        step.blame = replace(blame, guilty=[rank for rank in blame.guilty if rank in step.ranks])
    key, numbers = stuck[0].state.info.key, format_ranks(step.state.info.key.step for step in stuck)
    where = f"steps {clip(numbers, 24)}" if len(stuck) > 1 else f"step {key}" if len(running) > 1 else ""
    return verdict_on(stuck[0].state, blame, where, alone=False), stuck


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


def probe_steps(
    backend: Backend, keys: Sequence[StepKey], *, stacks: bool | None, asked: bool
) -> dict[StepKey, list[TaskProbe] | str]:
    """For each step, what its tasks do, or why that is not known."""
    with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
        return dict(zip(keys, pool.map(partial(_probe, backend, stacks, asked), keys), strict=True))


def _probe(backend: Backend, stacks: bool | None, asked: bool, key: StepKey) -> list[TaskProbe] | str:
    try:
        with backend.client(key) as client:
            probe = Probe(key, new_token(), stacks is not False, asked)
            seconds = _ASKED_PATIENCE_SECONDS if asked else limits.REQUEST_SECONDS
            return client.call(probe, ProbeReport, patience_seconds=seconds).tasks
    except NotFound:
        return []  # it has just ended
    except StepwireError as error:
        if stacks is None and not isinstance(error, Unreachable):  # a viewer's key may not read stacks
            return _probe(backend, False, asked, key)
        return f"the tasks' processes were not examined: {printable(str(error))}"


def _probe_notes(state: StepState, probes: list[TaskProbe]) -> list[str]:
    if any(each.kind == "hidden" for each in state.notices):
        return []
    answered = {probe.task for probe in probes}
    mute = {
        source.node
        for task, known in state.tasks.items()
        if task not in answered and not known.exit and not state.outcome
        if (source := state.sources[known.source]).open and source.joined_ns
    }
    names = printable(compress(sorted(mute, key=natural_key))) if mute else ""
    return [f"no answer from {names}: it may be down"] if mute else []


def _group(steps: list[_Examined], members: list[Member], decisive: list[_Examined]) -> list[Group]:
    """Groups the tasks as if they were one step's, and adds them to `members`."""
    if not steps:
        return []
    joint, lines, probes = StepState(steps[0].state.info, []), {}, []
    blamed, involved = set(), set()
    for step in steps:
        decides = any(step is each for each in decisive)
        guilty = {rank.task for rank in step.blame.guilty if decides}
        state, probed = step.state, {probe.task: probe for probe in step.probes}
        for task, known in sorted(state.tasks.items()):
            index = len(members)
            pid = probed[task].pid if task in probed else None
            members.append(Member(state.info.key, task, state.node_of_task(task), pid))
            joint.tasks[index] = replace(known, source=len(joint.sources) + known.source)
            lines[index] = step.lines.get(task, [])
            blamed.update([index] if task in guilty else [])
            involved.update([index] if guilty else [])
            if task in probed:
                probes.append(replace(probed[task], task=index))
            for channel in (STDOUT, STDERR):
                if stream := state.streams.get(task_stream(task, channel)):
                    joint.streams[task_stream(index, channel)] = stream
        joint.sources += [
            replace(each, lost=state.outcome.state) if state.outcome else each for each in state.sources
        ]
    groups = group_tasks(joint, lines, probes, max(step.now_ns for step in steps), blamed)
    if any(step.blame.cause == NODE_FAILURE for step in decisive):
        groups = [replace(group, failed_first=False) for group in groups]
    return [replace(group, victim=group.victim and involved.issuperset(group.tasks)) for group in groups]
