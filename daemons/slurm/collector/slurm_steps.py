"""The steps of a real Slurm in a collector. Nodes open them and bring the output; srun says how they end."""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.hub.dispatch import NODES, Call
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import OWNER_PIN, HubStep
from stepwire.daemons.slurm import launch_folder as news
from stepwire.daemons.slurm.archive.archiver import Archiver
from stepwire.daemons.slurm.archive.unjournalled import note_unjournalled
from stepwire.daemons.slurm.clusters import StateFolder
from stepwire.daemons.slurm.collector.closing import close_sources
from stepwire.daemons.slurm.collector.launch_state import LaunchState
from stepwire.daemons.slurm.job_folder import JobFolder
from stepwire.schemas.errors import NotFound, StepwireError
from stepwire.schemas.frames import Exit, Frame, Notice, Output, SourceJoined
from stepwire.schemas.ids import BATCH, LAUNCHER, task_stream
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.messages import (
    Abandon,
    HeldOutput,
    JoinStep,
    SrunReport,
    StepNews,
    StepStarted,
    Waiting,
)
from stepwire.schemas.patterns import expand_path
from stepwire.schemas.specs import StepSpec
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.stored import EarlyEnd, StoredStep

_STRAGGLER_SECONDS = 0.3
_REPEAT_SECONDS = 0.5
_HELPER_SECONDS = 10.0
_ORDER_SECONDS = 3.0
"""How long the publishers have to end a step, before the real srun is told to. That would kill them too."""
_ARCHIVE_SECONDS = 30.0
_SILENT_RANK_SECONDS = 10.0
_JOIN_SECONDS = 60.0
_RANK_VANISHED = "a rank on {} was killed together with its tap: its last output may be missing"
_ENDED_EARLY = "Slurm ended the step before they were heard. The job's own output has whatever they wrote"
_UNHEARD = (
    "Stepwire cannot be started there, or cannot reach the collector: set STEPWIRE_NODE_PYTHON to a Python "
    "that has it, or STEPWIRE_LISTEN and STEPWIRE_PORTS to an interface and ports that the nodes can reach. "
    "A file server that hangs has the same effect"
)


class SlurmSteps:
    def __init__(
        self,
        hub: Hub,
        folder: JobFolder,
        archiver: Archiver,
        describe: Callable[[JoinStep], JobFacts],
        state: StateFolder,
    ) -> None:
        """`describe` is told of each new step before it opens, and may refuse it."""
        self._hub = hub
        self._step_table = hub.step_table
        self._folder = folder
        self._archiver = archiver
        self._describe = describe
        self._state = state
        self._launches: dict[int, LaunchState] = {}
        with suppress(FileExistsError):
            os.mkfifo(f"{folder.path}/{news.WAKE}", 0o600)
        self._woken = os.open(f"{folder.path}/{news.WAKE}", os.O_RDWR | os.O_NONBLOCK)
        hub.readers[self._woken] = self._wake
        hub.step_table.on_event.append(self._recorded)
        hub.dispatcher.on(JoinStep, self._join, NODES)
        hub.dispatcher.on(SrunReport, self._report)
        hub.dispatcher.on(HeldOutput, self._take_container_output, NODES)

    def recover(self) -> None:
        for step in list(self._step_table.steps.values()):
            if launch := self._find(step.stored.token):
                self._adopt(launch, step)
                launch.look(self._step_table)

    def tick(self) -> None:
        for token in self._folder.launch_tokens():
            self._find(token)
        for launch in list(self._launches.values()):
            launch.look(self._step_table)
            self._watch(launch)

    def advance(self) -> None:
        """To be called after each turn of the hub."""
        now = time.monotonic()
        for launch in self._launches.values():
            step = launch.step
            if step and launch.record.holds_tasks and now >= launch.let_go_at:
                self._let_nodes_go(launch, step, now)
            if step and launch.over_since is not None and not step.outcome:
                self._close(launch, step, now - launch.over_since)
            if launch.record.facts and news.DONE not in launch.told:
                self._tell_srun(launch, now)
        for token in [token for token, launch in self._launches.items() if launch.is_through]:
            del self._launches[token]
            self._folder.forget_launch(token)

    def end(self, verdict: EarlyEnd, cut_text: str, exit: Exit, *, script: bool) -> None:
        """Closes the script's journal, or those of all other steps, whatever still runs."""
        for launch in self._launches.values():
            step = launch.step
            launch.look(self._step_table)
            if step and (step.key.step == BATCH) == script and launch.over_since is None:
                step.stored.verdict, step.exit = step.stored.verdict or verdict, exit
                launch.over_since, launch.cut_text = time.monotonic(), cut_text

    def _wake(self) -> None:
        for token in set(processes.read_available(self._woken).split()):
            if token.isdigit() and (launch := self._find(int(token))):
                launch.look(self._step_table)

    def _find(self, token: int) -> LaunchState | None:
        if token not in self._launches and (record := self._folder.launch(token)):
            self._launches[token] = LaunchState(news.LaunchFolder(self._folder.path, token), record)
        return self._launches.get(token)

    def _let_nodes_go(self, launch: LaunchState, step: HubStep, now: float) -> None:
        """Once all tasks have ended, or if the end of some would not be heard of."""
        state = step.state
        ended = len(state.tasks) == state.info.task_count and all(each.exit for each in state.tasks.values())
        unheard = any(
            source.open
            and step.silences[index] > (_SILENT_RANK_SECONDS if source.joined_ns else _ORDER_SECONDS)
            for index, source in enumerate(state.sources)
        )
        if ended or unheard or not any(source.open for source in state.sources):
            launch.let_go_at = now + _REPEAT_SECONDS
            for route in step.routes.values():
                self._hub.server.reply(route, 0, Abandon())

    def _adopt(self, launch: LaunchState, step: HubStep) -> None:
        launch.step, record = step, launch.record
        launch.folder.note_journalled()
        step.kept_open = record.facts is not None  # until the real srun has ended, whose exit code counts
        step.live.runs_on = not record.carried
        if not record.parented:
            step.ready_for_probe = partial(self._has_helper, launch, step)

    def _has_helper(self, launch: LaunchState, step: HubStep) -> bool:
        """The first probe has srun start one. Nodes that it has not reached in time go unexamined."""
        now = time.monotonic()
        launch.probed_at = launch.probed_at or now
        attached = len(step.routes) == len(step.state.sources)
        return attached or now - launch.probed_at > _HELPER_SECONDS

    def _open(self, join: JoinStep, mixed: bool = False) -> HubStep:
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
                    mixed=mixed,
                    privacy=record.privacy,
                    time_limit_seconds=record.time_limit_seconds,
                ),
                placements=[Placement()] * join.source_count,
                spec=StepSpec(
                    name=record.name,
                    process=record.context,
                    guard=record.guard,
                    warn_silent_seconds=record.warn_silent_seconds,
                    on_disconnect=record.on_disconnect,
                    pinned=record.prints,
                ),
                facts=self._describe(join),
                token=join.launch,
                owner=record.owner,
                run="slurm",
                logger=join.launch if record.logger else 0,
                launched=True,
                detached=record.facts is not None and record.owner is None,
                started_clock=time.monotonic(),
            )
            self._adopt(launch, self._step_table.open(stored))
            if record.logger and record.facts:
                facts = replace(record.facts, id=join.step.job, attempt=join.step.attempt)
                self._hub.loggers.start(facts, join.step, record.logger, join.launch)
        assert launch.step
        if launch.step.key != join.step or join.source >= len(launch.step.state.sources):
            raise StepwireError(f"this srun has started step {launch.step.key}")
        return launch.step

    def _join(self, call: Call, join: JoinStep) -> StepStarted:
        return StepStarted(self._open(join).key)

    def _report(self, call: Call, report: SrunReport) -> StepNews | Waiting:
        launch = self._find(report.launch)
        if launch is None:
            return StepNews(archiving=False)
        launch.task_offsets = report.task_offsets
        recorded = all(self._place(join, report.mixed) for join in report.joins)
        if (step := launch.step) is None:
            return StepNews(archiving=False)
        if report.batch and recorded and not step.outcome:
            if step.live.stalled:
                return Waiting()
            recorded = self._step_table.collector.report(step.live, report.batch, time.time_ns())
        if not recorded:
            raise StepwireError("the collector's folder is full")
        for inflow in step.live.inflows if not launch.record.parented else ():
            inflow.heard = True
        if report.last:
            launch.cut_text = ""
        return StepNews(
            archiving=self._is_archiving(step),
            failing=self._is_failing(step),
            ended=step.outcome is not None,
            probed=launch.probed_at is not None,
        )

    def _take_container_output(self, call: Call, output: HeldOutput) -> StepNews | Waiting:
        launch, now = self._find(output.launch), time.monotonic()
        if launch is None or launch.over_since is not None:
            return StepNews(ended=True)
        launch.is_ending |= output.last
        mixed = len(output.joins) > 1
        recorded = all(self._place(join, mixed) for join in output.joins)
        if (step := launch.step) and output.joins and recorded and not step.outcome:
            source = output.joins[0].source
            launch.helpers |= {source: now} if output.by_helper else {}
            stream, is_helped = (
                task_stream(source, output.channel),
                now - launch.helpers.get(source, -math.inf) < _ORDER_SECONDS,
            )
            known = step.state.streams.get(stream)
            start = max(output.offset, known.size if known else 0)
            if (data := memoryview(output.data)[start - output.offset :]) and not (
                output.inexact and is_helped
            ):
                if step.live.stalled:
                    return Waiting()
                frame = Output(stream, start, time.time_ns(), data, LAUNCHER if mixed else None)
                recorded = self._step_table.collector.speak_for(step.live, source, [frame], frame.time_ns)
        if not recorded:
            raise StepwireError("the collector's folder is full")
        return StepNews(ended=launch.is_ending)

    def _place(self, join: JoinStep, mixed: bool) -> bool:
        """For a node that has no publisher."""
        step = self._open(join, mixed)
        if step.outcome or step.state.sources[join.source].joined_ns:
            return True
        tasks = [task for task in join.tasks if task < step.state.info.task_count]
        joined = SourceJoined(join.node, tasks, time.time_ns())
        return self._step_table.collector.speak_for(step.live, join.source, [joined], joined.time_ns)

    def _is_failing(self, step: HubStep) -> bool:
        return bool(self._archiver.trouble or step.live.trouble)

    def _is_archiving(self, step: HubStep) -> bool:
        """A step that nobody pins leaves the spool, and the archiver, as soon as it is archived."""
        left = step.outcome and not os.path.isdir(f"{self._folder.spool}/{step.key.folder}")
        return not (left or self._archiver.complete(step.key))

    def _recorded(self, step: HubStep, event: Frame) -> None:
        if isinstance(event, Notice) and (launch := self._launches.get(step.stored.token)):
            launch.pass_on(event)

    def _tell_srun(self, launch: LaunchState, now: float) -> None:
        step, record, over = launch.step, launch.record, launch.over_since
        assert record.facts
        if step is None:
            if over is not None:
                self._mourn(launch, record.facts.id)
            return
        if news.STEP not in launch.told:
            launch.tell(news.STEP, b"%d %d %d" % (step.key.job, step.key.step, step.key.attempt))
        if news.LISTED not in launch.told and (self._is_failing(step) or self._archiver.copied(step.key)):
            launch.tell(news.LISTED)
        if record.errors and news.ERRORS not in launch.told and (node := step.state.sources[0].node):
            facts = replace(record.facts, id=step.key.job)
            launch.tell(news.ERRORS, expand_path(record.errors, facts, step.key.step, node=node))
        if over is not None:
            self._let_srun_end(launch, step, now - over)

    def _let_srun_end(self, launch: LaunchState, step: HubStep, over_seconds: float) -> None:
        record = launch.record
        summary = launch.endings.worth_a_summary or (record.carried and step.state.worst_exit().failed)
        summary = summary and step.state.info.task_count > 1 and not (record.quiet or launch.was_cancelled)
        # A batch job's end waits for the state folder, so its steps need not. The summary is read from there.
        needs_archive = summary or not self._folder.has_script()
        given_up = over_seconds > (1 if self._is_failing(step) else _ARCHIVE_SECONDS)
        if step.outcome and self._hub.loggers.writing(step):
            return
        if given_up or (step.outcome and not (needs_archive and self._is_archiving(step))):
            if step.stored.file_error:
                launch.tell(news.FAILED, step.stored.file_error.encode(errors="replace"))
            if summary and not given_up:
                launch.tell(news.SUMMARY)
            launch.tell(news.DONE)

    def _mourn(self, launch: LaunchState, job: int) -> None:
        """The real srun has ended, and no node has named its step."""
        if launch.ran_tasks and not launch.folder.was_journalled():
            launch.warn(f"this step is in no journal, as nothing was heard from its nodes. {_UNHEARD}")
            if job:
                note_unjournalled(self._state, job, "nothing was heard from its nodes")
        launch.tell(news.DONE)

    def _watch(self, launch: LaunchState) -> None:
        step, record = launch.step, launch.record
        if launch.probed_at:
            self._hub.dispatcher.wake()
        if launch.over_since is not None:
            if news.DONE not in launch.told:
                launch.folder.tell(news.BUSY)
        elif step is None:
            if record.facts and not processes.is_alive(record.launcher):
                launch.signal_real_srun(signal.SIGTERM)  # nobody knows of a step that is still queued
        elif record.tapped:
            silences = (step.silences[index] for index, each in enumerate(step.state.sources) if each.open)
            if min(silences, default=0) > _SILENT_RANK_SECONDS:
                launch.over_since, launch.cut_text = time.monotonic(), _RANK_VANISHED
        else:
            if step.ending_seconds > (_ORDER_SECONDS if record.parented else 0):
                launch.signal_real_srun(signal.SIGTERM)
            self._tell_of_unheard(launch, step, _JOIN_SECONDS)

    def _tell_of_unheard(self, launch: LaunchState, step: HubStep, seconds: float) -> None:
        sources = enumerate(step.state.sources)
        count = sum(not each.joined_ns and step.silences[index] >= seconds for index, each in sources)
        if count and launch.record.facts and all(each.kind != "unheard" for each in step.state.notices):
            is_early = launch.endings.aborted and max(step.silences) < _SILENT_RANK_SECONDS
            reason = _ENDED_EARLY if is_early else _UNHEARD
            text = f"step {step.key}: the output of {count} of its nodes is not in the journal. {reason}"
            self._step_table.notice(step, "unheard", text)

    def _close(self, launch: LaunchState, step: HubStep, over_seconds: float) -> None:
        is_open = any(source.open for source in step.state.sources)
        if is_open and launch.cut_text and over_seconds <= _STRAGGLER_SECONDS:
            return
        if step.kept_open:
            self._tell_of_unheard(launch, step, 0)
        exits = launch.exits_at_the_end(step)
        if close_sources(self._step_table, step, launch.cut_text, exits, launch.endings.nodes):
            step.kept_open = False
            if not step.spec.pinned:
                self._step_table.pin(step, OWNER_PIN, None)
            self._step_table.try_end(step)
