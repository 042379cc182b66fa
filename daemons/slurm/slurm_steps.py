"""The steps of a real Slurm in a collector. Nodes open them and bring the output; srun says how they end."""

import os
import time
from collections.abc import Callable
from functools import partial

from stepwire.daemons.host import processes
from stepwire.daemons.hub.dispatch import NODES, Call
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import OWNER_PIN, HubStep
from stepwire.daemons.slurm.archive import Archiver
from stepwire.daemons.slurm.job_folder import JobFolder, LaunchRecord
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.frames import Exit, Frame, Notice, SourceDone, SourceJoined, StreamEnded
from stepwire.schemas.ids import BATCH, STDERR, STDOUT, task_stream
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.messages import Abandon, JoinStep, SrunReport, StepNews, StepStarted
from stepwire.schemas.specs import StepSpec
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.stored import EarlyEnd, StoredStep

_STRAGGLER_SECONDS = 0.3
_REPEAT_SECONDS = 0.5
_HELPER_SECONDS = 10.0
_KILLED = "Slurm killed the step on {}, its publisher too: output of the last milliseconds may be missing"
_SILENT_RANK_SECONDS = 10.0
_RANK_VANISHED = "a rank on {} was killed together with its tap: its last output may be missing"
_NOT_TAKEN = "the collector was away or its folder full when the step ended on {}: srun's output has the rest"
_NEVER_JOINED = "nothing was heard of its tasks"
_UNATTENDED = "its srun was killed, so how its tasks ended is not known"


class _Launch:
    """One srun, and its step once a node has named that."""

    def __init__(self, token: int, record: LaunchRecord) -> None:
        self.token = token
        self.record = record
        self.step: HubStep | None = None
        self.route: bytes | None = None
        self.told = StepNews()
        self.unpublished: set[int] = set()
        self.over_since: float | None = None
        """When the real srun was known to have ended."""
        self.cut_text = _KILLED
        self.released = False
        self.let_go_at = 0.0
        self.probed_at: float | None = None


class SlurmSteps:
    def __init__(
        self, hub: Hub, folder: JobFolder, archiver: Archiver, describe: Callable[[JoinStep], JobFacts]
    ) -> None:
        """`describe` is told of each new step before it opens, and may refuse it."""
        self._hub = hub
        self._step_table = hub.step_table
        self._folder = folder
        self._archiver = archiver
        self._describe = describe
        self._launches: dict[int, _Launch] = {}
        hub.dispatcher.on(JoinStep, self._join, NODES)
        hub.dispatcher.on(SrunReport, self._report)

    def recover(self) -> None:
        for step in list(self._step_table.steps.values()):
            if launch := self._find(step.stored.token):
                self._adopt(launch, step)

    def tick(self) -> None:
        for token in self._folder.launch_tokens():
            if launch := self._find(token):
                self._watch_processes(launch)
                if launch.probed_at:
                    self._hub.dispatcher.wake()

    def advance(self) -> None:
        """To be called after each turn of the hub."""
        now = time.monotonic()
        for launch in list(self._launches.values()):
            if launch.step and launch.record.holds_tasks and now >= launch.let_go_at:
                self._let_nodes_go(launch, launch.step, now)
            if launch.step and launch.over_since is not None and not launch.step.outcome:
                self._close(launch, launch.step, now - launch.over_since)
            if launch.released and not (launch.step and not launch.step.outcome):
                del self._launches[launch.token]
                self._folder.forget_launch(launch.token)
            elif launch.route and (news := self._news(launch)) != launch.told:
                launch.told = news
                self._hub.server.reply(launch.route, 0, news)

    def end(self, verdict: EarlyEnd, cut_text: str, exit: Exit, *, script: bool) -> None:
        """Closes the script's journal, or those of all other steps, whatever still runs."""
        for launch in self._launches.values():
            step = launch.step
            self._take_left_exit(launch)
            if step and (step.key.step == BATCH) == script and launch.over_since is None:
                step.stored.verdict, step.exit = step.stored.verdict or verdict, exit
                launch.over_since, launch.cut_text = time.monotonic(), cut_text
                launch.unpublished.clear()

    def _let_nodes_go(self, launch: _Launch, step: HubStep, now: float) -> None:
        """Once all tasks have ended, or if the end of some would not be heard of."""
        state = step.state
        ended = len(state.tasks) == state.info.task_count and all(each.exit for each in state.tasks.values())
        if ended or launch.unpublished or any(source.lost for source in state.sources):
            launch.let_go_at = now + _REPEAT_SECONDS
            for route in step.routes.values():
                self._hub.server.reply(route, 0, Abandon())

    def _find(self, token: int) -> _Launch | None:
        if token not in self._launches and (record := self._folder.launch(token)):
            self._launches[token] = _Launch(token, record)
        return self._launches.get(token)

    def _adopt(self, launch: _Launch, step: HubStep) -> None:
        launch.step = step
        # Until the real srun has ended, whose exit code counts.
        step.held_open = step.key.step != BATCH and not launch.record.tapped
        step.live.diverts, step.live.relayed = True, launch.record.prints
        if launch.record.prints:
            step.live.pins[OWNER_PIN] = 0
        if launch.record.may_have_helper:
            step.ready_for_probe = partial(self._has_helper, launch, step)

    def _has_helper(self, launch: _Launch, step: HubStep) -> bool:
        """The first probe has srun start one. Nodes that it has not reached in time go unexamined."""
        now = time.monotonic()
        launch.probed_at = launch.probed_at or now
        attached = len(step.routes) == len(step.state.sources)
        return attached or now - launch.probed_at > _HELPER_SECONDS

    def _open(self, join: JoinStep) -> HubStep:
        launch = self._find(join.launch)
        if launch is None:
            raise NotFound(f"no srun of this collector has started step {join.step}")
        if launch.step is None:
            record = launch.record
            stored = StoredStep(
                info=StepInfo(
                    key=join.step,
                    name=record.name,
                    task_count=join.task_count,
                    started_ns=time.time_ns(),
                    privacy=record.privacy,
                ),
                placements=[Placement()] * join.source_count,
                spec=StepSpec(
                    name=record.name,
                    process=record.context,
                    guard=record.guard,
                    warn_silent_seconds=record.warn_silent_seconds,
                ),
                facts=self._describe(join),
                token=join.launch,
                run="slurm",
                launched=True,
                detached=record.detached,
                started_clock=time.monotonic(),
            )
            self._adopt(launch, self._step_table.open(stored))
        assert launch.step
        if launch.step.key != join.step or join.source >= len(launch.step.state.sources):
            raise StepwireError(f"this srun has started step {launch.step.key}")
        return launch.step

    def _join(self, call: Call, join: JoinStep) -> StepStarted:
        return StepStarted(self._open(join).key)

    def _report(self, call: Call, report: SrunReport) -> StepNews:
        launch = self._find(report.launch)
        if launch is None:
            return StepNews(archiving=False)
        launch.route = call.peer.route
        recorded = all(map(self._place, report.joins))
        if step := launch.step:
            if not step.outcome and recorded:
                collector, now_ns = self._step_table.collector, time.time_ns()
                recorded = all(collector.relay(step.live, batch, now_ns) for batch in report.batches)
            if OWNER_PIN in step.live.pins:
                self._step_table.pin(step, OWNER_PIN, report.position)
            if report.ending and not step.stored.verdict:
                step.stored.verdict = EarlyEnd(*report.ending)
        if not recorded:
            raise StepwireError("the collector's folder is full")
        launch.unpublished.update(report.unpublished)
        if report.exit and launch.over_since is None:
            launch.over_since = time.monotonic()
            if step:
                worst = step.state.worst_exit()  # it tells a signal from a code, which srun's does not
                step.exit = worst if worst.shell_code == report.exit.shell_code else report.exit
        launch.released = report.position is None and launch.over_since is not None
        launch.told = self._news(launch)
        return launch.told

    def _place(self, join: JoinStep) -> bool:
        """For a node that has introduced itself through Slurm's path."""
        step = self._open(join)
        if step.outcome or step.state.sources[join.source].joined_ns:
            return True
        tasks = [task for task in join.tasks if task < step.state.info.task_count]
        joined = SourceJoined(join.node, tasks, time.time_ns())
        return self._step_table.collector.speak_for(step.live, join.source, [joined], joined.time_ns)

    def _news(self, launch: _Launch) -> StepNews:
        step = launch.step
        if step is None:
            return StepNews(archiving=False)
        failing = bool(self._archiver.trouble or step.live.trouble)
        # A step that nobody pins leaves the spool, and the archiver, as soon as it is archived.
        left = step.outcome and not os.path.isdir(f"{self._folder.spool}/{step.key.folder}")
        return StepNews(
            step.key,
            terminating=any(order.action == "terminate" for order in step.stored.orders),
            listed=failing or self._archiver.copied(step.key) > 0,
            archiving=not (self._archiver.complete(step.key) or left or launch.released),
            ended=step.outcome is not None,
            failing=failing,
            probed=launch.probed_at is not None,
        )

    def _take_left_exit(self, launch: _Launch) -> None:
        if launch.step and launch.over_since is None and (exit := self._folder.left_exit(launch.token)):
            launch.step.exit, launch.over_since, launch.cut_text = exit, time.monotonic(), _NOT_TAKEN
            launch.unpublished.clear()

    def _watch_processes(self, launch: _Launch) -> None:
        step, record = launch.step, self._folder.launch(launch.token) or launch.record
        self._take_left_exit(launch)
        if step:
            step.stored.detached = record.detached
            for source in launch.unpublished & set(range(len(step.live.inflows))):
                step.live.inflows[source].heard = True
        if record.tapped and step and not step.outcome:
            silences = (step.silences[index] for index, each in enumerate(step.state.sources) if each.open)
            if min(silences, default=0) > _SILENT_RANK_SECONDS and launch.over_since is None:
                launch.over_since, launch.cut_text = time.monotonic(), _RANK_VANISHED
            return
        if any(processes.is_alive(each) is not False for each in record.attendants):
            return
        if step:
            step.live.relayed = False
            self._step_table.pin(step, OWNER_PIN, None)
        if processes.is_alive(record.launcher) is False:
            launch.released = True
            if launch.over_since is None:
                launch.over_since = time.monotonic()
                if step and any(not task.exit for task in step.state.tasks.values()):
                    step.stored.verdict = step.stored.verdict or EarlyEnd("FAILED", _UNATTENDED)
                    step.exit = Exit(code=1)

    def _close(self, launch: _Launch, step: HubStep, over_seconds: float) -> None:
        for index, source in enumerate(step.state.sources):
            if source.open and index in launch.unpublished:
                self._close_source(step, index, "")
            elif source.open and over_seconds > _STRAGGLER_SECONDS:
                if source.joined_ns:
                    self._close_source(step, index, launch.cut_text.format(source.node))
                else:
                    self._step_table.lose(step, index, _NEVER_JOINED)
        step.held_open = False
        self._step_table.try_end(step)

    def _close_source(self, step: HubStep, source: int, cut_text: str) -> None:
        state, now_ns = step.state, time.time_ns()
        tasks = [task for task, known in state.tasks.items() if known.source == source]
        streams = {task_stream(task, channel) for task in tasks for channel in (STDOUT, STDERR)}
        streams |= {stream for stream in state.streams if state.source_of(stream) == source}
        frames: list[Frame] = [Notice("cut", cut_text, now_ns, tasks)] if cut_text else []
        for stream in sorted(streams):
            known = state.streams.get(stream)
            if not (known and known.ended):
                frames.append(StreamEnded(stream, known.size if known else 0))
        self._step_table.collector.speak_for(step.live, source, [*frames, SourceDone()], now_ns)
