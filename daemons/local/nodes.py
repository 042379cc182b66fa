"""The controller's view of its nodes: it launches through their agents until each source has joined."""

from collections.abc import Callable, Mapping

from stepwire.daemons.hub.dispatch import NODES, Call
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import HubStep
from stepwire.fabric.net.server import Peer
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.hostlist import check_node_name, natural_key
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import AgentReply, AgentReport, Launch

_ROLL_CALL_SECONDS = 3.0
_REPORTS_AS_PROOF = 3
"""One report may have been on its way since before the launch."""


class Node:
    def __init__(self, cpus: int) -> None:
        self.cpus = cpus
        self.peer: Peer | None = None
        self.report: AgentReport | None = None
        self.silence = 0.0
        self.unreported: dict[StepKey, int] = {}
        """For steps that have begun here, how many reports in a row have left them out."""
        self.launching: dict[HubStep, int] = {}
        """Steps whose source here has not joined yet."""


class NodeTable:
    def __init__(self, hub: Hub, cpus: Mapping[str, int], on_change: Callable[[], None]) -> None:
        self.nodes = {name: Node(count) for name, count in cpus.items()}
        self.stopping = False
        self._hub = hub
        self._on_change = on_change
        self._roll_call_seconds = _ROLL_CALL_SECONDS
        hub.dispatcher.on(AgentReport, self._report, NODES)
        hub.on_tick.append(self._tick)

    @property
    def settled(self) -> bool:
        """Every agent has had its chance to report, so that placement is not a matter of luck."""
        return self._roll_call_seconds <= 0 or all(node.peer for node in self.nodes.values())

    def is_up(self, name: str) -> bool:
        node = self.nodes[name]
        return node.peer is not None and node.silence < self._hub.settings.node_silence_seconds

    def is_local(self, name: str) -> bool:
        """Whether it surely sees the files that this process sees."""
        node = self.nodes.get(name)
        return bool(node and node.peer and node.peer.identity.role != "node")

    def launch(self, step: HubStep) -> None:
        for source, known in enumerate(step.state.sources):
            if known.open and not known.joined_ns and (node := self.nodes.get(known.node)):
                node.launching[step] = source
                self._send_launch(node, step)

    def stop_agents(self) -> None:
        self.stopping = True
        for node in self.nodes.values():
            if node.peer:
                self._hub.dispatcher.tell(node.peer, AgentReply(stop=True))

    def _send_launch(self, node: Node, step: HubStep) -> None:
        stored, source = step.stored, node.launching[step]
        placement = stored.placements[source]
        if node.peer:
            launch = Launch(
                step.key,
                source,
                placement.node,
                placement.tasks,
                stored.spec,
                stored.facts,
                stored.script,
                stored.output_paths,
            )
            self._hub.dispatcher.tell(node.peer, launch)

    def _report(self, call: Call, report: AgentReport) -> None:
        identity = call.peer.identity
        if identity.role == "node" and identity.name != report.node:
            raise StepwireError(f"this key is for node {identity.name} only")
        if report.node not in self.nodes:
            check_node_name(report.node)
            names = sorted([*self.nodes, report.node], key=natural_key)
            self.nodes = {name: self.nodes.get(name) or Node(report.cpus) for name in names}
        node, was_up = self.nodes[report.node], self.is_up(report.node)
        node.peer, node.report, node.cpus, node.silence = call.peer, report, report.cpus, 0
        self._account(node, report)
        forget = [key for key, _ in report.ended if self._open_source(key, report.node) is None]
        self._hub.dispatcher.tell(call.peer, AgentReply(forget, self.stopping))
        if not was_up:
            self._on_change()

    def _account(self, node: Node, report: AgentReport) -> None:
        for key, _ in report.running:  # a stepd that is merely slow or stopped is not lost
            if found := self._open_source(key, report.node):
                found[0].live.inflows[found[1]].heard = True
        for key, how in report.ended:
            if self._open_source(key, report.node):
                self._hub.take_output()  # its last batches may still be in our queue
            if found := self._open_source(key, report.node):
                self._hub.step_table.lose(*found, how)
        known = {key for key, _ in report.running} | {key for key, _ in report.ended}
        self._lose_unreported(node, report.node, known)
        for step, source in list(node.launching.items()):
            state = step.state.sources[source]
            if step.key in known or state.joined_ns or not state.open:
                del node.launching[step]
            else:
                self._send_launch(node, step)

    def _lose_unreported(self, node: Node, name: str, known: set[StepKey]) -> None:
        """An agent that knows nothing of a silent step, as after a reboot, proves that its tasks are gone."""
        before, node.unreported = node.unreported, {}
        for key in self._hub.step_table.steps.keys() - known:
            if found := self._open_source(key, name):
                step, source = found
                if step.state.sources[source].joined_ns and step.silences[source] > limits.HEARTBEAT_SECONDS:
                    node.unreported[key] = before.get(key, 0) + 1
                    if node.unreported[key] >= _REPORTS_AS_PROOF:
                        self._hub.step_table.lose(step, source, "its agent is back without it")

    def _open_source(self, key: StepKey, node: str) -> tuple[HubStep, int] | None:
        step = self._hub.step_table.steps.get(key)
        source = step.source_on.get(node) if step and not step.outcome else None
        return (step, source) if step and source is not None and step.state.sources[source].open else None

    def _tick(self, seconds: float, now: float) -> None:
        for node in self.nodes.values():
            node.silence += seconds
        if self._roll_call_seconds > 0:
            self._roll_call_seconds -= seconds
            self._on_change()
