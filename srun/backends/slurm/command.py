"""The command line and environment for the real srun."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from stepwire.daemons.jobs.environment import encoded
from stepwire.daemons.slurm.link import JOB_NAME_VARIABLE, TOKEN_VARIABLE, bootstrap, node_python
from stepwire.schemas.specs import FileRoute, LoggerSpec
from stepwire.srun.backends.choice import without_own_job
from stepwire.srun.backends.passing import require_real
from stepwire.srun.options import Options


def _task_script() -> bytes:
    from stepwire.daemons import slurm

    with open(os.path.join(os.path.dirname(slurm.__file__), "task.sh"), "rb") as file:
        lines = (line.strip() for line in file)
        return b"\n".join(line for line in lines if line and not line.startswith(b"#"))


def _shell(options: Options) -> list[bytes]:
    """Bash, unlike dash, hands exported functions on. A container may have only sh."""
    contained = any(word.startswith(b"--container") for word in options.passthrough)
    return [b"/bin/sh"] if contained or not os.path.exists("/bin/bash") else [b"/bin/bash", b"-p"]


def _fallback_file(route: FileRoute | None) -> bytes | None:
    """The same file for the real srun to append to, if a node has to use Slurm's path."""
    if route is None or route.literal or route.pattern.startswith(b"/proc/"):
        return None
    folder = os.path.dirname(os.path.join(route.base, route.pattern))
    if b"\\" in route.pattern or b"%" in folder or b"\\" in folder:
        return None
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return None  # the logger says what is wrong
    return os.path.join(route.base, route.pattern)


def emptied_now(logger: LoggerSpec) -> LoggerSpec:
    """Files whose names are known are truncated before the launch, since both paths may append to them."""

    def emptied(route: FileRoute | None) -> FileRoute | None:
        path = _fallback_file(route)
        if route is None or path is None or route.append or b"%" in path:
            return route
        if os.path.isfile(path) and os.access(path, os.W_OK):
            os.truncate(path, 0)
        return replace(route, append=True)

    return replace(logger, stdout=emptied(logger.stdout), stderr=emptied(logger.stderr))


def named_descriptors(options: Options) -> tuple[int, ...]:
    found = re.findall(rb"/dev/fd/([0-9]{1,6})", b" ".join(options.passthrough))
    return tuple({int(fd) for fd in found if int(fd) > 2 and os.path.exists(b"/dev/fd/" + fd)})


def _fallback_flags(options: Options, logger: LoggerSpec | None) -> list[bytes]:
    flags = [b"--label"] if options.label else []
    routes = (logger.stdout, logger.stderr) if logger else (None, None)
    for flag, value, route in zip(
        (b"--output=", b"--error="), (options.output, options.error), routes, strict=True
    ):
        if value:
            flags.append(flag + (_fallback_file(route) or b"all" if route else value))
    return [*flags, b"--open-mode=append"] if options.output or options.error else flags


def step_name(options: Options, in_job: bool) -> str:
    given = None if in_job and "job_name" in options.inherited else options.job_name
    return given or os.path.basename(options.argv[0]).decode(errors="replace")[:1024] or "step"


def real_srun(
    options: Options, logger: LoggerSpec | None, environ: Mapping[str, str]
) -> tuple[tuple[bytes, ...], dict[bytes, bytes]]:
    environment = {b"PYTHONUNBUFFERED": b"1"} | encoded(without_own_job(environ)) | dict(options.set_env)
    if not environment[b"PYTHONUNBUFFERED"]:
        del environment[b"PYTHONUNBUFFERED"]
    if options.forward_ray:
        environment.setdefault(b"RAY_LOG_TO_DRIVER", b"0")
    environment[TOKEN_VARIABLE.encode()] = os.urandom(12).hex().encode()
    naming = []
    if not options.job_name or "job_name" in options.inherited:
        # Slurm would name the step after our shell. This changes the tasks' variable, which is put back.
        naming = [b"--job-name=" + step_name(options, options.jobid is not None).encode()]
        if job_name := environment.get(b"SLURM_JOB_NAME"):
            environment[JOB_NAME_VARIABLE.encode()] = job_name
    task = [*_shell(options), b"-c", _task_script(), b"stepwire-task", os.fsencode(node_python())]
    task += [bootstrap("stepwire.daemons.slurm.publisher").encode(), *options.argv]
    flags = [*naming, *options.passthrough, *_fallback_flags(options, logger)]
    return (os.fsencode(require_real("srun")), *flags, *task), environment


def plain_srun_arguments(options: Options) -> list[bytes]:
    """The user's own words, without Stepwire's flags."""
    served = {
        b"--output=": options.output,
        b"--error=": options.error,
        b"--open-mode=": (options.open_mode or "").encode(),
    }
    flags = [flag + value for flag, value in served.items() if value] + (
        [b"--label"] if options.label else []
    )
    return [*flags, *options.passthrough, *options.argv]
