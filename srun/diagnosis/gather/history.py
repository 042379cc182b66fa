"""What came before the end of the output: a stall, the start of a divergence, earlier attempts."""

import re
from contextlib import suppress

from stepwire.daemons.slurm.says.messages import CANCELLATIONS, messages_in
from stepwire.daemons.store.catalog import Catalog
from stepwire.daemons.store.runs import recorded_steps
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.journal.records import Record
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.evidence import Evidence
from stepwire.schemas.frames import Batch, Frame, Notice, Output
from stepwire.schemas.ids import BATCH, STDERR, STDOUT, StepKey, task_stream
from stepwire.schemas.runs import Python
from stepwire.schemas.steps import StepState
from stepwire.srun.diagnosis.case import Case, History
from stepwire.srun.diagnosis.gather.tails import read_ends, read_transcripts
from stepwire.srun.diagnosis.read.errors import find_errors
from stepwire.srun.diagnosis.read.loss import first_bad_loss
from stepwire.srun.diagnosis.read.timeline import SECOND_NS, last_news
from stepwire.srun.diagnosis.transcript import Transcript
from stepwire.srun.error_lines import Meaning
from stepwire.srun.progress.journals import recent_progress

_LAST_WORDS_NS = 3 * SECOND_NS
_LAST_WORDS_OF_A_TIMEOUT_NS = 90 * SECOND_NS
"""How long before the first exit a silence may break."""
_EARLIER_ATTEMPTS = 3
_REPEATS_BYTES = 8 * limits.MIB
"""How much of the journal heartbeats and retries may fill between the evidence and the end."""
_WRITERS_WITH_A_RATE = 256
"""Of more, too little of each could be read in the time that a verdict may take."""
_FAILED_IMPORT = re.compile(r"\b(ModuleNotFound|Import)Error\b|: No module named ")
_RUNS_PYTHON = re.compile(r"(\S*/)?(python[0-9.]*|torchrun) ")
"""A script may run several, and only one is on record."""
_HALVINGS = 12
_LEAST_PROBED_BYTES = 128 * limits.KIB
_MOST_PROBED_BYTES = 2 * limits.MIB


def has_lasted(evidence: Evidence, reader: JournalReader, case: Case) -> bool:
    """Whether its stall went on until the step began to end. Any other explains nothing."""
    errors = (error for each in case.transcripts.values() for error in find_errors(each))
    timed_out = any(error.certain and error.meaning == Meaning.TIMED_OUT for error in errors)
    exits = [task.exited_ns for task in case.state.tasks.values() if task.exited_ns > evidence.time_ns]
    ending_ns = min(exits, default=case.now_ns)
    ending_ns -= _LAST_WORDS_OF_A_TIMEOUT_NS if timed_out else _LAST_WORDS_NS
    position, wrote = evidence.position, False
    while isinstance(record := reader.read(position), Record) and record.time_ns < ending_ns:
        batch = record.content()
        frames = batch.frames if isinstance(batch, Batch) else []
        if any(map(_begins_the_end, frames)):
            break
        position, wrote = record.end, wrote or any(isinstance(frame, Output) for frame in frames)
        if position > evidence.position + _REPEATS_BYTES:
            return False
    if not isinstance(record, Record):
        return False
    written = read_transcripts(reader, *reader.state_at(position)).values() if wrote else ()
    return last_news(written)[0] <= evidence.time_ns


def _begins_the_end(frame: Frame) -> bool:
    if isinstance(frame, Notice):
        return frame.kind in ("watchdog", "cancel")
    return isinstance(frame, Output) and bool(messages_in(bytes(frame.data), *CANCELLATIONS))


def start_of_divergence(reader: JournalReader, end: int, case: Case) -> list[Transcript]:
    """If it began before the ends that were read, halves the journal to find the output around that."""
    bad, low, high, found = first_bad_loss(case.transcripts.values()), 0, end, []
    tasks = [task for (task, _, _), each in case.transcripts.items() if bad and each is bad.transcript]
    for turn in range(_HALVINGS + 1):
        if bad is None or bad.exact:
            break
        middle = (low + high) // 2
        size = min(_MOST_PROBED_BYTES, max(_LEAST_PROBED_BYTES, (high - low) // 64))
        if turn == _HALVINGS:  # halving cannot look into a batch
            middle, size = high, limits.BATCH_BYTES + _LEAST_PROBED_BYTES
        written = {STDOUT: Transcript(), STDERR: Transcript()}
        for channel, transcript in written.items():
            for frame in read_ends(reader, [task_stream(tasks[0], channel)], size, middle):
                transcript.add(bytes(frame.data).decode(errors="replace"), frame.time_ns)
        if earlier := first_bad_loss(written.values()):
            bad, high, found = earlier, middle, [earlier.transcript]
        else:
            low = middle
    return found


def _python_of(catalog: Catalog, key: StepKey) -> Python | None:
    with suppress(StepwireError, OSError):  # only the job's owner can read its record
        for run in recorded_steps(catalog.files, key.job, key.attempt):
            if run.step == key.step != BATCH and run.python and _RUNS_PYTHON.match(run.command):
                return run.python
    return None


def gather_history(catalog: Catalog, state: StepState, cause: str) -> History:
    key = state.info.key
    hung = {
        earlier.attempt
        for earlier in catalog.steps(key.job)
        if key.attempt - _EARLIER_ATTEMPTS <= earlier.attempt < key.attempt
        and any(notice.kind == "hang" for notice in catalog.state(earlier).notices)
    }
    has_rate = sum(map(state.has_written, state.tasks)) <= _WRITERS_WITH_A_RATE
    slowdown = recent_progress(catalog.reader(key)).slowdown() if has_rate else None
    python = _python_of(catalog, key) if _FAILED_IMPORT.search(cause) else None
    return History(key.job, sorted(hung), slowdown, python)
