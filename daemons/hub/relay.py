"""What a hub only passes along between clients and nodes: input and probes."""

import zmq

from stepwire.daemons.hub.dispatch import NODES, VIEWERS, Call, Dispatcher
from stepwire.daemons.hub.step_table import StepTable
from stepwire.fabric.net.server import Server
from stepwire.schemas import wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.messages import (
    InputChunk,
    InputReceipt,
    Probe,
    ProbeAnswer,
    ProbeReport,
    Reply,
    Waiting,
)
from stepwire.schemas.status import TaskProbe

_REMEMBERED_FEEDERS = 64
_PROBES = 32
_PROBE_SECONDS = 2.5
_STACKS_SECONDS = 8.0


class InputRelay:
    """Holds no input: the sender keeps it until the nodes have passed it on."""

    def __init__(self, step_table: StepTable, server: Server, dispatcher: Dispatcher) -> None:
        self._step_table = step_table
        self._server = server
        dispatcher.on(InputChunk, self._take_input)
        dispatcher.on(InputReceipt, self._fed, NODES)

    def _take_input(self, call: Call, input_chunk: InputChunk) -> None:
        step = self._step_table.running(input_chunk.step)
        step.senders[input_chunk.sender] = call.peer.route
        if len(step.senders) > _REMEMBERED_FEEDERS:
            del step.senders[next(iter(step.senders))]
        message = zmq.Frame(wire.encode(Reply(0, input_chunk)))
        # Where srun speaks for a node, that stays open after its tasks' end. The sender's polls find out.
        reading = None if input_chunk.data else {t.source for t in step.state.tasks.values() if not t.exit}
        for source, known in enumerate(step.state.sources):
            if not known.open or (known.joined_ns and reading is not None and source not in reading):
                self._server.reply(
                    call.peer.route, 0, InputReceipt(step.key, source, input_chunk.sender, 0, closed=True)
                )
            elif route := step.routes.get(source):
                self._server.send(route, message)
            else:
                step.ready_for_probe()  # has a helper started where tasks have no publisher

    def _fed(self, call: Call, receipt: InputReceipt) -> None:
        step = self._step_table.running(receipt.step)
        step.check_sender(call, receipt.source)
        if route := step.senders.get(receipt.sender):
            self._server.reply(route, 0, receipt)


class _Gathering:
    def __init__(self, sources: set[int], seconds: float) -> None:
        self.missing = sources
        self.seconds_left = seconds
        self.tasks: list[TaskProbe] = []


class ProbeRelay:
    """Answers with what the nodes said in time."""

    def __init__(self, step_table: StepTable, server: Server, dispatcher: Dispatcher) -> None:
        self._step_table = step_table
        self._server = server
        self._dispatcher = dispatcher
        self._gatherings: dict[tuple[int, bool], _Gathering] = {}
        dispatcher.on(Probe, self._probe, VIEWERS)
        dispatcher.on(ProbeAnswer, self._answer, NODES)

    def tick(self, seconds: float) -> None:
        for key, gathering in list(self._gatherings.items()):
            gathering.seconds_left -= seconds
            if gathering.seconds_left < -_PROBE_SECONDS:
                del self._gatherings[key]
            self._dispatcher.wake()

    def _probe(self, call: Call, probe: Probe) -> ProbeReport | Waiting:
        if probe.stacks and call.peer.identity.role != "owner":
            raise StepwireError("a viewer's key may not read stacks: leave out --stacks")
        return self.gather(probe)

    def gather(self, probe: Probe) -> ProbeReport | Waiting:
        """To be repeated until it gives the report."""
        gathering = self._gatherings.get((probe.token, probe.stacks))
        if gathering is None:
            step = self._step_table.running(probe.step)
            if len(self._gatherings) >= _PROBES or (probe.asked and not step.ready_for_probe()):
                return Waiting()
            routes = {
                source: route for source, route in step.routes.items() if step.state.sources[source].open
            }
            gathering = _Gathering(set(routes), _STACKS_SECONDS if probe.stacks else _PROBE_SECONDS)
            self._gatherings[probe.token, probe.stacks] = gathering
            for route in routes.values():
                self._server.reply(route, 0, probe)
        if gathering.missing and gathering.seconds_left > 0:
            return Waiting()
        return ProbeReport(self._gatherings.pop((probe.token, probe.stacks)).tasks)

    def _answer(self, call: Call, answer: ProbeAnswer) -> None:
        self._step_table.running(answer.step).check_sender(call, answer.source)
        gathering = self._gatherings.get((answer.token, True)) or self._gatherings.get((answer.token, False))
        if gathering and answer.source in gathering.missing:
            gathering.missing.remove(answer.source)
            gathering.tasks += answer.tasks
            self._dispatcher.wake()
