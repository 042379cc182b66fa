"""Small executables that give our commands Slurm's names. They are on PATH only on request."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping

from xxhash import xxh3_64_hexdigest

from stepwire.daemons.home import Home
from stepwire.fabric.disk import read_file, replace_file
from stepwire.schemas.errors import StepwireError
from stepwire.srun.backends.choice import SHIM_MARK
from stepwire.srun.entry import SLURM_COMMANDS

_SHEBANG_BYTES = 120


def _shim(name: str) -> bytes:
    python = sys.executable
    head = f"#!{python}\n"
    if len(os.fsencode(python)) > _SHEBANG_BYTES or any(character.isspace() for character in python):
        # Both a shell command and a Python string.
        head = f"#!/bin/sh\n'''exec' {shlex.quote(python)} \"$0\" \"$@\"\n'''\n"
    command = "" if name == "stepwire" else repr(name)
    return os.fsencode(f"{head}from stepwire.srun.entry import main\nmain({command})\n")


def own_commands() -> str:
    """The folder with every command under its Slurm name, and `stepwire` itself."""
    return install_shims(f"{Home.local().root}/bin", ["stepwire", *SLURM_COMMANDS])


def with_own_commands(environ: Mapping[str, str]) -> dict[str, str]:
    """For what runs inside a job of ours, whose id a real Slurm's commands would take for another's."""
    folder, path = own_commands(), environ.get("PATH", os.defpath)
    return {**environ, "PATH": path if path.startswith(f"{folder}:") else f"{folder}:{path}"}


def install_shims(parent: str, names: Iterable[str]) -> str:
    """Returns their folder, which is another one for each Python environment and set of names."""
    names = list(names)
    folder = f"{parent}/{xxh3_64_hexdigest(os.fsencode(' '.join([sys.executable, *names])))[:8]}"
    if ":" in folder:
        raise StepwireError(f"{folder} cannot be on PATH: set STEPWIRE_HOME to a path without a colon")
    try:
        for name, content in [(SHIM_MARK, b""), *((name, _shim(name)) for name in names)]:
            if read_file(f"{folder}/{name}") != content:
                replace_file(f"{folder}/{name}", content, mode=0o700)
    except OSError as error:
        raise StepwireError(
            f"cannot write to {folder}: {error.strerror}; set STEPWIRE_HOME to a writable folder"
        ) from None
    return folder
