"""Choosing the back end."""

import os
from importlib import import_module

from stepwire.daemons.host.home import Home, host_name
from stepwire.schemas.errors import UsageError
from stepwire.srun.backend_table import BACKENDS
from stepwire.srun.backends.base import Backend
from stepwire.srun.site import in_own_job, in_real_job, slurm_is_configured


def chosen_mark(home: Home) -> str:
    """`stepwire up` makes this file. A fabric that another command has started takes no jobs from Slurm."""
    return f"{home.root}/chosen"


def backend_name(requested: str | None = None) -> str:
    name = requested or os.environ.get("STEPWIRE_BACKEND")
    if name:
        if name not in BACKENDS:
            raise UsageError(f"there is no back end {name[:80]!r}: choose {' or '.join(BACKENDS)}")
        return name
    if in_own_job() or os.environ.get("STEPWIRE_KEY") or not slurm_is_configured():
        return "local"
    if in_real_job():
        return "slurm"  # without a look at the state folder, which may be frozen
    return "local" if os.path.exists(chosen_mark(Home.local())) else "slurm"


def placement_notice(backend: str, requested: str | None) -> str:
    """The line for a new job that does not go to the Slurm that is there."""
    if backend != "local" or in_own_job() or not slurm_is_configured():
        return ""
    variable = next((name for name in ("STEPWIRE_BACKEND", "STEPWIRE_KEY") if os.environ.get(name)), None)
    cause = "--backend" if requested else variable or "`stepwire up` (until `stepwire down`)"
    fabric = (
        "the fabric of that key" if os.environ.get("STEPWIRE_KEY") else f"the local fabric of {host_name()}"
    )
    return f"because of {cause}, this job runs on {fabric}, not on Slurm"


def backend_called(name: str) -> Backend:
    backend: Backend = getattr(import_module(f"{__package__}.{name}.backend"), BACKENDS[name])()
    return backend


def choose_backend(requested: str | None = None) -> Backend:
    return backend_called(backend_name(requested))
