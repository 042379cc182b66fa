"""Small executables that give our commands Slurm's names. They are on PATH only on request."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping

from xxhash import xxh3_64_hexdigest

from stepwire.daemons import node
from stepwire.daemons.host.home import Home
from stepwire.daemons.startup import added_paths
from stepwire.fabric.journal.disk import read_file, replace_file
from stepwire.schemas.errors import StepwireError
from stepwire.srun.command_names import SLURM_COMMANDS
from stepwire.srun.site import (
    REFUSING_CONF,
    SAVED_CONF,
    SHIM_MARK,
    has_slurm_settings,
    slurm_conf,
    slurm_is_configured,
)

KEEP_COMMANDS = os.path.join(os.path.dirname(node.__file__), "keep_commands.sh")
_START_COMMAND = os.path.join(os.path.dirname(__file__), "start_command.py")
_REFUSAL = b"This job runs on Stepwire, and its id means another job to Slurm: keep our commands on PATH\n"
_SHEBANG_BYTES = 120


def _shim(name: str, paths: list[str]) -> bytes:
    """With -E, a script's PYTHONHOME and PYTHONPATH do not apply to us."""
    python = sys.executable
    head = f"#!{python} -E\n"
    if len(os.fsencode(python)) > _SHEBANG_BYTES or any(character.isspace() for character in python):
        # Both a shell command and a Python string.
        head = f"#!/bin/sh\n'''exec' {shlex.quote(python)} -E \"$0\" \"$@\"\n'''\n"
    starter = read_file(_START_COMMAND) or b""
    return os.fsencode(head) + starter + f"\n\nstart({name!r}, {paths!a})\n".encode()


def own_commands() -> str:
    """The folder with every command under its Slurm name, and `stepwire` itself."""
    return install_shims(f"{Home.local().root}/bin", ["stepwire", *SLURM_COMMANDS])


def keeping_commands(folder: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Variables that put a folder of commands first on PATH, and keep them in force in a bash script."""
    path = environ.get("PATH", os.defpath)
    variables = {
        "PATH": path if path.startswith(f"{folder}:") else f"{folder}:{path}",
        "STEPWIRE_COMMANDS": folder,
        "BASH_ENV": re.sub(r"[$`\\]", r"\\\g<0>", KEEP_COMMANDS),  # bash expands it
    }
    if environ.get("BASH_ENV", variables["BASH_ENV"]) != variables["BASH_ENV"]:
        variables["STEPWIRE_BASH_ENV"] = environ["BASH_ENV"]
    return variables


def with_own_commands(environ: Mapping[str, str]) -> dict[str, str]:
    """For what runs inside a job of ours, whose id a real Slurm's commands would take for another's."""
    folder = own_commands()
    variables = keeping_commands(folder, environ)
    if has_slurm_settings() or slurm_is_configured():  # a script may yet find them, as by setting PATH in sh
        variables |= {"SLURM_CONF": f"{folder}/{REFUSING_CONF}", SAVED_CONF: slurm_conf(environ)}
    return {**environ, **variables}


def install_shims(parent: str, names: Iterable[str]) -> str:
    """Returns their folder, which is another one for each Python environment and set of names."""
    names, paths = list(names), added_paths()
    folder = f"{parent}/{xxh3_64_hexdigest(os.fsencode(' '.join([sys.executable, *paths, *names])))[:8]}"
    if ":" in folder:
        raise StepwireError(f"{folder} cannot be on PATH: set STEPWIRE_HOME to a path without a colon")
    files = {REFUSING_CONF: _REFUSAL, SHIM_MARK: b"", **{name: _shim(name, paths) for name in names}}
    try:
        for name, content in files.items():
            if read_file(f"{folder}/{name}") != content:
                replace_file(f"{folder}/{name}", content, mode=0o700)
    except OSError as error:
        raise StepwireError(
            f"cannot write to {folder}: {error.strerror}; set STEPWIRE_HOME to a writable folder"
        ) from None
    return folder
