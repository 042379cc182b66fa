"""In a log without labels, all ranks' lines are mixed, and only srun says which of them failed. No I/O."""

import signal
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from stepwire.daemons.slurm.says.messages import OUT_OF_MEMORY, Event, is_slurms_line, messages_in
from stepwire.schemas.frames import Exit
from stepwire.srun.diagnosis.blame import Blame
from stepwire.srun.diagnosis.ranks import Rank
from stepwire.srun.diagnosis.transcript import Transcript
from stepwire.srun.diagnosis.wording import counted

_MOST_LINES = 256
_FAREWELL_LINES = 5
_NEARBY_CHARACTERS = 32_000


class _Told(Struct, frozen=True):
    """One of srun's lines."""

    ranks: list[Rank]
    exit: Exit
    starved: bool
    transcript: Transcript
    offset: int

    @property
    def crashed(self) -> bool:
        """Its peers then exit with a code, abort or are killed, and srun may tell of them sooner."""
        return self.starved or self.exit.signal not in (0, signal.SIGABRT, signal.SIGKILL)


def _told(script: Rank) -> list[_Told]:
    found = []
    for transcript in script.transcripts:
        for line in messages_in(transcript.text, Event.TASKS_ENDED)[:_MOST_LINES]:
            ranks = [Rank(number=task, task=-1, node=line.nodes, state="failed") for task in line.tasks]
            if line.exit and line.exit.signal not in (signal.SIGTERM, signal.SIGINT):
                found.append(_Told(ranks, line.exit, line.is_of_memory, transcript, line.start))
    return found


def with_sruns_word(ranks: Sequence[Rank], blame: Blame) -> Blame:
    """For the batch script of a log file. A launcher such as torchrun has more to say than srun."""
    if len(ranks) != 1 or ranks[0].number is None or blame.kind not in ("unknown", "error", "killed"):
        return blame
    if not (told := _told(ranks[0])):
        return blame
    first = max(told, key=lambda each: each.crashed)
    unkilled = [each for each in told if each.exit.signal != signal.SIGKILL or each.starved]
    later = sum(len(each.ranks) for each in unkilled if each is not first)
    own = [error for error in ranks[0].errors if not error.consequence]
    before = [
        error
        for error in own
        if error.certain
        and error.transcript is first.transcript
        and 0 <= first.offset - error.end < _NEARBY_CHARACTERS
    ]
    if any(error.record == blame.record for error in own):
        alone = unkilled == [first] and len(first.ranks) == 1
        is_theirs = alone and any(error.record == blame.record for error in before)
        return replace(blame, guilty=first.ranks) if is_theirs else blame
    evidence = [f"srun reports {counted(later, 'more failed task')}"] if later else []
    last = told[-1]
    after = [line for line in last.transcript.text[last.offset :].splitlines() if line.strip()]
    if (count := sum(not is_slurms_line(line) for line in after)) > _FAREWELL_LINES:
        evidence.append(f"the log goes on for {count} lines: the script may have got over it")
    if first.exit.signal:
        cause = OUT_OF_MEMORY if first.starved else f"signal {first.exit.signal} ({first.exit})"
        return Blame("killed", first.ranks, f"died of {cause}", cause, evidence)
    cause = f"exit code {first.exit.code}" + "".join(f", after: {error.text}" for error in before[-1:])
    return Blame(
        "error", first.ranks, f"failed: {cause}", cause, evidence, record=before[-1].record if before else []
    )
