"""A job as it may be sent on: without its secrets, and without what its script captured or discarded.

The journal is masked as it is read, before anything is quoted, counted or cut short.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from io import BytesIO

from msgspec.structs import replace

from stepwire.daemons.host.masking import Masker
from stepwire.daemons.host.secret_patterns import KEY_BYTES, has_key_line
from stepwire.daemons.host.secrets import fingerprints
from stepwire.daemons.store.catalog import Catalog, Screen
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.journal.reader import END, Hole, JournalReader
from stepwire.fabric.journal.records import Record, Segment
from stepwire.fabric.journal.walk import linked_outputs
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import Malformed, StepwireError, VersionError
from stepwire.schemas.frames import Batch, Frame, Notice, Output, Usage
from stepwire.schemas.ids import STDERR, STDOUT, StepKey
from stepwire.schemas.privacy import Privacy
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.steps import StepState
from stepwire.schemas.usage import pack_usage, unpack_usage
from stepwire.srun.backend_table import BACKENDS
from stepwire.srun.backends.choice import backend_called
from stepwire.srun.logfiles.catalog import files_of
from stepwire.srun.reading.targets import Target

_LINE_BYTES = 4 * limits.KIB
"""So much of a line is looked at on either side of a frame."""
_AHEAD_RECORDS = 1024
_KEPT_RECORDS = 16
_KEPT_BYTES = 32 * limits.MIB
_LINE_END = re.compile(rb"[\r\n]")
_WITHHELD = "captured or discarded by its caller"


def privacies(catalog: Catalog, keys: Iterable[StepKey]) -> Iterator[Privacy]:
    for key in keys:
        with suppress(StepwireError):
            yield catalog.reader(key).state_at(0)[0].info.privacy


def _of_job(catalog: Catalog, job: int) -> Iterator[Privacy]:
    yield from privacies(catalog, catalog.steps(job))
    with suppress(StepwireError):
        yield from catalog.removed_fingerprints(job)


def _of_job_behind(file_name: str) -> Iterator[Privacy]:
    """A log file is often named after its job."""
    for name in BACKENDS:
        catalog = Catalog(LocalDisk(backend_called(name).home().jobs))
        for number in re.findall(r"[0-9]{1,18}", os.path.basename(file_name)):
            with suppress(StepwireError):
                yield from _of_job(catalog, int(number))


def masker_of(target: Target, environments: Iterable[Mapping[bytes, bytes]] = ()) -> Masker:
    return Masker(known_secrets(target, environments))


def known_secrets(target: Target, environments: Iterable[Mapping[bytes, bytes]] = ()) -> list[Privacy]:
    """Any step may print what another was given, so the secrets of all steps and attempts count."""
    known = [fingerprints(each) for each in (os.environb, *environments)]
    for job in target.jobs():
        if files := files_of(target.catalog, job.id):
            known += [each for source in files.inputs for each in _of_job_behind(source.name)]
        else:
            known += _of_job(target.catalog, job.id)
    return known


def sendable(target: Target, masker: Masker) -> Target:
    job = replace(target.job, name=masker.text(target.job.name))
    return replace(target, job=job, catalog=target.catalog.behind(SendableScreen(masker)))


def for_summary(catalog: Catalog, key: StepKey) -> Catalog:
    """srun's last words go to its stderr. If that is the job's log, they must not bring more there."""
    known = [*privacies(catalog, [key])]
    withholds = not any(STDERR in each.withheld for each in known)
    return catalog.behind(SendableScreen(Masker(known), withholds=withholds))


def withheld_notes(states: Iterable[StepState]) -> list[str]:
    """One line for each job and kind of output that is left out."""
    steps: dict[tuple[int, str], list[int]] = {}
    for state in states:
        privacy, key = state.info.privacy, state.info.key
        written = {
            each & 1 for each, known in state.streams.items() if known.size and privacy.withholds(each)
        }
        names = [name for channel, name in ((STDOUT, "stdout"), (STDERR, "stderr")) if channel in written]
        if names:
            steps.setdefault((key.job, " and ".join(names)), []).append(key.step)
    return [
        f"left out, as it was {_WITHHELD}: {names} of step {job}.{format_ranks(numbers)}"
        for (job, names), numbers in steps.items()
    ]


def sendable_notice(notice: Notice, privacy: Privacy, masker: Masker) -> Notice:
    """The watchdog has read all of the output, and may quote it."""
    if privacy.withheld and notice.kind in ("divergence", "limit"):
        return replace(notice, text=f"a notice of {notice.kind} is left out: it may quote output {_WITHHELD}")
    return replace(notice, text=masker.text(notice.text))


def _sendable_usage(frame: Usage, masker: Masker) -> Usage:
    """Before a view cuts a path short, after which a secret in it would not be recognised."""
    try:
        usage = unpack_usage(frame.data)
    except (Malformed, VersionError):
        return frame
    text = masker.text
    hidden = replace(
        usage,
        ranks=[replace(r, program=text(r.program), children=text(r.children)) for r in usage.ranks],
        rooms=[replace(each, path=masker.mask(each.path)) for each in usage.rooms],
        notes=[text(each) for each in usage.notes],
    )
    return frame if hidden == usage else replace(frame, data=pack_usage(hidden))


class SendableScreen(Screen):
    def __init__(self, masker: Masker, *, withholds: bool = True) -> None:
        self._masker, self._withholds = masker, withholds

    def reader(self, reader: JournalReader) -> JournalReader:
        return _SendableReader(reader, self._masker, self._withholds)

    def text(self, data: bytes) -> bytes:
        return self._masker.mask(data)


class _SendableReader(JournalReader):
    """Every frame keeps its size and its time, so that silences and gaps are judged as ever."""

    def __init__(self, exact: JournalReader, masker: Masker, withholds: bool) -> None:
        self.key = exact.key
        self._exact, self._masker = exact, masker
        self._privacy = exact.state_at(0)[0].info.privacy if withholds else Privacy()
        self._outputs_at = lru_cache(_KEPT_RECORDS)(self._read_outputs)
        self._masked: dict[int, Record] = {}
        """A verdict reads the same records several times."""
        self._masked_bytes = 0
        self._sizes: dict[int, int] | None = None

    def segments(self) -> list[Segment]:
        return self._exact.segments()

    def time_at(self, position: int) -> int:
        return self._exact.time_at(position)

    def position_before(self, time_ns: int) -> int:
        return self._exact.position_before(time_ns)

    def state_at(self, stop: int = END) -> tuple[StepState, int]:
        state, end = self._exact.state_at(stop)
        return self._state(state), end

    def read(self, position: int, *, backwards: bool = False) -> Record | Hole | None:
        if position in self._masked:
            return self._masked[position]
        found = self._exact.read(position, backwards=backwards)
        if not isinstance(found, Record):
            return found
        content = found.content()
        if isinstance(content, Batch):
            masked = self._outputs(found)
            content.frames = [self._frame(frame, masked) for frame in content.frames]
        else:
            content = self._state(content)
        if self._masked_bytes > _KEPT_BYTES:
            self._masked, self._masked_bytes = {}, 0
        links, body = memoryview(bytes(found.raw_links)), memoryview(wire.pack(content))
        self._masked[position] = replace(found, raw_links=links, body=body)
        self._masked_bytes += found.end - position
        return self._masked[position]

    def _state(self, state: StepState) -> StepState:
        state.info = replace(state.info, name=self._masker.text(state.info.name))
        state.notices = [sendable_notice(each, self._privacy, self._masker) for each in state.notices]
        return state

    def _frame(self, frame: Frame, masked: dict[int, BytesIO]) -> Frame:
        if isinstance(frame, Output):
            return replace(frame, data=memoryview(masked[frame.stream].read(len(frame.data))))
        if isinstance(frame, Usage):
            return _sendable_usage(frame, self._masker)
        return sendable_notice(frame, self._privacy, self._masker) if isinstance(frame, Notice) else frame

    def _outputs(self, record: Record) -> dict[int, BytesIO]:
        masked = {}
        for stream, (offset, data, link) in _by_stream(record).items():
            if self._privacy.withholds(stream):
                masked[stream] = BytesIO(b"\n".rjust(len(data)))
                continue
            before, after = self._before(stream, link, data), self._after(stream, record.end, offset, data)
            masked[stream] = BytesIO(self._masker.mask(before + data + after)[len(before) :])
        return masked

    def _read_outputs(self, position: int) -> tuple[dict[int, tuple[int, bytes, int]], int] | None:
        found = self._exact.read(position)
        if found is None:
            return None
        return _by_stream(found) if isinstance(found, Record) else {}, found.end

    def _before(self, stream: int, link: int, data: bytes) -> bytes:
        """The start of the line that `data` goes on with, or of the private key."""
        text = b""
        while link >= 0 and len(text) < KEY_BYTES:
            found = self._outputs_at(link)
            if not (found and stream in found[0] and found[0][stream][2] < link):
                break
            _, earlier, link = found[0][stream]
            text = earlier[-KEY_BYTES:] + text
            start, newline, rest = text.partition(b"\n")
            if newline and not has_key_line(start + b"\n" + (rest + data[:256])[:256]):
                break
        if has_key_line(text[-256:] + data[:256]):
            return text
        return text[max(text.rfind(b"\n"), text.rfind(b"\r"), len(text) - _LINE_BYTES) + 1 :]

    def _after(self, stream: int, position: int, offset: int, data: bytes) -> bytes:
        """The rest of the line that `data` leaves unfinished."""
        if data.endswith((b"\n", b"\r")):
            return b""
        if self._sizes is None:
            self._sizes = {each: known.size for each, known in self._exact.state_at()[0].streams.items()}
        text, wanted = b"", min(_LINE_BYTES, self._sizes.get(stream, END) - offset - len(data))
        for _ in range(_AHEAD_RECORDS):
            if len(text) >= wanted or _LINE_END.search(text) or not (found := self._outputs_at(position)):
                break
            outputs, position = found
            text += outputs[stream][1][:_LINE_BYTES] if stream in outputs else b""
        return text


def _by_stream(record: Record) -> dict[int, tuple[int, bytes, int]]:
    """Each stream's offset, its bytes, and the position of its previous record."""
    frames: dict[int, list[tuple[Output, int]]] = {}
    for frame, link in linked_outputs(record):
        frames.setdefault(frame.stream, []).append((frame, link))
    return {
        stream: (own[0][0].offset, b"".join(frame.data for frame, _ in own), own[0][1])
        for stream, own in frames.items()
    }
