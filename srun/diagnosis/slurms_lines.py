"""How a job ended, by the lines that Slurm has left in its output. No I/O."""

import signal
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.slurm.says.messages import CANCELLATIONS, OUT_OF_MEMORY, Event, Message, messages_in
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.progress import has_more_steps
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.transcript import Transcript, shown

_NODE_FAILURES = (Event.NODE_FAILED, Event.CANCELLED_FOR_NODE)
_REFUSALS = (Event.REFUSED, Event.LAUNCH_FAILED)
_RETURNS = (Event.REQUEUED, Event.PREEMPTED, Event.CANCELLED_FOR_NODE)
_KILLED = 128 + signal.SIGKILL
NODE_FAILURE = "a node failure"


class _Line(Struct, frozen=True):
    transcript: Transcript
    message: Message

    @property
    def place(self) -> tuple[int, int]:
        return self.transcript.time_at(self.message.start), self.message.start

    @property
    def outlived(self) -> bool:
        return has_more_steps(self.transcript, self.message.end)


def _lines(ranks: Sequence[Rank], *events: Event) -> list[_Line]:
    """Oldest first."""
    transcripts = (each for rank in ranks for each in rank.transcripts)
    found = (_Line(each, message) for each in transcripts for message in messages_in(each.text, *events))
    return sorted(found, key=lambda line: line.place)


def slurms_errors(transcript: Transcript) -> Iterator[tuple[int, str]]:
    """With their times. No rank reports these."""
    for message in messages_in(transcript.text, *_NODE_FAILURES, Event.MEMORY, *_REFUSALS):
        start, end = transcript.line_around(message.start)
        yield transcript.time_at(start), shown(transcript.text[start:end])


def _failures_before(cancellation: _Line, ranks: Sequence[Rank]) -> list[_Line]:
    begun = min(each.place for each in [cancellation, *_lines(ranks, Event.ABORTED)[-1:]])
    return [
        each
        for each in _lines(ranks, Event.TASKS_ENDED)
        if each.message.exit and each.message.exit.signal not in (signal.SIGTERM, signal.SIGINT)
        if each.place < begun and not each.outlived
    ]


def cancellations(ranks: Sequence[Rank]) -> Iterator[tuple[int, Event]]:
    """With their times. Not those of an earlier attempt, nor the one that `srun -K` makes of a failure."""
    lines = _lines(ranks, *CANCELLATIONS)
    lines = [each for each in lines if not (each.message.event in _RETURNS and each.outlived)]
    if lines and all(each.message.is_of_step and each.message.event is Event.CANCELLED for each in lines):
        if _failures_before(lines[-1], ranks):
            return
    yield from ((each.place[0], each.message.event) for each in lines)


def last_messages(ranks: Sequence[Rank]) -> list[Message]:
    """Those about a lost node, memory or a refused step, after which the job made no more progress."""
    return [
        each.message for each in _lines(ranks, *_NODE_FAILURES, Event.MEMORY, *_REFUSALS) if not each.outlived
    ]


def node_failure(nodes: Sequence[str], blame: Blame) -> Blame:
    words = f"node {','.join(nodes)} failed" if nodes else "a node failed, and the log does not say which"
    evidence = [f"also in the log: {blame.cause}"] if blame.kind == "error" else []
    return Blame("killed", [], words, NODE_FAILURE, evidence, nodes=list(nodes))


def out_of_memory(quote: str, blame: Blame) -> Blame:
    """An error of a rank's own stands. A shell that only tells of a killed child has none."""
    if OUT_OF_MEMORY in blame.cause:
        return blame
    quote = f"Slurm says: {quote}"
    if blame.guilty and blame.kind == "killed":
        cause = f"{OUT_OF_MEMORY}, {blame.cause}"
        return replace(blame, words=f"died of {cause}", cause=cause, evidence=[*blame.evidence, quote])
    relayed = blame.kind == "error" and (
        not blame.record or all(rank.exit and rank.exit.shell_code == _KILLED for rank in blame.guilty)
    )
    if relayed or blame.kind in ("unknown", "healthy", "killed") or blame.cause == "cancelled":
        also = [f"also in the log: {blame.cause}"] * relayed
        return Blame("killed", [], "the job ran out of memory", OUT_OF_MEMORY, [quote, *also])
    return replace(blame, evidence=[*blame.evidence, quote])


def with_outside_cause(messages: Sequence[Message], blame: Blame) -> Blame:
    """A lost node and the memory limit explain what the ranks could not know."""
    if lost := [each for each in messages if each.event in _NODE_FAILURES]:
        nodes = sorted({shown(each.nodes) for each in lost if each.nodes})
        is_named = not nodes and blame.guilty and all(rank.state == "lost" for rank in blame.guilty)
        return blame if is_named else node_failure(nodes, blame)
    if starved := [each for each in messages if each.event is Event.MEMORY]:
        return out_of_memory(shown(max(starved, key=lambda each: bool(each.subject)).text), blame)
    if blame.kind == "unknown" and (refused := [each for each in messages if each.event in _REFUSALS]):
        cause = shown(refused[-1].text)
        return Blame("error", [], f"a step did not start: {cause}", cause)
    return blame


def with_slurms_word(ranks: Sequence[Rank], blame: Blame) -> Blame:
    """For a log file."""
    blame = with_outside_cause(last_messages(ranks), blame)
    if blame.kind == "ended" and (ends := _lines(ranks, *CANCELLATIONS)):
        earlier = [
            f"before that: {shown(each.message.text)}" for each in _failures_before(ends[-1], ranks)[:1]
        ]
        whole = not all(each.message.is_of_step for each in ends)
        words = blame.words.replace("the step", "the job") if whole else blame.words
        return replace(blame, words=words, evidence=earlier + blame.evidence)
    if blame.kind == "unknown" and (ends := _lines(ranks, *CANCELLATIONS)):
        return replace(blame, evidence=[*blame.evidence, f"it went on after: {shown(ends[-1].message.text)}"])
    return blame
