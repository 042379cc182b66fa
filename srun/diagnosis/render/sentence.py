"""The verdict: who, where and what in one sentence, and the evidence below it."""

import re
import time
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import UNKNOWN
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.text import age_text, clip, printable
from stepwire.srun.diagnosis.causes.finding import Finding, others
from stepwire.srun.diagnosis.choose import Choice
from stepwire.srun.diagnosis.decide import Decision
from stepwire.srun.diagnosis.read.errors import Error
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.faults import Fault
from stepwire.srun.diagnosis.render.groups import job_list, node_list
from stepwire.srun.diagnosis.verdict import Verdict
from stepwire.srun.error_lines import Meaning
from stepwire.srun.logfiles.catalog import has_files_for_nodes

_NODE = re.compile(r"[A-Za-z][\w.,\[\]-]*", re.ASCII)
_SUFFIX = re.compile(r"(-(ib|hsn|eth|opa)\d*)?(\..*)?$")
_FATES = {
    Meaning.TIMED_OUT: "timed out",
    Meaning.LOST_PEER: "lost a peer",
    Meaning.DISAGREED: "found that the collectives differ",
    Meaning.TERMINATED: "had to stop",
    "running": "ran on",
    "lost": "left no exit status",
}


def _clock(time_ns: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(time_ns / 1e9))


def _fates(facts: Facts, finding: Finding) -> list[str]:
    fates: Counter[str] = Counter()
    rest = [rank for rank in facts.ranks if rank.number is not None and not rank.is_script]
    rest = [rank for rank in rest if rank not in finding.guilty]
    for rank in rest:
        if rank in facts.errors and facts.errors[rank].consequence:
            fates[_FATES[facts.errors[rank].meaning]] += 1
        else:
            fates[_FATES.get(Meaning.TERMINATED if rank.was_signalled else rank.state, rank.state)] += 1
    if len(fates) == 1:
        return [f"{others(rest)} {next(iter(fates))}"]
    told = ", ".join(f"{count} {fate}" for fate, count in fates.most_common())
    return [f"of {others(rest)}, {told}"] if rest else []


def _evidence(step: Decision, finding: Finding) -> list[str]:
    facts, case, lines = step.facts, step.facts.case, list(finding.evidence)
    if finding.guilty and isinstance(finding.basis, Fault | Error):
        lines += _fates(facts, finding)
    if any(rank.number == rank.task in case.local_ranks for rank in finding.guilty):
        lines.append("that is its local rank: the log does not say on which node")
    if finding.kind in ("hang", "ended", "healthy", "unknown") and not facts.completed:
        timed = facts.timeline.timed and not (facts.outcome and facts.outcome.state == UNKNOWN)
        unfinished = [rank for rank in facts.ranks if rank.state != "completed"]
        for time_ns, last in facts.timeline.last_step(unfinished):
            lines.append(f"the last progress was {last}{f', at {_clock(time_ns)}' * timed}")
    if case.then and case.saved and finding.basis is facts.look:
        quiet = age_text(case.saved.quiet_seconds)
        who = "`why` saw this" if case.saved.asked else "the watchdog saved this"
        lines.append(f"{who} at {_clock(case.saved.time_ns)}, after {quiet} without progress")
    return [
        *lines,
        *(each for each in step.remarks if not (finding.kind == "error" and finding.cause in each)),
    ]


def _lacks_python_frame(step: Decision, finding: Finding) -> bool:
    texts = [each.text for rank in step.facts.ranks for each in rank.transcripts]
    programs = [each.series.program for each in step.facts.case.usage.members]
    is_python = any(each.startswith("python") for each in programs) or any(
        '.py", line ' in each for each in texts
    )
    return is_python and not any("Fatal Python error" in each for each in texts)


def _advice(step: Decision, finding: Finding, nodes: Sequence[str], ranks: Sequence[int]) -> list[str]:
    job, key = step.facts.case.job, step.state.info.key
    on_slurm = job.kind != "file"
    advice = [each.format(job=job.display_id) for each in finding.advice if on_slurm or "{job}" not in each]
    # A log may say anything, and Slurm knows a node by its short name.
    names = [name if name in job.nodes else _SUFFIX.sub("", name) for name in nodes if _NODE.fullmatch(name)]
    if finding.fault == "node" and names and not has_files_for_nodes(step.state):
        advice.insert(0, f"--exclude={','.join(names)}")
    if finding.kind == "killed" and finding.fault == "code" and _lacks_python_frame(step, finding):
        advice.append("export PYTHONFAULTHANDLER=1")
    silent = {rank.number for rank in finding.guilty if not step.state.may_have_written(rank.task)}
    ranks = [rank for rank in ranks if rank not in silent]
    if ranks and on_slurm and step.facts.case.has_all_ranks and finding.kind != "straggler":
        advice.append(f"stepwire logs {job.display_id}.{key.step_name} --rank {ranks[0]} --tail 50")
    return advice


def verdict_on(step: Decision, finding: Finding, where: str = "", alone: bool = True) -> Verdict:
    """`where` names the step or job if there are several. A script is a rank only if it is `alone`."""
    state, true_numbers = step.state, step.facts.case.has_true_numbers or bool(step.facts.case.probes)
    named = [rank for rank in finding.guilty if rank.number is not None]
    named = [rank for rank in named if true_numbers or rank.number != rank.task]
    script = state.info.key.step == BATCH and all(rank.is_script for rank in named)
    numbers = sorted({rank.number for rank in named if rank.number is not None})
    nodes = sorted({printable(rank.node) for rank in named or finding.guilty} - {""}, key=natural_key)
    summary = f"{where}: {finding.words}" if where else finding.words
    if finding.guilty:
        if script:
            who = "the batch script"
        elif numbers:
            who = f"rank{'s' * (len(numbers) > 1)} {clip(format_ranks(numbers), 32)}"
        elif state.info.mixed:
            who, nodes = "a task", []
        else:
            who = f"the workers of task {clip(format_ranks(rank.task for rank in finding.guilty), 32)}"
        place = node_list(nodes, has_files_for_nodes(state))
        summary = f"{who}{f' of {where}' if where else ''}{place} {finding.words}"
    return Verdict(
        kind=finding.kind,
        summary=summary,
        ranks=[] if script and not alone else numbers,
        nodes=nodes or list(finding.nodes),
        cause=finding.cause,
        evidence=_evidence(step, finding),
        step=str(state.info.key),
        fault=finding.fault,
        advice=_advice(step, finding, nodes or finding.nodes, [] if script else numbers),
    )


def _where(choice: Choice, steps: Sequence[Decision]) -> str:
    state = choice.decisive[0].state
    key = state.info.key
    if len(choice.by_job) > 1:
        names = [each.facts.case.job.display_id for each in choice.decisive]
        return f"job{'s' * (len(names) > 1)} {clip(job_list(names), 32)}"
    if len(choice.decisive) > 1:
        return f"steps {clip(format_ranks(each.state.info.key.step for each in choice.decisive), 24)}"
    if choice.decisive[0].facts.case.job.kind == "file":
        return state.info.name if key.step > 0 else ""  # one of several files
    return (
        f"step {key}"
        if key.step != BATCH and sum(each.state.info.key.step != BATCH for each in steps) > 1
        else ""
    )


def verdict_of(choice: Choice, steps: Sequence[Decision]) -> Verdict:
    step = choice.decisive[0]
    job = step.facts.case.job
    if choice.is_general:
        where = f"the last to write was step {step.state.info.key}" * bool(step.facts.timeline.last_ns)
        verdict = verdict_on(step, choice.finding, where)
        how = "all are at work" if verdict.kind == "healthy" else "none stands out"
        summary = f"the job has {len(choice.running)} running steps, and {how}"
        return replace(verdict, summary=summary, evidence=[verdict.summary, *verdict.evidence])
    # In a file, lines without a label may be any rank's.
    alone = sum(each.state.info.key.job == job.id for each in steps) == 1 and job.kind != "file"
    verdict = verdict_on(step, choice.finding, _where(choice, steps), alone)
    unlike = (each for each in choice.decisive if each.finding.cause != choice.finding.cause)
    if len(choice.by_job) > 1 and (other := next(unlike, None)):
        whose = f"that is what job {job.display_id} has; job {other.facts.case.job.display_id} has"
        return replace(verdict, evidence=[f"{whose}: {other.finding.cause}", *verdict.evidence])
    return verdict
