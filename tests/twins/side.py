"""One run of a script: on plain Slurm, or under Stepwire with a viewer, `why` and the watchdog at work."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.twins import journal
from tests.twins.outcome import Outcome, collect
from tests.twins.script import ALLOCATION, Launch, Script, Trait
from tests.twins.site import Job, Site

_RUN_SECONDS = 150
_COMMAND_SECONDS = 90
_HANG_SECONDS, _QUIET_HANG_SECONDS = 20, 2
_QUIET_SECONDS = 5
_SMALL_HOME_BYTES, _USED_HOME_BYTES = 16_000_000, 10_000_000


def run_side(site: Site, script: Script, stepwire: bool) -> Outcome:
    with ExitStack() as cleanup:
        return _Run(site, script, stepwire, cleanup).finish()


class _Run:
    def __init__(self, site: Site, script: Script, stepwire: bool, cleanup: ExitStack) -> None:
        self._site, self._script, self._stepwire, self._cleanup = site, script, stepwire, cleanup
        self._folder = Path(tempfile.mkdtemp(dir=site.root))
        cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._work, self._home, self._meet = (self._folder / name for name in ("work", "home", "meet"))
        self._env = site.env | {"HOME": str(self._home), "MEET": str(self._meet)}
        if script.has(Trait.PYXIS):
            self._env["PATH"] = f"{site.kit}/pyxis:{site.env['PATH']}"
        self._jobs: list[Job] = []
        self._viewers: dict[int, subprocess.Popen] = {}
        self._paused_at: dict[Path, float] = {}
        self._released: set[Path] = set()
        self._started_at: float | None = None
        self._why_after = script.why_after if stepwire else None
        self._was_asked_why = False
        self._complaints: dict[str, str] = {}
        self._furnish()

    def _furnish(self) -> None:
        for folder in (self._work, self._home, self._meet):
            folder.mkdir()
        if self._script.has(Trait.SMALL_HOME):
            size = f"size={_SMALL_HOME_BYTES},mode=755"
            subprocess.run(["mount", "-t", "tmpfs", "-o", size, "home", self._home], check=True)
            self._cleanup.callback(subprocess.run, ["umount", "-l", self._home], check=True)
            (self._home / "data").write_bytes(bytes(_USED_HOME_BYTES))
        # /etc/profile sets PATH anew.
        (self._home / ".profile").write_text(f"PATH={self._env['PATH']}\n")
        # Were it open in this process, another thread's fork could keep it "busy" for our exec.
        text = self._script.text(self._stepwire).encode()
        subprocess.run(
            ["sh", "-c", "cat >job.sh && chmod 755 job.sh"], input=text, cwd=self._work, check=True
        )
        self._site.give_to_user(self._folder, self._work, self._meet, self._home, self._home / ".profile")

    def _start(self, *words: object, stdout: Path, stderr: Path, **env: str) -> subprocess.Popen:
        with open(stdout, "ab") as out, open(stderr, "ab") as err:
            process = self._site.start(
                *words, env=self._env | env, cwd=self._work, stdout=out, stderr=err, start_new_session=True
            )
        self._cleanup.callback(_end, process)
        return process

    def _launch(self) -> subprocess.Popen:
        script, (out, err) = self._script, self._script.output_files
        hang_after = str(_QUIET_HANG_SECONDS if script.has(Trait.QUIET) else _HANG_SECONDS)
        if script.launch.is_batch:
            sbatch = (
                [self._site.stepwire, "sbatch", "--hang-after", hang_after] if self._stepwire else ["sbatch"]
            )
            files = ["-o", out] if script.one_file else ["-o", out, "-e", err]
            what = ["job.sh"] if script.launch is Launch.SBATCH else ["--wrap", script.text()]
            said = {"stdout": self._work / "sbatch.out", "stderr": self._work / "sbatch.err"}
            return self._start(*sbatch, *ALLOCATION, *files, *what, **said)
        salloc = ["salloc", "-Q", *ALLOCATION] if script.launch is Launch.SALLOC else []
        env = {"STEPWIRE_HANG_AFTER": hang_after} if self._stepwire else {}
        return self._start(*salloc, "./job.sh", stdout=self._work / out, stderr=self._work / err, **env)

    def _start_ours(self, command: str, job: int, *flags: str) -> subprocess.Popen:
        out, err = (self._folder / f"{command}.{job}.{stream}" for stream in ("out", "err"))
        return self._start(self._site.stepwire, command, *flags, job, stdout=out, stderr=err)

    def _await_ours(self, process: subprocess.Popen, command: str, job: int) -> tuple[int, bytes]:
        try:
            process.wait(_COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            self._complaints[command] = "does not end"
            _end(process)
        said = (self._folder / f"{command}.{job}.err").read_text(errors="replace")
        if "Traceback (most recent call last)" in said:
            self._complaints[command] = said
        return process.returncode, (self._folder / f"{command}.{job}.out").read_bytes()

    def _ask_why(self, job: int) -> None:
        self._was_asked_why = True
        waiting = self._start_ours("wait", job, "--hang-after=0.5", "--timeout=1", "--grep=never printed")
        self._await_ours(self._start_ours("why", job), "why", job)
        self._await_ours(waiting, "wait", job)

    def _watch(self) -> None:
        """A batch job has a viewer from its submission, and another job from its first output."""
        if self._script.launch.is_batch:
            wanted = {job.id for job in self._jobs[:1]}
        else:
            wanted = {int(note.name.split(".")[1]) for note in self._meet.glob("wrote.*")}
        for job in wanted - self._viewers.keys():
            self._viewers[job] = self._start_ours("logs", job, "-f", "--json")
        running = [job.id for job in self._jobs if job.state == "RUNNING"]
        if running and self._why_after is not None:
            self._started_at = self._started_at or time.monotonic()
            if time.monotonic() >= self._started_at + self._why_after:
                self._why_after = None
                self._ask_why(running[0])

    def _serve_pause(self, pipe: Path) -> None:
        _, reason, job, _ = pipe.name.split(".")
        waited = time.monotonic() - self._paused_at.setdefault(pipe, time.monotonic())
        if reason == "watchdog" and self._stepwire and waited < _QUIET_SECONDS:
            return
        if reason == "alone" and any(each.active and each.id != int(job) for each in self._jobs):
            return
        self._released.add(pipe)
        if reason == "cancel":
            self._site.ask("scancel", job)
            return
        if reason == "why" and self._stepwire and job:
            self._ask_why(int(job))
        # Kept open, as the task may not have begun to read.
        writer = os.open(pipe, os.O_RDWR)
        self._cleanup.callback(os.close, writer)
        os.write(writer, b"\n")

    def _cancel_the_rest(self) -> None:
        for job in self._site.jobs_in(self._work):
            if job.active:
                self._site.start("scancel", job.id).wait()

    def _await_end(self, launcher: subprocess.Popen) -> bool:
        deadline = time.monotonic() + _RUN_SECONDS
        while time.monotonic() < deadline:
            launched = launcher.poll() is not None
            self._jobs = self._site.jobs_in(self._work)
            if self._stepwire and (launched or not self._script.launch.is_batch):
                self._watch()
            if launched and not any(job.active for job in self._jobs):
                return True
            for pipe in set(self._meet.glob("pause.*")) - self._released:
                self._serve_pause(pipe)
        return False

    def _check_journals(self, wrote: dict[int, dict[journal.Stream, bytes]]) -> None:
        for job, viewer in self._viewers.items():
            seen = journal.viewed(self._await_ours(viewer, "logs", job)[1])
            status, verdict = self._await_ours(self._start_ours("verify", job), "verify", job)
            may_lack = self._script.has(Trait.GAPS)
            self._complaints |= journal.complaints(wrote[job], seen, status, verdict.decode(), may_lack)

    def finish(self) -> Outcome:
        launcher, ended = self._launch(), False
        try:
            ended = self._await_end(launcher)
        finally:
            if not ended:
                self._cancel_the_rest()
        wrote = journal.written(self._meet)
        if ended:
            self._check_journals(wrote)
        outcome = collect(self._folder, self._work, self._jobs)
        outcome.facts["exit status"] = str(launcher.returncode) if ended else "does not end"
        for index, job in enumerate(self._jobs):
            steps = sorted({int(step) for step, _, _ in wrote[job.id] if step != "batch"})
            outcome.facts[f"step ids of job {index}"] = " ".join(map(str, steps))
        outcome.complaints, outcome.was_asked_why = self._complaints, self._was_asked_why
        return outcome


def _end(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
