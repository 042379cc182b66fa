"""What a hub only passes along between clients and nodes: input and probes."""

import zmq

from stepwire.daemons.hub.dispatch import NODES, VIEWERS, Call, Dispatcher
from stepwire.daemons.hub.steps import StepHost
from stepwire.fabric.net.server import Server
from stepwire.schemas import wire
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.messages import Fed, Feed, Probe, ProbeAnswer, ProbeReport, Reply, Waiting
from stepwire.schemas.status import TaskProbe

_REMEMBERED_FEEDERS = 64
_PROBES = 32
_PROBE_SECONDS = 2.5
_STACKS_SECONDS = 8.0


class InputRelay:
    """Holds no input: the feeder keeps it until the nodes have passed it on."""

    def __init__(self, host: StepHost, server: Server, dispatcher: Dispatcher) -> None:
        self._host = host
        self._server = server
        dispatcher.on(Feed, self._feed)
        dispatcher.on(Fed, self._fed, NODES)

    def _feed(self, call: Call, feed: Feed) -> None:
        step = self._host.running(feed.step)
        step.feeders[feed.feeder] = call.peer.route
        if len(step.feeders) > _REMEMBERED_FEEDERS:
            del step.feeders[next(iter(step.feeders))]
        message = zmq.Frame(wire.encode(Reply(0, feed)))
        for source, known in enumerate(step.state.sources):
            if not known.open:
                self._server.reply(call.peer.route, 0, Fed(step.key, source, feed.feeder, 0, closed=True))
            elif route := step.routes.get(source):
                self._server.send(route, message)

    def _fed(self, call: Call, fed: Fed) -> None:
        step = self._host.running(fed.step)
        step.check_sender(call, fed.source)
        if route := step.feeders.get(fed.feeder):
            self._server.reply(route, 0, fed)


class _Gathering:
    def __init__(self, sources: set[int], seconds: float) -> None:
        self.missing = sources
        self.seconds_left = seconds
        self.tasks: list[TaskProbe] = []


class ProbeRelay:
    """Answers with what the nodes said in time."""

    def __init__(self, host: StepHost, server: Server, dispatcher: Dispatcher) -> None:
        self._host = host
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
            step = self._host.running(probe.step)
            if len(self._gatherings) >= _PROBES or not step.ready_for_probe():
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
        self._host.running(answer.step).check_sender(call, answer.source)
        gathering = self._gatherings.get((answer.token, True)) or self._gatherings.get((answer.token, False))
        if gathering and answer.source in gathering.missing:
            gathering.missing.remove(answer.source)
            gathering.tasks += answer.tasks
            self._dispatcher.wake()
