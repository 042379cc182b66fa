"""The one table of precedence, and the decision on a step."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas.steps import StepState
from stepwire.srun.diagnosis.causes import (
    closing,
    collectives,
    crashed_child,
    deadlock,
    diverged,
    ended,
    failed_task,
    fatal_signal,
    flight_recorder,
    healthy,
    left_early,
    locks,
    nccl_warning,
    no_cause,
    node_failure,
    not_started,
    out_of_memory,
    own_error,
    quiet_abort,
    ras,
    resources,
    slow_rank,
    standstill,
    straggler,
    stuck,
    survived,
    timeout,
)
from stepwire.srun.diagnosis.causes.finding import Finding, Findings
from stepwire.srun.diagnosis.read.facts import Facts
from stepwire.srun.diagnosis.read.faults import TOGETHER_NS, Fault
from stepwire.srun.diagnosis.read.forms import form_of

Row = Sequence[Callable[[Facts], Findings]]

PRECEDENCE: Sequence[Row] = (
    [node_failure.find],
    [left_early.says_mpi],
    [own_error.find, fatal_signal.find],
    [not_started.container],
    [nccl_warning.find],
    [quiet_abort.after_an_error],
    [quiet_abort.after_other_words],
    [fatal_signal.of_most],
    # Ranks that run, or that the watchdog saw before the end.
    [own_error.without_exit],
    [stuck.held],
    [locks.find],
    [left_early.while_others_wait],
    [ras.find],
    [stuck.find, deadlock.wrong_call, stuck.without_stacks],
    # Every error points at another rank.
    [left_early.say_peers],
    [fatal_signal.of_lost_peer],
    [own_error.own_timeout],
    [flight_recorder.find],
    [collectives.mismatch],
    [collectives.absent],
    [collectives.all_entered],
    [flight_recorder.undumped],
    [timeout.absent],
    [crashed_child.find],
    # No rank has a fault of its own.
    [deadlock.find],
    [standstill.find],
    [timeout.find],
    [failed_task.find],
    [out_of_memory.find],
    [slow_rank.before_a_cancel],
    [ended.find],
    [diverged.find],
    [straggler.find],
    [slow_rank.find],
    [not_started.refused],
    [timeout.lost_peer],
    [closing.other_limit],
    [fatal_signal.told_to_stop],
    [closing.find],
    [healthy.find],
    [no_cause.last_words],
    [no_cause.find],
    [survived.find],
    [locks.remark, ras.remark, flight_recorder.remark],
)
"""The first row with a finding that no other explains decides. Within a row, the earliest finding does."""


class Decision(Struct, eq=False):
    facts: Facts
    finding: Finding
    row: Row = ()
    remarks: Sequence[str] = ()
    """Of the findings that did not decide."""

    @property
    def state(self) -> StepState:
        return self.facts.case.state


def decide(facts: Facts) -> Decision:
    rows = [[finding for cause in row for finding in cause(facts)] for row in PRECEDENCE]
    found = [finding for row in rows for finding in row]
    # A victim explains nothing.
    doubted = _explained(found)
    explained = _explained([finding for finding in found if finding.basis not in doubted])
    rows = [[finding for finding in row if finding.basis not in explained] for row in rows]
    index = next(index for index, row in enumerate(rows) if row)
    first, rest = _first_alike(rows[index]), [finding for row in rows[index + 1 :] for finding in row]
    remarks = [
        each.remark for each in rest if each.remark and not (each.source and each.source == first.source)
    ]
    return Decision(facts, resources.with_usage(facts, first), PRECEDENCE[index], remarks)


def _explained(findings: Sequence[Finding]) -> set[Hashable]:
    distinct = {id(finding.explains): finding.explains for finding in findings}  # many ranks share one
    return {fact for facts in distinct.values() for fact in facts}


def _first_alike(findings: Sequence[Finding]) -> Finding:
    """The earliest, with the ranks of those like it. Of several at one moment, the rarest."""
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda each: each.time_ns):
        groups[finding.kind, form_of(finding.cause, finding.guilty[0].node if finding.guilty else "")].append(
            finding
        )
    earliest_ns = min(finding.time_ns for finding in findings)
    close = [group for group in groups.values() if group[0].time_ns <= earliest_ns + TOGETHER_NS]

    def is_hearsay(finding: Finding) -> bool:
        return isinstance(finding.basis, Fault) and finding.basis.rank.number is None

    alike = min(close, key=lambda group: (is_hearsay(group[0]), len(group)))
    return replace(alike[0], guilty=[*dict.fromkeys(rank for finding in alike for rank in finding.guilty)])
