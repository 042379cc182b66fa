"""A rank has failed of an error that it reported, or with an exit code."""

import re

from msgspec.structs import replace

from stepwire.schemas.progress import step_in
from stepwire.schemas.text import age_text
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.causes.whose import whose
from stepwire.srun.diagnosis.read import stacks
from stepwire.srun.diagnosis.read.errors import Error
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.faults import Fault, among_launchers_lines
from stepwire.srun.diagnosis.read.ranks import Rank
from stepwire.srun.diagnosis.read.timeline import SECOND_NS
from stepwire.srun.diagnosis.read.whereabouts import activity, samples
from stepwire.srun.error_lines import Meaning, Trait

_LIBRARY = re.compile(r'-packages/|/lib(64)?/python|^File "<')
_NOT_FINITE = re.compile(r"(?i)\b(nan|inf)\b")


def of_error(facts: Facts, fault: Fault, error: Error) -> Finding:
    cause = _reason_for_abort(fault.rank, error) if error.is_footer else error.text
    cause = cause.removeprefix("stepwire: error: ")  # of a program that cannot be run: the fault is not ours
    if Trait.OF_NCCL in error.traits:  # only the first line of a message from C++ has a rank's label
        reasons = (each.text for rank in facts.ranks if rank.is_aside for each in rank.errors)
        cause += next((f". {each}" for each in reasons if each.startswith("Last error: ")), "")
    frames = [line.strip() for line in error.record[:-1] if line.lstrip().startswith('File "')]
    own = [line for line in frames if not _LIBRARY.search(line)] or frames
    evidence = [f"raised at {line}" for line in own[-1:]]
    later = [
        each
        for each in fault.rank.errors
        if each.is_wrapper and each is not error and each.time_ns >= error.time_ns
    ]
    evidence += [f"then: {each.text}" for each in later[-1:]]
    party, advice = whose(cause, "unknown" if error.is_wrapper else "code")
    found = Finding(
        "error", facts.mixed.authors(fault), f"failed: {cause}", cause, evidence, fault.time_ns, error.record
    )
    is_vague = not error.certain and facts.case.gave_remarks  # the ranks' own lines may say more
    return replace(found, basis=fault, fault=party, advice=advice, is_vague=is_vague)


def _reason_for_abort(rank: Rank, error: Error) -> str:
    """What it said last before the library's banner, on either stream."""
    other = [each for each in rank.transcripts if each is not error.transcript]
    fresh = [each.since(error.time_ns - SECOND_NS) for each in other]
    said = error.record[:-1] or [line for each in fresh for line in each.lines_before(each.size, 1)]
    return ": ".join([error.text.strip("|. "), *map(str.strip, said[-1:])])


def _of_exit(fault: Fault, told: Error | None) -> Finding:
    rank = fault.rank
    last = (_reason_for_abort(rank, told) if told.is_footer else told.text) if told else rank.last_line
    said = f", after: {last}" if last else ", without a word" * (not rank.unheard)
    end = "an abort" if rank.signal else f"exit code {rank.exit and rank.exit.code}"
    cause = last if told and told.certain and rank.signal else f"{end}{said}"
    only_counts = step_in(last) and not (told or _NOT_FINITE.search(last))
    party, advice = whose(last, "code" if last and not only_counts else "unknown")
    return Finding(
        "error", [rank], f"failed: {cause}", cause, (), fault.time_ns, basis=fault, fault=party, advice=advice
    )


def find(facts: Facts) -> Findings:
    handled = [each for each in facts.faults if each.outlived and each.error and each.error.caught]
    explains = facts.overruled(handled)
    for fault in facts.faults:
        told = among_launchers_lines(fault, facts.ranks)
        if fault.error and not fault.is_signal:
            yield replace(of_error(facts, fault, fault.error), explains=() if fault.outlived else explains)
        elif not fault.is_bare_signal(told):
            yield replace(_of_exit(fault, told), explains=explains)


def without_exit(facts: Facts) -> Findings:
    """A process whose main thread has died stays for as long as another thread or a child does."""
    if not ((look := facts.look) and look.stalled):
        return
    for rank in look.running:
        error = look.errors.get(rank)
        lives = any(stacks.is_in_program(stack) for stack in samples(rank)[-1:])
        if (
            error
            and error.is_fatal
            and error.meaning == Meaning.ERROR
            and not lives
            and (samples(rank) or not error.lines_after and activity(rank) != "computing")
        ):
            found = of_error(facts, Fault(rank, error.time_ns, error), error)
            yield replace(
                found,
                evidence=[*found.evidence, f"it has not exited for {age_text(look.waited_seconds)}"],
                basis=look,
            )


def own_timeout(facts: Facts) -> Findings:
    """A timeout or a closed connection that few ranks report is not about their peers."""
    if (complaints := facts.complaints) and not complaints.shared and complaints.alike[0].gave_up:
        first = complaints.first
        found = of_error(facts, Fault(complaints.alike[0], first.time_ns, first), first)
        yield replace(found, guilty=complaints.alike if complaints.alike[1:] else found.guilty, basis=first)
