"""How a job ended, by the lines that Slurm has left in its log file. No I/O."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.progress import has_more_steps
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.transcript import Transcript, shown

CANCELLATION = re.compile(r"\*\*\* (?:STEP|JOB) \S+ ON \S+ CANCELLED AT .*")
_ABORT = re.compile(r"srun: (?:Job step aborted|forcing job termination)")
_TASK_FAILURE = re.compile(r"srun: error: \S+: tasks? [0-9,-]+: (?!Terminated|Interrupt).*")
_NODE_FAILURE = re.compile(r"srun: error: Node failure on (\S+)|CANCELLED AT \S+ DUE TO NODE FAILURE")
_MEMORY = re.compile(r"error: (Detected \d+ oom.kill event.*|(?:Job|Step) \S+ exceeded .*memory limit.*)")
_REFUSAL = re.compile(
    r"srun: (?:fatal: |error: (?:Unable to (?:create|allocate|confirm)|Application launch)).*"
)
_RETURNS = re.compile("DUE TO (?:JOB REQUEUE|PREEMPTION|NODE FAILURE)")


class _Line(Struct, frozen=True):
    transcript: Transcript
    match: re.Match[str]

    @property
    def place(self) -> tuple[int, int]:
        return self.transcript.time_at(self.match.start()), self.match.start()

    @property
    def outlived(self) -> bool:
        return has_more_steps(self.transcript, self.match.end())


def _lines(pattern: re.Pattern[str], ranks: Sequence[Rank]) -> list[_Line]:
    """Oldest first."""
    transcripts = (each for rank in ranks for each in rank.transcripts)
    found = (_Line(each, match) for each in transcripts for match in pattern.finditer(each.text))
    return sorted(found, key=lambda line: line.place)


def slurms_errors(transcript: Transcript) -> Iterator[tuple[int, str]]:
    """With their times. No rank reports these."""
    for pattern in (_NODE_FAILURE, _MEMORY, _REFUSAL):
        for match in pattern.finditer(transcript.text):
            start, end = transcript.line_around(match.start())
            yield transcript.time_at(start), shown(transcript.text[start:end])


def _failures_before(cancellation: _Line, ranks: Sequence[Rank]) -> list[_Line]:
    begun = min(each.place for each in [cancellation, *_lines(_ABORT, ranks)[-1:]])
    return [each for each in _lines(_TASK_FAILURE, ranks) if each.place < begun and not each.outlived]


def cancellations(ranks: Sequence[Rank]) -> Iterator[tuple[int, str]]:
    """With their times. Not those of an earlier attempt, nor the one that `srun -K` makes of a failure."""
    lines = _lines(CANCELLATION, ranks)
    lines = [each for each in lines if not (_RETURNS.search(each.match[0]) and each.outlived)]
    if lines and all("* STEP" in each.match[0] and "DUE TO " not in each.match[0] for each in lines):
        if _failures_before(lines[-1], ranks):
            return
    yield from ((each.place[0], each.match[0]) for each in lines)


def with_slurms_word(ranks: Sequence[Rank], blame: Blame) -> Blame:
    """A lost node and the memory limit explain what the ranks could not know."""

    def final(pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return [each.match for each in _lines(pattern, ranks) if not each.outlived]

    if lost := final(_NODE_FAILURE):
        # The node in a cancellation is the one that wrote it, and is well.
        nodes = sorted({shown(match[1]) for match in lost if match[1]})
        words = f"node {','.join(nodes)} failed" if nodes else "a node failed, and the log does not say which"
        evidence = [f"also in the log: {blame.cause}"] if blame.kind == "error" else []
        return Blame("killed", [], words, "a node failure", evidence, nodes=nodes)
    if (starved := final(_MEMORY)) and "Out Of Memory" not in blame.cause:
        quote = f"Slurm says: {shown(starved[-1][1])}"
        if blame.guilty and blame.kind == "killed":
            cause = f"Out Of Memory, {blame.cause}"
            return replace(blame, words=f"died of {cause}", cause=cause, evidence=[*blame.evidence, quote])
        if blame.kind == "unknown" or blame.cause == "cancelled":
            return Blame("killed", [], "the job ran out of memory", "Out Of Memory", [quote])
        return replace(blame, evidence=[*blame.evidence, quote])
    if blame.kind == "unknown" and (refused := final(_REFUSAL)):
        cause = shown(refused[-1][0])
        return Blame("error", [], f"a step did not start: {cause}", cause)
    if blame.kind == "ended" and (ends := _lines(CANCELLATION, ranks)):
        earlier = [f"before that: {shown(each.match[0])}" for each in _failures_before(ends[-1], ranks)[:1]]
        whole = any("* JOB" in each.match[0] for each in ends)
        words = blame.words.replace("the step", "the job") if whole else blame.words
        return replace(blame, words=words, evidence=earlier + blame.evidence)
    if blame.kind == "unknown" and (ends := _lines(CANCELLATION, ranks)):
        return replace(blame, evidence=[*blame.evidence, f"it went on after: {shown(ends[-1].match[0])}"])
    return blame
