"""From output to samples: the numbers of each line and of each state of a bar, each in its own loop."""

import re
from collections.abc import Callable

from stepwire.fabric.render.states import StateCutter
from stepwire.schemas import limits
from stepwire.schemas.frames import Output
from stepwire.schemas.ids import StepKey, is_file
from stepwire.srun.progress.layouts import NESTED
from stepwire.srun.progress.numbers import number, rate_of
from stepwire.srun.progress.plans import SHAPE, WIPE, Plan, Plans
from stepwire.srun.progress.records import Pairing
from stepwire.srun.progress.samples import Loop, Sample

_LONGEST_STATE_BYTES = 8 * limits.KIB
_LOOPS = 256
_SAME_TOTAL = 0.1
"""An epoch's length may vary so much."""
_WHOLE_STATE = re.compile(rb" \[[\d:]+[<,][^\]]*\]\s*$")
_CURSOR_UP = b"\x1b[A"


class _Writer:
    """A task or a worker, with both its streams."""

    def __init__(self, key: StepKey, stream: int, worker: int | None, plans: Plans) -> None:
        self._origin, self._worker, self._plans = (key, stream), worker, plans
        self._loops: dict[object, Loop] = {}
        self._lenders: dict[Loop, Loop] = {}
        self._header: tuple[str, ...] = ()
        self._epoch: float | None = None
        self._place: Sample | None = None
        """The newest of the training loop, for lines that do not say where they are."""
        self._bar: Sample | None = None
        """The newest state of the outer bar."""
        self._last_state = b""
        self._is_wiped = self._in_traceback = False
        self.pairing = Pairing()

    def read(self, text: bytes, time_ns: int, done: list[Sample]) -> None:
        plans, loops = self._plans, self._loops
        known = plans.by_shape
        for line, shape in zip(text.splitlines(), text.translate(SHAPE).splitlines(), strict=True):
            try:
                plan = known[shape]
            except KeyError:
                plan = plans.learn(line, shape)
            if plan and plan.fixed and plan.fixed(line) != plan.expected:
                plan = plans.variant(plan, line, shape)
            if plan and plan.kind == "row":
                plan = plans.variant(plan, line, shape, self._header or ("",))
            if plan is None:
                self._in_traceback = False
                continue
            if not plan.is_usual or self._in_traceback:
                if self._is_no_sample(plan, line):
                    continue
                if plan.end:
                    self.read(
                        b"%s\n%s" % (line[: plan.end + plan.is_nested], line[plan.end :]), time_ns, done
                    )
                    continue
            try:
                values = tuple(map(float, plan.cut(line)))
            except ValueError:
                values = tuple(number(each.decode()) for each in plan.cut(line))
            total = None if plan.total is None else values[plan.total]
            loop = loops.get((plan, total)) or self._loop(plan, total)
            epoch = self._epoch if plan.epoch is None else values[plan.epoch]
            step = None if plan.step is None else values[plan.step]
            sample = Sample(loop, time_ns, step, total, epoch, plan.names, values)
            if plan.sets_epoch:
                self._epoch = epoch
            if plan.is_usual:
                if not plan.is_aside:
                    self._place = sample
                done.append(sample)
            elif plan.kind == "bar":
                self._add_state(plan, line, sample, done)
            elif plan.names:
                self._add_stepless(plan, sample, done)

    def _is_no_sample(self, plan: Plan, line: bytes) -> bool:
        is_code, self._in_traceback = self._in_traceback and plan.is_indented, plan.kind == "frame"
        if plan is WIPE:
            self._is_wiped = True
        elif plan.kind == "header":
            self._header = plan.names
        return is_code or plan is WIPE or plan.kind in ("header", "frame", "row")

    def _loop(self, plan: Plan, total: float | None) -> Loop:
        if len(self._loops) >= _LOOPS:
            kept = [*dict.fromkeys(self._loops.values())]
            self._loops.clear()
            self._lenders.clear()
            self._loops |= {loop: loop for loop in kept[: _LOOPS // 4] + kept[-_LOOPS // 4 :]}
        worker = plan.rank if self._worker is None else self._worker
        # tqdm drops its total when it counts past it.
        overrun = (
            bar.loop
            if (bar := self._bar) and total is None and (bar.step or 0) >= (bar.loop.total or 0)
            else None
        )
        for loop in self._loops.values():
            fits = loop is overrun or is_same_total(loop.total, total)
            if fits and (loop.wording, loop.worker) == (plan.wording, worker):
                break
        else:
            key, stream = self._origin
            loop = Loop(key, stream, worker, plan.wording, total, plan.is_aside, attempt=key.attempt)
        self._loops[plan, total] = loop
        return loop

    def _add_state(self, plan: Plan, line: bytes, state: Sample, done: list[Sample]) -> None:
        if plan.seconds:
            at = len(plan.names) - 1
            state.values = (*state.values[:at], rate_of(state.values[at], plan.seconds))
        outer = self._bar
        is_own = outer is not None and outer.loop is state.loop
        is_inner = outer and _is_open(outer) and (state.total or 0) < (outer.total or 0)
        if is_own or not (plan.is_aside or plan.is_nested or is_inner):
            if is_own and self._is_wiped and state.step is not None:
                self.pairing.add_redraw(state.step, state.total, done)
            self._bar = self._place = state
            self._is_wiped = False
        if (line := line.strip()) != self._last_state:
            self._last_state = line
            done.append(state)

    def _add_stepless(self, plan: Plan, sample: Sample, done: list[Sample]) -> None:
        place = self._place
        # A bar that has ended lends its last step only to lines that have followed it there.
        has_followed = place and self._lenders.pop(sample.loop, None) is place.loop
        if place and place.loop.is_bar and _is_open(place):
            self._lenders[sample.loop] = place.loop
        if place and (_is_open(place) or has_followed if place.loop.is_bar else plan.epoch is None):
            sample.step, sample.total, sample.is_lent = place.step, place.total, True
        if plan.kind == "record":
            self._is_wiped |= plan.follows_wipe
            self.pairing.add_record(sample, done)
        else:
            done.append(sample)


def _is_open(state: Sample) -> bool:
    return not state.total or (state.step or 0) < state.total


def is_same_total(one: float | None, other: float | None) -> bool:
    return abs(one - other) <= one * _SAME_TOTAL if one and other else one == other


class _Stream:
    def __init__(self, writer: _Writer) -> None:
        self.writer = writer
        self.cutter = StateCutter()
        self.offset = self.time_ns = 0
        self.early = b""
        """A state that was read before it ended."""


class SampleScanner:
    def __init__(self, mask: Callable[[bytes], bytes] = bytes) -> None:
        self._plans = Plans(mask)
        self._streams: dict[tuple[StepKey, int], _Stream] = {}
        self._writers: dict[tuple[StepKey, int, int | None], _Writer] = {}

    def feed(self, key: StepKey, frame: Output) -> list[Sample]:
        author = key, frame.stream if is_file(frame.stream) else frame.stream & ~1, frame.rank
        writer = self._writers.get(author) or self._writers.setdefault(author, _Writer(*author, self._plans))
        stream = self._streams.get((key, frame.stream)) or _Stream(writer)
        self._streams[key, frame.stream] = stream
        if frame.offset != stream.offset:  # two halves of different lines would make up a number
            stream.cutter.finish()
        stream.offset, stream.time_ns, stream.writer = frame.offset + len(frame.data), frame.time_ns, writer
        text = stream.cutter.feed(bytes(frame.data).replace(_CURSOR_UP, NESTED.encode()))
        if text:
            text, stream.early = text.removeprefix(stream.early), b""
        if stream.cutter.held_bytes > _LONGEST_STATE_BYTES:
            stream.cutter.finish()
        # A bar's state ends only when the next one starts, which after a hang is never.
        elif stream.cutter.held_bytes and _WHOLE_STATE.search(state := stream.cutter.current):
            text, stream.early = text + state.removeprefix(stream.early), state
        done: list[Sample] = []
        writer.read(text, frame.time_ns, done)
        return done

    def finish(self, *, has_ended: bool = True) -> list[Sample]:
        """Unless the output has ended, a line without its end may be half a number."""
        done: list[Sample] = []
        for stream in self._streams.values() if has_ended else ():
            stream.writer.read(stream.cutter.finish().removeprefix(stream.early), stream.time_ns, done)
        for writer in self._writers.values():
            writer.pairing.finish(done)
        self._streams, self._writers = {}, {}
        return done
