"""The command line and environment for the real srun."""

import os
import re
import sys
from collections.abc import Mapping, MutableMapping

from msgspec import Struct

from stepwire.daemons.local.environment import encoded
from stepwire.daemons.node.invitation import withdraw_invitation
from stepwire.daemons.slurm.link import (
    LINK_VARIABLE,
    RAY_SILENCED,
    NodeLink,
    node_python,
    python_libraries,
    shell_script,
    task_parent_code,
    to_text,
)
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.patterns import is_per_task
from stepwire.schemas.specs import LoggerSpec
from stepwire.srun.options import Options
from stepwire.srun.options.table import scanner_of
from stepwire.srun.site import is_spur, require_real, without_own_job

_JOB_FIELD = re.compile(rb"%j")
_ANY_FIELD = re.compile(rb"%[0-9]*[a-zA-Z]")
_SPURS_OUTPUT_VARIABLES = (b"SPUR_OUTPUT", b"SRUN_OUTPUT", b"SPUR_ERROR", b"SRUN_ERROR", b"SPUR_LABELIO")
"""We act on them, and Spur has no flag that overrides them."""


class Unseen(StepwireError):
    """The step cannot be journalled. Nothing has been launched."""


class Route(Struct, frozen=True, kw_only=True):
    """How a step's output is to travel."""

    published: bool
    """Each node has a publisher. Otherwise the tasks are left alone, and srun reads Slurm's path."""
    mirrored: bool
    """The real srun gets the user's -o, -e and -l, and the publishers only copy what passes."""
    labelled: bool
    """The real srun labels lines for us, so that we can tell the tasks apart."""
    held: bool = False
    """Spur's srun gives the output of all tasks at the end, and its labels would merge their streams."""


def real_flag(options: Options, name: str) -> str | None:
    """The last value of a flag that is Slurm's alone; empty if it has none, and None if it is not there."""
    words = [os.fsdecode(word) for word in options.passthrough]
    found, _ = scanner_of(options.command).scan(words, tolerant=True)
    uses = [use.value or "" for option, use in found if option and option.names[0] == name]
    return uses[-1] if uses else None


def in_container(options: Options) -> bool:
    return any(word.startswith(b"--container") for word in options.passthrough)


def is_heterogeneous(options: Options) -> bool:
    return b":" in options.argv or real_flag(options, "het-group") is not None


def redirects_a_later_part(options: Options) -> bool:
    """Of a heterogeneous job. The words of the parts' programs do not count."""
    words = [os.fsdecode(word) for word in options.argv]
    parts = (words[index + 1 :] for index, word in enumerate(words) if word == ":")
    flags = (flag for part in parts for flag, _ in scanner_of("srun").scan(part, tolerant=True)[0])
    return any(flag and flag.names[0] in ("output", "error") for flag in flags)


def _is_seen_from_here(path: bytes) -> bool:
    """We take it that nodes share the file systems of the working and home folders with this host."""
    folder = os.path.dirname(path.partition(b"%")[0])
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    shared = [each for each in (".", os.path.expanduser("~")) if os.path.isdir(each)]
    return os.stat(folder).st_dev in [os.stat(each).st_dev for each in shared]


def _makes_folder(path: bytes, job: int | None) -> bool:
    """Slurm 22.05 makes none. False if it depends on what only the step will know."""
    folder = os.path.dirname(path)
    folder = _JOB_FIELD.sub(b"%d" % job, folder) if job else folder
    if b"%" not in folder:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:
            pass  # it may exist on the nodes
    return b"%" not in folder


def _may_name_own_output(path: bytes) -> bool:
    pattern = b".*".join(map(re.escape, _ANY_FIELD.split(os.path.realpath(path))))
    return any(re.fullmatch(pattern, os.path.realpath(b"/proc/self/fd/%d" % fd)) for fd in (1, 2))


def _has_one_task(options: Options) -> bool:
    if options.ntasks is not None and ("ntasks" not in options.inherited or options.jobid is None):
        return options.ntasks == 1
    known = ("ntasks", "nodes", "ntasks_per_node")
    spreads = any(
        word.startswith((b"-w", b"-F", b"--nodel", b"--nodef", b"--ntasks-per", b"--gpus", b"-G", b"--jobid"))
        for word in options.passthrough
    )
    ones = all(getattr(options, name) in (None, 1, (1, 1)) for name in known)
    return ones and not spreads and (options.jobid is None or options.nodes is not None)


def choose_route(options: Options, logger: LoggerSpec | None, environ: Mapping[str, str]) -> Route:
    """Files for each task are opened by Slurm on the task's node, unless they need what only we can do."""
    if is_spur(environ):  # which runs steps outside any container
        if real_flag(options, "jobid") is not None:
            raise Unseen("on Spur, --jobid opens a terminal session")
        return Route(published=True, mirrored=False, labelled=False, held=True)
    routes = [route for route in (logger.stdout, logger.stderr) if route] if logger else []
    paths = [os.path.join(route.base, route.pattern) for route in routes]
    # Slurm would take our shell for the program to look up or to copy.
    special = is_heterogeneous(options) or any(
        real_flag(options, name) is not None for name in ("multi-prog", "bcast")
    )
    if special or in_container(options):
        if any(map(is_per_task, routes)) and not all(map(_is_seen_from_here, paths)):
            raise Unseen("its tasks have no publisher, and their files may be on the nodes' own disks")
        return Route(published=False, mirrored=False, labelled=special or not _has_one_task(options))
    mirrored = (
        any(map(is_per_task, routes))
        and not (options.label_format or options.forward_files or options.forward_ray)
        # In the job's file, lines that Slurm has labelled would be journalled again as the script's.
        and not (options.label and any(map(_may_name_own_output, paths)))
        and all(_makes_folder(path, options.jobid) for path in paths)
    )
    labelled = not (mirrored or _has_one_task(options))
    return Route(published=True, mirrored=mirrored, labelled=labelled)


def step_name(options: Options, in_job: bool) -> str:
    given = None if in_job and "job_name" in options.inherited else options.job_name
    return given or os.path.basename(options.argv[0]).decode(errors="replace")[:1024] or "step"


def _output_flags(options: Options) -> list[bytes]:
    """The user's own."""
    given = {
        b"--output=": options.output,
        b"--error=": options.error,
        b"--open-mode=": (options.open_mode or "").encode(),
    }
    flags = [flag + value for flag, value in given.items() if value]
    return [*flags, b"--label"] if options.label else flags


def plain_srun_arguments(options: Options) -> list[bytes]:
    """The user's own words, without Stepwire's flags."""
    return [*_output_flags(options), *options.passthrough, *options.argv]


def _caller_environment(options: Options, environ: Mapping[str, str]) -> dict[bytes, bytes]:
    environment = encoded(without_own_job(environ)) | dict(options.set_env)
    withdraw_invitation(environment)
    restore_rays_forwarding(environment)
    return environment


def restore_rays_forwarding(environment: MutableMapping[bytes, bytes]) -> None:
    """The batch script's publisher covers its own node only. A task's parent turns it off again."""
    if environment.pop(RAY_SILENCED, None) and environment.get(b"RAY_LOG_TO_DRIVER") == b"0":
        del environment[b"RAY_LOG_TO_DRIVER"]


def _with_bare_tasks(options: Options, route: Route) -> list[bytes]:
    """See launch_log.py. Slurm refuses --verbose together with --quiet."""
    flags = [word for word in options.passthrough if word not in (b"-Q", b"--quiet")]
    return [b"--verbose", *_piping_flags(options, route), *flags, *options.argv]


def _piping_flags(options: Options, route: Route) -> list[bytes]:
    flags = [b"--%b=all" % name.encode() for name in ("output", "error") if name in options.inherited]
    return [*([] if route.held else flags), *([b"--label"] if route.labelled else [])]


def real_srun(
    options: Options, route: Route, link: NodeLink, environ: Mapping[str, str]
) -> tuple[list[bytes], dict[bytes, bytes]]:
    """task.sh reads the SLURM_STEPWIRE_ variables, and removes them."""
    environment = _caller_environment(options, environ)
    if not route.mirrored:
        environment.pop(b"SLURM_LABELIO", None)
    for name in _SPURS_OUTPUT_VARIABLES if route.held else ():
        environment.pop(name, None)
    if not route.published:
        return [os.fsencode(require_real("srun")), *_with_bare_tasks(options, route)], environment
    runtime = environ.get("STEPWIRE_RUNTIME_DIR") or "/tmp"
    told = {"SOCKET": f"{runtime}/stepwire-{link.launch:x}"}
    told["LABELIO"] = "1" if options.label else environ.get("SLURM_LABELIO", "")
    flags = list(options.passthrough)
    if not options.job_name or "job_name" in options.inherited:
        # Slurm would name the step after our shell.
        flags.insert(0, b"--job-name=" + step_name(options, options.jobid is not None).encode())
        told["JOB_NAME"] = environ.get("SLURM_JOB_NAME", "")
    if route.mirrored:
        flags += _output_flags(options)
    else:
        told["MARKS"] = "1"
        flags += _piping_flags(options, route)
    environment[LINK_VARIABLE.encode()] = to_text(link).encode()
    told["RAY"] = "1" if options.forward_ray else ""
    environment |= encoded({f"SLURM_STEPWIRE_{name}": text for name, text in told.items() if text})
    # Bash, unlike dash, hands exported functions on.
    shell = [b"/bin/bash", b"-p"] if os.path.exists("/bin/bash") else [b"/bin/sh"]
    python = node_python()
    libraries = python_libraries() if python == sys.executable else environment.get(b"LD_LIBRARY_PATH", b"")
    task = [*shell, b"-c", shell_script("host/start_python.sh", "slurm/task.sh"), b"stepwire-task"]
    task += [libraries, os.fsencode(python), task_parent_code().encode(), *options.argv]
    return [os.fsencode(require_real("srun")), *flags, *task], environment
