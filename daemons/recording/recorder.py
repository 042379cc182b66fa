"""Keeps a record of each job's steps. Threads do all the reading, and no step waits for them."""

import os
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from stepwire.daemons.host.secrets import fingerprints, with_marks
from stepwire.daemons.hub.hub import Hub
from stepwire.daemons.hub.step import HubStep
from stepwire.daemons.recording import pythons
from stepwire.daemons.recording.concealing import Concealer
from stepwire.daemons.recording.lane import Lane, Then
from stepwire.daemons.recording.named_files import named_files, read_start
from stepwire.daemons.recording.repository import Git, Unknown, find_root, read_head
from stepwire.daemons.recording.variables import telling_variables
from stepwire.daemons.store.runs import pack_runs, read_run_file, run_files
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.ids import StepKey
from stepwire.schemas.privacy import Privacy
from stepwire.schemas.runs import FIRST_STEPS, Checkout, Invocation, Python, StepRun, run_file

_MOST_STEPS = 32
_LASTING_SECONDS = 30.0
_SETTLED_SECONDS = 15.0
"""A Python of this age is the step's program, and no helper that runs before it."""
_LAST_LOOK_SECONDS = 1800.0
_SCRIPT_BYTES = 64 * 1024
_COMMAND_BYTES = 16 * 1024
_KEPT_JOBS = 32
_OTHER_MEMBER = "only an array's first task looks"


class _Job:
    """One attempt."""

    def __init__(self, first: StepKey) -> None:
        self.id, self.name = first.job, run_file(first)
        self.steps: dict[int, StepRun] = {}
        self.known: list[Privacy] = []
        self.roots: set[bytes] = set()
        self.admitted = 0


class _Step:
    def __init__(self, step: HubStep, job: _Job, invocation: Invocation) -> None:
        self.key, self.name, self.privacy = step.key, step.state.info.name, step.state.info.privacy
        self.job, self.invocation = job, invocation
        self.began = self.look_at = time.monotonic()
        self.admitted = False
        self.conceal: Concealer | None = None
        self.python: tuple[int, float] | None = None
        """The process that was seen, and since when."""


class Recorder:
    def __init__(
        self,
        hub: Hub,
        invocation_of: Callable[[HubStep], Invocation | None],
        keep: Callable[[int, str, bytes], None],
    ) -> None:
        """`keep` is given a job, the name of a file in its folder, and the content."""
        self._invocation_of, self._keep, self._disk = invocation_of, keep, hub.step_table.disk
        self._jobs: dict[tuple[int, int], _Job] = {}
        self._steps: dict[StepKey, _Step] = {}
        self._gits: set[Git] = set()
        self._unsaved: set[_Job] = set()
        self._looking = False
        # Apart, so that a hanging folder or a slow repository costs nothing else.
        self._lanes = self._describing, self._reading, self._asking_git = Lane(1), Lane(3), Lane(1)
        for lane in self._lanes:
            hub.readers[lane.fd] = partial(self._collect, lane)
        hub.step_table.on_opened.append(self._opened)
        hub.step_table.on_ended.append(self._ended)
        hub.on_tick.append(self._tick)

    @property
    def busy(self) -> bool:
        return any(lane.waiting for lane in self._lanes)

    def close(self) -> None:
        for git in self._gits:
            git.stop()

    def _opened(self, step: HubStep) -> None:
        if invocation := self._invocation_of(step):
            self._steps[step.key] = own = _Step(step, self._job(step.key), invocation)
            if step.key.step < FIRST_STEPS:
                self._admit(own)

    def _job(self, key: StepKey) -> _Job:
        if (job := self._jobs.pop((key.job, key.attempt), None)) is None:
            job = _Job(key)
            with suppress(StepwireError):  # what a hub before this one has recorded
                for path in run_files(self._disk, key.job, key.attempt)[:1]:
                    job.steps = {each.step: each for each in read_run_file(self._disk, path)}
                    job.name, job.admitted = os.path.basename(path), len(job.steps)
            running = {step.job for step in self._steps.values()}
            for old in [each for each, known in self._jobs.items() if known not in running][:-_KEPT_JOBS]:
                del self._jobs[old]
        self._jobs[key.job, key.attempt] = job
        return job

    def _ended(self, step: HubStep) -> None:
        if (own := self._steps.pop(step.key, None)) and step.outcome and step.outcome.exit.failed:
            self._admit(own)

    def _tick(self, seconds: float, now: float) -> None:
        for step in self._steps.values():
            if now - step.began > _LASTING_SECONDS:
                self._admit(step)
        due = [step for step in self._steps.values() if step.conceal and now >= step.look_at]
        if due and not self._looking:
            self._looking = self._reading.submit(partial(self._look, due))

    def _admit(self, step: _Step) -> None:
        if not step.admitted and step.job.admitted < _MOST_STEPS:
            step.admitted = self._describing.submit(partial(self._describe, step))
            step.job.admitted += step.admitted

    def _collect(self, lane: Lane) -> None:
        lane.collect()
        while self._unsaved:
            job = self._unsaved.pop()
            with suppress(OSError):
                self._keep(job.id, job.name, pack_runs([job.steps[each] for each in sorted(job.steps)]))

    def _amend(self, step: _Step, **fields: object) -> None:
        job, number = step.job, step.key.step
        if (amended := replace(job.steps[number], **fields)) != job.steps[number]:
            job.steps[number] = amended
            self._unsaved.add(job)

    def _describe(self, step: _Step) -> Then:
        """All that needs none of the user's files, which may hang."""
        given = step.invocation
        script = given.script or (
            read_start(given.script_path, limits.SCRIPT_BYTES) if given.script_path else b""
        )
        own = fingerprints(given.environment, [*given.argv, *given.options.values()])
        conceal = Concealer([*step.job.known, step.privacy, own], script[: 2 * _SCRIPT_BYTES])
        given = with_marks(given)
        run = StepRun(
            step=step.key.step,
            name=conceal(step.name.encode(errors="replace")),
            command=conceal(os.fsencode(shlex.join(map(os.fsdecode, given.argv))), _COMMAND_BYTES),
            options={conceal(flag): conceal.option(flag, value) for flag, value in given.options.items()},
            variables=telling_variables(given.environment, conceal),
            folder=conceal(given.cwd),
            script=conceal(script, _SCRIPT_BYTES),
        )

        def then() -> None:
            step.conceal, step.job.steps[run.step] = conceal, run
            step.job.known = conceal.known if script else step.job.known
            self._unsaved.add(step.job)
            self._reading.submit(partial(self._read_files, step, conceal, script))

        return then

    def _read_files(self, step: _Step, conceal: Concealer, script: bytes) -> Then:
        given = step.invocation
        named = named_files(b" ".join([script[:_SCRIPT_BYTES], *given.argv[:256]]), given.cwd)
        programs = [os.path.dirname(os.path.join(given.cwd, name)) for name in named if name.endswith(b".py")]
        root = next(filter(None, map(find_root, [*map(os.path.normpath, programs[:1]), given.cwd])), None)
        checkout = read_head(root) if root and root not in step.job.roots else None
        python = pythons.python_named_by(given, script)

        def then() -> None:
            seen = step.job.steps[step.key.step].python
            self._amend(
                step, files={conceal(name): mark for name, mark in named.items()}, python=seen or python
            )
            if root and checkout and root not in step.job.roots:
                step.job.roots.add(root)
                self._note_checkout(step, root, checkout)

        return then

    def _note_checkout(self, step: _Step, root: bytes, checkout: Checkout) -> None:
        variables = step.invocation.environment
        if variables.get(b"SLURM_ARRAY_TASK_ID") != variables.get(b"SLURM_ARRAY_TASK_MIN"):
            checkout = replace(checkout, unknown_because=_OTHER_MEMBER)
        elif self._asking_git.submit(partial(self._ask_git, step, git := Git(root, variables), checkout)):
            self._gits.add(git)
        self._amend(step, checkout=checkout)

    def _ask_git(self, step: _Step, git: Git, checkout: Checkout) -> Then:
        try:
            commit, dirty = git.look()
            moved = checkout.commit not in ("", commit)  # as by the script's own `git checkout`
            checkout = replace(checkout, commit=commit, branch="" if moved else checkout.branch, dirty=dirty)
        except Unknown as reason:
            checkout = replace(checkout, unknown_because=str(reason))

        def then() -> None:
            self._gits.discard(git)
            self._amend(step, checkout=checkout)

        return then

    def _look(self, steps: list[_Step]) -> Then:
        found: dict[_Step, tuple[int, Python | None]] = {}
        with suppress(OSError, ValueError):
            running = pythons.running_pythons()
            for step in steps:
                own = [
                    each for each in running if pythons.runs_in(each, step.key, step.invocation.environment)
                ]
                own.sort(key=lambda each: each.environment.get(b"SLURM_LOCALID", b"0") != b"0")
                if own:
                    is_known = step.python and step.python[0] == own[0].pid
                    found[step] = own[0].pid, None if is_known else _python_of(own[0], step)
        return partial(self._looked, steps, found)

    def _looked(self, steps: list[_Step], found: dict[_Step, tuple[int, Python | None]]) -> None:
        self._looking, now = False, time.monotonic()
        for step in steps:
            pid, python = found.get(step, (0, None))
            if python:
                step.python = pid, now
                self._amend(step, python=python)
            settled = step.python and step.python[0] == pid and now - step.python[1] > _SETTLED_SECONDS
            is_over = settled or now - step.began > _LAST_LOOK_SECONDS
            step.look_at = float("inf") if is_over else now + (now - step.began) / 4


def _python_of(process: pythons.Process, step: _Step) -> Python | None:
    """With what a wrapper, or the script itself, has exported for it."""
    if not ((python := pythons.python_of(process)) and step.conceal):
        return None
    conceal = Concealer([*step.conceal.known, fingerprints(process.environment)])
    own = with_marks(Invocation(environment=process.environment)).environment
    given = with_marks(step.invocation).environment
    added = {name: value for name, value in own.items() if given.get(name) != value}
    variables, known = telling_variables(added, conceal), step.job.steps[step.key.step].variables
    return replace(
        python, variables={name: text for name, text in variables.items() if known.get(name) != text}
    )
