"""A job's own options reach its steps as variables. They are not meant for another script that it submits."""

import os
from collections.abc import Mapping

from xxhash import xxh32_hexdigest

from stepwire.schemas.specs import MOST_REQUEUES
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.script import for_real_sbatch
from stepwire.srun.options.table import options_of

OPTIONS_VARIABLE = "STEPWIRE_JOB_OPTIONS"
"""Digests: of the job's script, and of each variable that stands for one of the job's options."""


def option_variables(options: Options) -> dict[bytes, bytes]:
    """How sbatch's options reach the script's srun calls."""
    given = {
        b"STEPWIRE_WARN_SILENT": options.warn_silent and f"{options.warn_silent:f}",
        b"STEPWIRE_HANG_AFTER": options.hang_after is not None and f"{options.hang_after:f}",
        b"STEPWIRE_ON_HANG": options.on_hang != "report" and options.on_hang,
        b"STEPWIRE_ON_FAILURE": options.on_failure != "report" and options.on_failure,
        b"STEPWIRE_MAX_REQUEUES": options.max_requeues != MOST_REQUEUES and str(options.max_requeues),
        b"STEPWIRE_CARRY": options.carry and "1",
        b"STEPWIRE_NOTIFY": os.fsdecode(options.notify),
    }
    return {name: os.fsencode(text) for name, text in given.items() if text}


def _script_digest(script: bytes | None) -> str:
    return xxh32_hexdigest(for_real_sbatch(script)) if script else "wrap"


def _digest(name: str, text: str | bytes) -> str:
    return xxh32_hexdigest(b"%b=%b" % (os.fsencode(name), os.fsencode(text)))


def without_parents_options(environ: Mapping[str, str], script: bytes | None) -> Mapping[str, str]:
    """A script that submits itself keeps them."""
    parent, *given = environ.get(OPTIONS_VARIABLE, "").split(",")
    if not given or (script and parent == _script_digest(script)):
        return environ
    ours = {
        name for name in environ if name.startswith("STEPWIRE_") and _digest(name, environ[name]) in given
    }
    return {name: text for name, text in environ.items() if name not in {*ours, OPTIONS_VARIABLE}}


def noting_options(
    environ: Mapping[str, str], script: bytes | None, options: Options, variables: Mapping[bytes, bytes]
) -> Mapping[str, str]:
    """`variables` are those that stand for `options`. What the user has set as a variable is inherited."""
    earlier = environ.get(OPTIONS_VARIABLE, "").split(",")
    digests = [
        _digest(name, variables[name.encode()])
        for option in options_of("sbatch")
        for name in option.variables
        if name.encode() in variables
        and (option.field not in options.inherited or _digest(name, environ.get(name, "")) in earlier)
    ]
    return {**environ, OPTIONS_VARIABLE: ",".join([_script_digest(script), *digests])} if digests else environ
