"""Routing a step's deliveries to sinks. srun, sattach, logs and the logger all print through this."""

from collections.abc import Callable

from stepwire.fabric.render.lines import Sink, Writer
from stepwire.fabric.render.remarks import remark_on
from stepwire.fabric.subscriber import Delivery, Gap, Item
from stepwire.schemas.frames import Output, StreamEnded, TaskExited
from stepwire.schemas.ids import STDERR, STDOUT, task_stream
from stepwire.schemas.steps import StepState

# Longer silences are restarts and stalls. They say nothing about whether a task has finished its line.
_LONGEST_TICK_SECONDS = 0.6
_SHORTEST_TICK_SECONDS = 0.1


class Printer:
    """Time comes from the journal and from heartbeats, so a slow reader never gets a line cut in two."""

    def __init__(
        self,
        route: Callable[[StepState, int], Sink | None],
        label: Callable[[StepState, int, int, int | None], bytes],
        remark: Callable[[StepState, Item, str], None],
        *,
        lone: Callable[[StepState, int], bool],
        live: bool = True,
        keep: Callable[[Output], bool] | None = None,
    ) -> None:
        """`route` gives a stream's sink, or None to leave it out; `lone` says if its task has that to itself.

        Unless `live`, an unfinished line waits for its end however long that took. `keep` filters frames.
        """
        self._route = route
        self._label = label
        self._remark = remark
        self._lone = lone
        self._live = live
        self._keep = keep
        self._workers: dict[Writer, int | None] = {}
        """Who wrote last to each stream of a launcher."""
        self.sinks: dict[int, Sink] = {}
        self._time_ns = 0

    def show(self, delivery: Delivery) -> None:
        state = delivery.state
        key = state.info.key
        for item in delivery.items:
            if isinstance(item, Output):
                if (not self._keep or self._keep(item)) and (sink := self._sink(state, item.stream)):
                    label = self._label(state, item.stream, item.time_ns, item.rank)
                    if item.rank is not None and label:
                        self._end_others_line(state, item, label, sink)
                    sink.feed((key, item.stream), item.data, label, self._lone(state, item.stream))
                continue
            if isinstance(item, StreamEnded | Gap):
                sink = self._sink(state, item.stream)
                if sink is None:
                    continue
                sink.end((key, item.stream))
            elif isinstance(item, TaskExited) and item.exit.failed:
                # Last words come before the news of the death, even while a child holds the pipe.
                for stream in (task_stream(item.task, STDOUT), task_stream(item.task, STDERR)):
                    if sink := self._sink(state, stream):
                        sink.end((key, stream))
            if text := remark_on(state, item):
                self._remark(state, item, text)
        if self._live and delivery.time_ns:
            self._advance(delivery.time_ns)

    def close(self) -> None:
        for sink in self.sinks.values():
            sink.close()

    def _end_others_line(self, state: StepState, frame: Output, label: bytes, sink: Sink) -> None:
        """Where labels tell workers apart, no line may hold the words of two."""
        writer = state.info.key, frame.stream
        before, self._workers[writer] = self._workers.get(writer), frame.rank
        if before != frame.rank and self._label(state, frame.stream, frame.time_ns, before) != label:
            sink.end(writer)

    def _sink(self, state: StepState, stream: int) -> Sink | None:
        sink = self._route(state, stream)
        if sink is not None:
            self.sinks[id(sink)] = sink
        return sink

    def _advance(self, time_ns: int) -> None:
        seconds = (time_ns - self._time_ns) / 1e9
        if abs(seconds) >= _SHORTEST_TICK_SECONDS:
            if self._time_ns and seconds > 0:
                for sink in self.sinks.values():
                    sink.advance(min(seconds, _LONGEST_TICK_SECONDS))
            self._time_ns = time_ns
