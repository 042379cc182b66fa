"""In output without labels, srun says which tasks failed."""

import re

from msgspec.structs import replace

from stepwire.daemons.slurm.says.messages import OUT_OF_MEMORY, is_slurms_line
from stepwire.schemas.text import counted
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.causes.whose import whose, whose_signal
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.statements import Statement
from stepwire.srun.error_lines import recognize

_FAREWELL_LINES = 5
_SUMMARY = re.compile(r"stepwire: ranks? ([0-9]{1,9})\b.{0,200}? failed: exit code [0-9]+, after: (.*)")


def _line_above(told: Statement) -> str:
    """Unless that closes a banner, which is no task's word."""
    lines = told.transcript.lines_before(told.message.start, 1) if told.transcript else []
    return next((line.strip() for line in lines if any(map(str.isalpha, line)) and not recognize(line)), "")


def _in_our_summary(told: Statement, lines: list[str]) -> str:
    """Stepwire's srun ends with a verdict from the journal, which knows whose each line is."""
    summaries = filter(None, map(_SUMMARY.match, lines))
    return next((each[2] for each in summaries if int(each[1]) in told.message.tasks), "")


def find(facts: Facts) -> Findings:
    if not ((first := facts.mixed.first_failed_task) and (exit := first.message.exit)):
        return
    later = sum(len(each.message.tasks) for each in facts.mixed.unkilled_tasks if each is not first)
    evidence = [f"srun reports {counted(later, 'more failed task')}"] if later else []
    last = facts.mixed.failed_tasks[-1]
    after = last.transcript.text[last.message.start :].splitlines() if last.transcript else []
    others = [line for line in after if line.strip() and not line.startswith("stepwire: ")]
    if (count := sum(not is_slurms_line(line) for line in others)) > _FAREWELL_LINES:
        evidence.append(f"the log goes on for {count} lines: other ranks ran on, or the script got over it")
    passed_on = [fault for fault in facts.faults + facts.kills if not fault.error]
    before = [] if exit.signal else facts.mixed.errors_before(first)[-1:]
    if exit.signal:
        cause = OUT_OF_MEMORY if first.message.is_of_memory else f"signal {exit.signal} ({exit})"
        cause = f"{OUT_OF_MEMORY}, {cause}" if facts.out_of_memory and cause != OUT_OF_MEMORY else cause
        starved = bool(first.message.is_of_memory or facts.out_of_memory)
        party, advice = whose_signal(exit.signal, out_of_memory=starved)
    else:
        said = before[0].text if before else _in_our_summary(first, after)
        if not said and (said := _line_above(first)):
            evidence.insert(0, "the lines have no labels, so that one may be another rank's")
        cause = f"exit code {exit.code}" + f", after: {said}" * bool(said)
        party, advice = whose(said, "code" if before else "unknown")
    words = f"died of {cause}" if exit.signal else f"failed: {cause}"
    found = Finding("killed" if exit.signal else "error", first.ranks(), words, cause, evidence, basis=first)
    yield replace(
        found, record=before[0].record if before else (), explains=passed_on, fault=party, advice=advice
    )
