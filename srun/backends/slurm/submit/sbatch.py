"""Submitting to the real sbatch, so that the script's output and its steps are on the fabric."""

import os
import re
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from stepwire.daemons.host import overlaid
from stepwire.daemons.host.deadline import do_with_deadline
from stepwire.daemons.host.home import slurm_root, user_name
from stepwire.daemons.slurm import records
from stepwire.daemons.slurm.batch import job_commands
from stepwire.daemons.slurm.clusters import StateFolder
from stepwire.schemas.errors import LeftToSlurm, StepwireError
from stepwire.schemas.jobs import ArrayMember, Job
from stepwire.schemas.stored import StoredJob
from stepwire.schemas.text import printable
from stepwire.srun.backends.slurm.job_state.cluster import cluster_name
from stepwire.srun.backends.slurm.job_state.kept_facts import Facts, kept_facts
from stepwire.srun.backends.slurm.submit.submission import Submission, is_given
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.process import work_dir
from stepwire.srun.options.script import for_real_sbatch
from stepwire.srun.options.table import scanner_of
from stepwire.srun.site import require_real

_RECORD_SECONDS = 2.0
_SERVED = ("wait", "parsable", "quiet")
_ASKS_ABOUT_ITSELF = re.compile(rb"scontrol\b.*\b(?:job|batch_script)|squeue\b.*(?:%[0-9.]*o|[Cc]ommand)")
_ONLY_STEPS = (
    b"sbatch: only this script's steps will be journalled; with #!/bin/bash, its own lines are too\n"
)
_NO_REQUEUE = b"sbatch: nor will its end be seen, so --on-failure=requeue acts as cancel\n"
_IN_CONTAINER = (
    b"sbatch: a script in a container is journalled only if Stepwire and its state folder are mounted there\n"
)


def _flags(options: Options, served: tuple[str, ...]) -> list[str]:
    found, _ = scanner_of("sbatch").scan([os.fsdecode(word) for word in options.passthrough], tolerant=True)
    return [word for option, use in found if not (option and option.field in served) for word in use.words]


def _make_folders(options: Options, cwd: bytes) -> None:
    for path in filter(None, (options.output, options.error)):
        if b"%" not in (folder := os.path.dirname(path)):
            with suppress(OSError):  # it may exist on the nodes
                os.makedirs(os.path.join(work_dir(options, cwd), folder), exist_ok=True)


def _is_as_saved(script: bytes, path: bytes) -> bool:
    """False once Windows line ends have been removed, and for a pipe, which cannot be read again."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(len(script) + 1) == script
    return False


def _overlaying(copy: bytes, path: bytes, sbatch: bytes) -> list[bytes]:
    """Words before sbatch that make it read the copy, and yet put `path` in Command=; if any can."""
    if os.environ.get("KRB5CCNAME", "").startswith("KEYRING:"):  # a plug-in would not find the ticket
        return []
    words = [*map(os.fsencode, (sys.executable, "-ISB", overlaid.__file__)), copy, path]
    with suppress(OSError, subprocess.TimeoutExpired), open(sbatch, "rb") as file:
        # A site's wrapper may need privileges or other users' ids, which the namespace takes away.
        if file.read(4) == b"\x7fELF" and not os.stat(sbatch).st_mode & (stat.S_ISUID | stat.S_ISGID):
            trial = subprocess.run([*words, b"/bin/true"], capture_output=True, timeout=_RECORD_SECONDS)
            return [] if trial.returncode else words
    return []


def _copy_beside(path: bytes, text: bytes, stack: ExitStack) -> bytes | None:
    """Command= then names the script's own folder, at least."""
    with suppress(OSError):
        folder, name = os.path.split(os.path.abspath(path))
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=b".", suffix=b"." + name))
        file.write(text)
        file.flush()
        return os.fsencode(file.name)
    return None


def _choose_start(submission: Submission, options: Options, script: bytes | None, script_path: bytes) -> None:
    if submission.can_hook():
        submission.hook()
    elif script_path and _ASKS_ABOUT_ITSELF.search(script or b""):
        submission.leave_unchanged()
        if not options.quiet:
            os.write(2, _ONLY_STEPS + _NO_REQUEUE * (options.on_failure == "requeue"))
    else:
        submission.wrap()
    if is_given("container-image", options, script) and not options.quiet:
        os.write(2, _IN_CONTAINER)


def submit(
    options: Options, script: bytes | None, script_path: bytes, environ: Mapping[str, str], cwd: bytes
) -> int:
    """Raises LeftToSlurm where the real sbatch has the whole say."""
    script = script and for_real_sbatch(script)
    submission = Submission(options, script, environ, cwd)
    do_with_deadline(job_commands.keep_copy, _RECORD_SECONDS)
    _choose_start(submission, options, script, script_path)
    text = submission.script or b""
    name = "wrap" if script is None else os.fsdecode(os.path.basename(script_path)) or "sbatch"
    _make_folders(options, cwd)
    elsewhere = is_given("clusters", options, script) or environ.get("SBATCH_CLUSTERS")
    left = bool(elsewhere or is_given("test-only", options, script))
    flags = _flags(options, ("wrap",) if left else ("wrap", *_SERVED))
    first_part_end = flags.index(":") if ":" in flags else len(flags)
    flags[first_part_end:first_part_end] = submission.flags
    with ExitStack() as stack:
        stdin = stack.enter_context(tempfile.TemporaryFile())
        if script is None:
            flags += (
                ["--wrap=" + os.fsdecode(text.partition(b"\n")[2])] if len(text) < 100_000 else ["-Jwrap"]
            )
        sbatch = [os.fsencode(require_real("sbatch"))]
        if script_path and not _is_as_saved(text, script_path):
            copy = os.fsencode(f"{stack.enter_context(tempfile.TemporaryDirectory())}/{name}")
            with open(copy, "wb") as file:  # Slurm names the job after the file
                file.write(text)
            if submission.is_wrapped or not os.path.isfile(script_path):
                script_path = copy
            elif prefix := _overlaying(copy, script_path, sbatch[0]):
                sbatch[:0] = prefix
            else:
                script_path = _copy_beside(script_path, text, stack) or copy
                named = options.job_name or environ.get("SBATCH_JOB_NAME")
                flags[:0] = [] if named else [f"--job-name={name}"]
        stdin.write(text)
        stdin.seek(0)
        command = [
            *map(os.fsencode, flags),
            *([b"--", script_path, *options.argv[1:]] if script_path else []),
        ]
        if left:
            done = subprocess.run([*sbatch, *command], stdin=stdin, env=submission.environment)
            raise LeftToSlurm(done.returncode)
        job = _real_sbatch([*sbatch, b"--parsable", *command], stdin.fileno(), submission.environment)
    record = Job(
        id=job,
        name=options.job_name or printable(name),
        user=user_name(),
        kind="sbatch",
        submitted_ns=submission.time_ns,
        time_limit_seconds=options.time,
    )
    if indexes := options.array.indexes:
        count, lowest, highest = len(indexes), indexes[0], indexes[-1]
        record.array = ArrayMember(job=job, index=lowest, count=count, lowest=lowest, highest=highest)
    _record(StateFolder(slurm_root(), cluster_name()), StoredJob(job=record, token=submission.token), indexes)
    return job


def _record(state: StateFolder, stored: StoredJob, indexes: tuple[int, ...]) -> None:
    """A state folder that hangs must not keep the job's id from its owner."""

    def write() -> None:
        home = state.home(create=True)
        records.record_submission(home, stored)
        if indexes:
            facts = kept_facts(home.root)
            members, asked = frozenset(indexes), stored.job.submitted_ns / 1e9
            facts.add(stored.job.id, Facts({}, members, int(time.time()), members, asked))
            facts.save(stored.job.id)

    do_with_deadline(write, _RECORD_SECONDS)


def _real_sbatch(command: list[bytes], stdin: int, environment: dict[bytes, bytes]) -> int:
    environment = {name: text for name, text in environment.items() if name != b"SBATCH_WAIT"}
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=errors, env=environment
        ) as sbatch:
            assert sbatch.stdout
            match = next(
                filter(None, (re.fullmatch(rb"([0-9]+)(;.*)?\s*", line) for line in sbatch.stdout)), None
            )
            if match:
                sbatch.kill()  # with `#SBATCH --wait` it would stay; we do the waiting
        errors.seek(0)
        said = errors.read(65536)
    if match:
        os.write(2, said)
        return int(match[1])
    lines = [line.removeprefix(b"sbatch: ").removeprefix(b"error: ") for line in said.strip().splitlines()]
    raise StepwireError(
        printable(b"; ".join(lines)) or "the real sbatch gave no job id: leave out `#SBATCH --quiet`"
    )
