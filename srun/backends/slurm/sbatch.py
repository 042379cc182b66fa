"""Submitting to the real sbatch, with the script wrapped so that its output is on the fabric."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping

from stepwire.daemons.home import Home
from stepwire.daemons.jobs.building import user_name
from stepwire.daemons.jobs.environment import encoded
from stepwire.daemons.settings import read_settings
from stepwire.daemons.slurm import records
from stepwire.daemons.slurm.batch import SCRIPT_MARK, TASK_MARK, BatchTask
from stepwire.daemons.slurm.link import bootstrap, node_python, to_text
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.jobs import Job
from stepwire.schemas.text import printable
from stepwire.srun.backends.choice import without_own_job
from stepwire.srun.backends.passing import require_real
from stepwire.srun.options import Options, forwarding, without_own_directives, wrap_script
from stepwire.srun.options.process import work_dir
from stepwire.srun.options.specs import forwarding_variables
from stepwire.srun.options.table import scanner_of
from stepwire.srun.shims import install_shims

_SERVED = ("wrap", "wait", "parsable", "quiet")
_STARTER = """\
if {python} -E -c {probe} 2>/dev/null; then exec {python} -E -c {code} "$0" "$@"; fi
echo "stepwire: warning: Stepwire is not installed on this node: output takes Slurm's own path" >&2
script=$(mktemp) && sed '1,/^#STEPWIRE: /d' "$0" >"$script" && chmod +x "$script" && exec "$script" "$@"
exit 1
"""


def _wrapped(script: bytes, task: BatchTask) -> bytes:
    module = "stepwire.daemons.slurm.batch"
    words = {"python": node_python(), "probe": bootstrap(module, run=False), "code": bootstrap(module)}
    starter = _STARTER.format(**{name: shlex.quote(word) for name, word in words.items()})
    settings = TASK_MARK + to_text(task).encode() + b"\n"  # in the file, as arguments are public
    header = without_own_directives(script).partition(b"\n")[2].rstrip(b"\n")
    return b"#!/bin/bash\n" + header + b"\n" + os.fsencode(starter) + settings + SCRIPT_MARK + script


def _flags(options: Options) -> list[str]:
    found, _ = scanner_of("sbatch").scan([os.fsdecode(word) for word in options.passthrough], tolerant=True)
    return [word for option, use in found if not (option and option.field in _SERVED) for word in use.words]


def _make_folders(options: Options, cwd: bytes) -> None:
    for path in filter(None, (options.output, options.error)):
        if b"%" not in (folder := os.path.dirname(path)):
            try:
                os.makedirs(os.path.join(work_dir(options, cwd), folder), exist_ok=True)
            except OSError:
                pass  # it may exist on the nodes


def submit(
    options: Options, script: bytes | None, script_path: bytes, environ: Mapping[str, str], cwd: bytes
) -> int:
    home = Home.slurm()
    home.prepare()
    forwarded = forwarding(options, cwd)
    variables = {b"PYTHONUNBUFFERED": os.fsencode(environ.get("PYTHONUNBUFFERED", "1"))}
    variables |= encoded(
        {name: text for name, text in without_own_job(environ).items() if name.startswith("STEPWIRE_")}
    )
    variables |= dict(options.set_env) | forwarding_variables(forwarded) | {b"STEPWIRE_BACKEND": b"slurm"}
    task = BatchTask(
        home=os.fsencode(home.root),
        settings=read_settings(environ),
        forwarding=forwarded,
        variables={name: text for name, text in variables.items() if not name.startswith(b"STEPWIRE_JOB_")},
        commands=os.fsencode(install_shims(f"{home.root}/bin", ["srun"])),
    )
    name = "wrap" if script is None else os.fsdecode(os.path.basename(script_path)) or "sbatch"
    _make_folders(options, cwd)
    with tempfile.TemporaryDirectory() as folder:
        with open(path := f"{folder}/{name}", "wb") as file:  # Slurm names the job after the file
            file.write(_wrapped(wrap_script(options.wrap or b"") if script is None else script, task))
        job = _real_sbatch([*_flags(options), path, *map(os.fsdecode, options.argv[1:])], environ)
    _record(
        home,
        Job(
            id=job,
            name=options.job_name or printable(name),
            user=user_name(),
            kind="sbatch",
            submitted_ns=time.time_ns(),
        ),
    )
    return job


def _record(home: Home, job: Job) -> None:
    """So that the job can be named, and followed, while it is queued. If it runs already, that stands."""
    try:
        os.mkdir(f"{home.jobs}/{job.id}", 0o700)
        records.write_job(home, job)
    except OSError:
        pass


def _real_sbatch(arguments: list[str], environ: Mapping[str, str]) -> int:
    command = [require_real("sbatch"), "--parsable", *arguments]
    with tempfile.TemporaryFile() as errors:
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=without_own_job(environ),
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
