"""The life of a hub's steps: from the first record to the end record, and until nobody pins them."""

import signal
import time
from collections.abc import Callable
from functools import partial

import msgspec

from stepwire.daemons.host.home import Home
from stepwire.daemons.hub.dispatch import NODES, Call, Dispatcher
from stepwire.daemons.hub.step import OWNER_PIN, HubStep, Phase
from stepwire.daemons.store.recovery import load_or_discard
from stepwire.daemons.store.syncer import Syncer
from stepwire.daemons.store.trash import TrashingDisk
from stepwire.fabric.collector import Collector, LiveStep
from stepwire.fabric.journal.disk import list_folder, remove_file, replace_file
from stepwire.fabric.journal.reader import END
from stepwire.fabric.net.server import Server
from stepwire.schemas.errors import Malformed, NotFound
from stepwire.schemas.frames import Frame, Notice, Poll, SourceDone, SourceLost
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.messages import Abandon, Ack, Attach, Done, Hold, Order, Steer
from stepwire.schemas.stored import STEP_FORMAT, EarlyEnd, Settings, StoredStep

_KEPT_ORDERS = 32


def cancel_notice(key: StepKey, node: str, why: str = "") -> str:
    """Slurm's words, which scripts look for in output files."""
    what = f"JOB {key.job}" if key.step == BATCH else f"STEP {key}"
    return f"*** {what} ON {node} CANCELLED AT {time.strftime('%FT%T')}{f' DUE TO {why}' if why else ''} ***"


class StepTable:
    """Is the collector's outlet. Others hear of a step's progress through the three lists of callbacks."""

    def __init__(self, home: Home, settings: Settings, server: Server, dispatcher: Dispatcher) -> None:
        self.disk = TrashingDisk(home.jobs)
        self.collector = Collector(
            self.disk, self, min(settings.step_quota_bytes, settings.total_quota_bytes)
        )
        self.syncer = Syncer(self.disk)
        self.steps: dict[StepKey, HubStep] = {}
        self.viewers: dict[bytes, int] = {}
        self.on_opened: list[Callable[[HubStep], None]] = []
        self.on_event: list[Callable[[HubStep, Frame], None]] = []
        self.on_ended: list[Callable[[HubStep], None]] = []
        self.on_released: list[Callable[[HubStep], None]] = []
        self.durable = True
        """Whether journals are synced. A copy that is only passing through need not be."""
        self._home = home
        self._server = server
        self._dispatcher = dispatcher
        self._unsaved: set[StepKey] = set()
        dispatcher.on(Attach, self._attach, NODES)
        dispatcher.on(Hold, self._hold)
        dispatcher.on(Steer, self._steer, once=True)

    def open(self, stored: StoredStep) -> HubStep:
        guard = stored.spec.guard
        stored.info = msgspec.structs.replace(
            stored.info, hang_seconds=guard.hang_seconds, on_hang=guard.on_hang, on_failure=guard.on_failure
        )
        self._write(stored)
        try:
            step = self._add(stored, self.collector.open(stored.info, stored.placements))
        except OSError:
            remove_file(self._path(stored.info.key))
            raise
        for callback in self.on_opened:
            callback(step)
        return step

    def recover(self) -> None:
        for name in list_folder(self._home.steps):
            path = f"{self._home.steps}/{name}"
            if name.endswith(".new"):
                remove_file(path)
                continue
            if (stored := load_or_discard(STEP_FORMAT, path)) is None:
                continue
            try:
                live = self.collector.recover(stored.info.key)
            except (NotFound, Malformed):
                for segment in self.disk.names(stored.info.key.folder):
                    self.disk.remove(f"{stored.info.key.folder}/{segment}")
                live = self.collector.open(stored.info, stored.placements)
            step = self._add(stored, live)
            live.draining = any(order.signal == signal.SIGKILL for order in stored.orders)
            if step.outcome:
                self.collector.close(live)

    def running(self, key: StepKey) -> HubStep:
        step = self.steps.get(key)
        if step is None or step.outcome:
            raise NotFound(f"step {key} is not running: `stepwire squeue -s` lists those that are")
        return step

    def save(self, step: HubStep) -> None:
        """On a full disk, tries again at each tick."""
        self._unsaved.discard(step.key)
        try:
            self._write(step.stored)
        except OSError:
            self._unsaved.add(step.key)

    def notice(
        self, step: HubStep, kind: str, text: str, tasks: list[int] | None = None, at_ns: int = 0
    ) -> None:
        if not step.outcome:
            now_ns = time.time_ns()
            self.collector.note(step.live, Notice(kind, text, at_ns or now_ns, tasks or []), now_ns)

    def order(self, step: HubStep, order: Order) -> None:
        orders = step.stored.orders
        if order.action != "resize":  # the next one makes up for a lost one
            order = msgspec.structs.replace(order, number=orders[-1].number + 1 if orders else 1)
            orders.append(order)
            if len(orders) > _KEPT_ORDERS:
                orders.remove(next((each for each in orders if each.action == "signal"), orders[0]))
            self.save(step)
        for route in step.routes.values():
            self._server.reply(route, 0, order)

    def terminate(
        self, step: HubStep, verdict: EarlyEnd | None, number: int, grace_seconds: float = 0
    ) -> None:
        """Ends the step's tasks. The first verdict stands; without one, their exit codes decide."""
        if step.outcome:
            return
        step.stored.verdict = step.stored.verdict or verdict
        order = Order("terminate", number, grace_seconds)
        if not any(msgspec.structs.replace(each, number=0) == order for each in step.stored.orders):
            self.order(step, order)
        if number == signal.SIGKILL:
            self.collector.drain(step.live)
        if not step.stored.launched:
            for source in step.state.sources:
                source.done = True
        self.try_end(step)

    def cancel(self, step: HubStep, number: int, grace_seconds: float = 0, why: str = "") -> None:
        state = "TIMEOUT" if why == "TIME LIMIT" else "CANCELLED"
        notice = cancel_notice(step.key, step.state.sources[0].node, why)
        step.cancelled_ns = step.cancelled_ns or time.time_ns()
        self.terminate(step, EarlyEnd(state, why.lower(), notice), number, grace_seconds)

    def lose(self, step: HubStep, source: int, reason: str) -> None:
        if step.state.sources[source].open and source not in step.given_up and not step.outcome:
            step.given_up.add(source)
            self.collector.note(step.live, SourceLost(source, reason), time.time_ns())

    def pin(self, step: HubStep, holder: int, position: int | None) -> None:
        self.collector.pin(step.live, holder, position)
        self._dispatcher.wake()
        self._release_if_free(step)

    def try_end(self, step: HubStep) -> None:
        """Syncs the journal once every source is through, and only then records the end."""
        if step.outcome or step.kept_open or step.awaits_ruling or not step.live.complete:
            return
        if step.phase is Phase.SYNCED:
            step.sealed_at = step.live.writer.end
            if self.collector.seal(step.live, step.decide_outcome()):
                if self.durable:
                    self.syncer.sync([step.live.writer.path], lambda error: None, final=False)
                self._ended(step)
        elif step.enter(Phase.SYNCING):
            verdict = step.stored.verdict
            if verdict and verdict.notice and all(each.kind != "cancel" for each in step.state.notices):
                self.notice(step, "cancel", verdict.notice, at_ns=step.cancelled_ns)
            writer = step.live.writer
            paths = [*step.unsynced, *writer.unsynced, writer.path, step.key.folder]
            if self.durable:
                self.syncer.sync(paths, partial(self._synced, step), final=True)
            else:
                self._synced(step, None)

    def abandon(self, step: HubStep, reason: str) -> None:
        """Ends a step whose journal cannot take an end record. Viewers are told that it is unfinished."""
        for source in step.state.sources:
            source.lost = source.lost or ("" if source.done else reason)
        step.stored.verdict = step.stored.verdict or EarlyEnd("FAILED", reason)
        self._ended(step)

    def sync_full_segments(self, live: LiveStep) -> None:
        step = self.steps[live.key]
        paths, live.writer.unsynced = live.writer.unsynced, []
        if not self.durable:
            return
        step.unsynced.update(paths)
        self.syncer.sync(
            paths, lambda error: None if error else step.unsynced.difference_update(paths), final=False
        )

    def tick(self) -> None:
        self.collector.tick(time.time_ns())
        for step in list(self.steps.values()):
            if step.key in self._unsaved:
                self.save(step)
            self.try_end(step)
            self._release_if_free(step)

    # The collector's outlet

    def reply(self, step: StepKey, source: int, message: Ack | Abandon) -> None:
        hosted = self.steps.get(step)
        if hosted and (route := hosted.routes.get(source)):
            self._server.reply(route, 0, message)

    def publish(self, topic: bytes, payload: bytes) -> None:
        self._server.publish(topic, payload)

    def recorded(self, step: LiveStep, source: int, event: Frame) -> None:
        hosted = self.steps[step.key]
        for callback in self.on_event:
            callback(hosted, event)
        if isinstance(event, SourceDone | SourceLost):
            self.try_end(hosted)

    def polled(self, step: LiveStep, poll: Poll) -> None:
        self._repeat_orders(self.steps[step.key], poll.source, poll.last_order)

    # Requests

    def _attach(self, call: Call, attach: Attach) -> None:
        step = self.steps.get(attach.step)
        if step is None or step.outcome:
            self._server.reply(call.peer.route, 0, Abandon())
            return
        step.check_sender(call, attach.source)
        step.routes[attach.source] = call.peer.route
        step.pids[attach.source] = attach.pid
        step.live.inflows[attach.source].heard = True
        self.collector.acknowledge(step.live, attach.source)
        self._repeat_orders(step, attach.source, 0)

    def _hold(self, call: Call, hold: Hold) -> Done:
        step = self.steps.get(hold.step)
        if step and hold.logger in step.live.pins:
            if hold.logger == OWNER_PIN:
                step.owner_silence = 0
            self.pin(step, hold.logger, hold.position)
        return Done()

    def _steer(self, call: Call, steer: Steer) -> Done:
        if steer.order.action == "terminate" and steer.step in self.steps:
            self.steps[steer.step].cancelled = True
        step, order = self.running(steer.step), steer.order
        if order.action != "terminate":
            self.order(step, order)
        elif not step.job_ending:  # its srun is signalled along with the job, and must not cut the grace
            self.cancel(step, order.signal, order.grace_seconds)
        return Done()

    def _repeat_orders(self, step: HubStep, source: int, done: int) -> None:
        if route := step.routes.get(source):
            for order in step.stored.orders:
                if order.number > done:
                    self._server.reply(route, 0, order)

    def _add(self, stored: StoredStep, live: LiveStep) -> HubStep:
        step = self.steps[live.key] = HubStep(stored, live)
        live.viewers = self.viewers.get(live.topic, 0)
        if stored.owner and not stored.detached:
            live.pins[OWNER_PIN] = 0 if stored.spec.pinned else END
        return step

    def _synced(self, step: HubStep, error: OSError | None) -> None:
        if error:
            self.notice(step, "journal", f"the journal could not be synced to disk: {error.strerror}")
        step.enter(Phase.SYNCED)
        self.try_end(step)

    def _ended(self, step: HubStep) -> None:
        step.enter(Phase.ENDED)
        step.outcome = step.state.outcome or step.decide_outcome()
        step.live.over_quota = False
        if not step.spec.pinned:
            step.live.pins.pop(OWNER_PIN, None)
        self.collector.close(step.live)
        for callback in self.on_ended:
            callback(step)
        self._dispatcher.wake()
        self._release_if_free(step)

    def _release_if_free(self, step: HubStep) -> None:
        if not step.live.pins and step.enter(Phase.RELEASED):
            self.steps.pop(step.key, None)
            for callback in self.on_released:
                callback(step)
            self._unsaved.discard(step.key)
            remove_file(self._path(step.key))

    def _path(self, key: StepKey) -> str:
        return f"{self._home.steps}/{key.folder.replace('/', '.')}"

    def _write(self, stored: StoredStep) -> None:
        replace_file(self._path(stored.info.key), STEP_FORMAT.dumps(stored))
