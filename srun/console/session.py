"""Printing a step on the caller's descriptors until it ends."""

import os
import signal
from collections.abc import Callable
from itertools import groupby

from stepwire.fabric.net.watch import LinkChange, Watch
from stepwire.fabric.render.labels import Labels
from stepwire.fabric.render.lines import Sink
from stepwire.fabric.render.printer import Printer
from stepwire.fabric.subscriber import Delivery, Gap, Item
from stepwire.schemas.errands import ALARM_KINDS
from stepwire.schemas.frames import Exit, Notice, TaskExited
from stepwire.schemas.ids import is_file, is_stderr, task_of
from stepwire.schemas.ranks import format_ranks
from stepwire.schemas.steps import StepState
from stepwire.schemas.text import printable
from stepwire.srun.console.screen import Screen
from stepwire.srun.console.wiring import Shown

_CAUSES_THAT_SUGGEST_A_HANG = ("TIME LIMIT", "--wait")
_CANCELLED_CODES = {128 + number for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM)}


def exit_messages(state: StepState, exits: list[TaskExited]) -> list[str]:
    """Slurm's words for the failed tasks of one node."""
    messages = []
    failed = sorted((each for each in exits if each.exit.failed), key=lambda each: each.exit.severity)
    for exit, group in groupby(failed, key=lambda each: each.exit):
        tasks = [each.task for each in group]
        node = printable(state.node_of_task(tasks[0]))
        messages.append(f"error: {node}: task{'s' if len(tasks) > 1 else ''} {format_ranks(tasks)}: {exit}")
    return messages


class Session:
    def __init__(self, command: str, screen: Screen, stdout: Shown, stderr: Shown, label_format: str) -> None:
        self.state: StepState | None = None
        self.incomplete = False
        """Output is missing."""
        self.failures: set[Exit] = set()
        """How tasks failed, other than by a user's cancellation."""
        self.cancelled = False
        self.unmentioned: set[Exit] = set()
        self.before_news: Callable[[], None] = lambda: None
        """Lets a logger catch up, so that what tasks wrote comes before the news of their end."""
        self.after_delivery: Callable[[Delivery], None] = lambda delivery: None
        self._causes: set[str] = set()
        self._command = command
        self._has_reader = command != "srun" or os.isatty(2)
        """Otherwise this is the job's own output, which gets no forecast."""
        self._screen = screen
        self._shown = stdout, stderr
        self._sinks: dict[int, Sink | None] = {}
        self._printer = Printer(self._route, Labels(label_format), self._remark, lone=self._lone)

    def say(self, text: str) -> None:
        self._screen.say(f"{self._command}: {text}")

    def say_once(self, text: str) -> None:
        """For trouble with a file, which is reported when it begins and again when the logger gives up."""
        cause = text.partition("; ")[0]
        if cause not in self._causes:
            self._causes.add(cause)
            self.say(text)

    def run(self, watch: Watch) -> None:
        for event in watch:
            if isinstance(event, LinkChange):
                self.say(event.text)
                continue
            self.state = event.state
            self._printer.show(event)
            if exits := [item for item in event.items if isinstance(item, TaskExited) and item.exit.failed]:
                self._report(event.state, [each for each in exits if each.exit not in self.unmentioned])
            self.after_delivery(event)
        self._screen.close()

    def exit_code(self) -> int:
        outcome = self.state.outcome if self.state else None
        return outcome.exit.shell_code if outcome else 1

    def _report(self, state: StepState, exits: list[TaskExited]) -> None:
        if not self.cancelled:
            self.failures.update(each.exit for each in exits)
        if exits:
            self.before_news()
            for message in exit_messages(state, exits):
                self.say(message)

    def _route(self, state: StepState, stream: int) -> Sink | None:
        if stream not in self._sinks:
            error = is_stderr(stream)
            sink = self._screen.stderr if error else self._screen.stdout
            self._sinks[stream] = sink if self._shown[error].covers(task_of(stream)) else None
        return self._sinks[stream]

    def _lone(self, state: StepState, stream: int) -> bool:
        return not is_file(stream) and (
            state.info.task_count == 1 or self._shown[is_stderr(stream)].tasks == "one"
        )

    def _remark(self, state: StepState, item: Item, text: str) -> None:
        if isinstance(item, Notice) and item.kind == "limit" and not self._has_reader:
            return
        self.incomplete = self.incomplete or isinstance(item, Gap)
        if isinstance(item, Notice) and item.kind == "cancel":
            if not any(cause in item.text for cause in _CAUSES_THAT_SUGGEST_A_HANG):
                self.failures = {exit for exit in self.failures if exit.shell_code not in _CANCELLED_CODES}
        if isinstance(item, Notice) and item.kind in ("cancel", *ALARM_KINDS):
            self.before_news()
        (self.say_once if isinstance(item, Notice) and item.kind == "logger" else self.say)(text)
