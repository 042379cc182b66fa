"""Choosing the back end, and finding the real Slurm's commands behind our own."""

import os
from collections.abc import Mapping

from stepwire.daemons.host.home import Home, host_name
from stepwire.schemas.errors import UsageError
from stepwire.srun.backends.base import Backend

SHIM_MARK = ".stepwire-commands"
"""A file of this name marks a folder of our own Slurm-named commands."""
REFUSING_CONF = ".no-slurm.conf"
"""Inside a job of ours, SLURM_CONF names a file of this name, which no real command can parse."""
SAVED_CONF = "STEPWIRE_SLURM_CONF"

_OWN_JOB = "STEPWIRE_JOB_ID"
_SYSTEM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


def real_command(name: str, environ: Mapping[str, str] = os.environ) -> str | None:
    for folder in environ.get("PATH", os.defpath).split(":"):
        path = os.path.join(folder or ".", name)
        if os.access(path, os.X_OK) and os.path.isfile(path):
            if not os.path.exists(os.path.join(os.path.dirname(os.path.realpath(path)), SHIM_MARK)):
                return os.path.abspath(path)
    return None


def in_own_job(environ: Mapping[str, str] = os.environ) -> bool:
    return bool(environ.get(_OWN_JOB)) and environ.get(_OWN_JOB) == environ.get("SLURM_JOB_ID")


def in_real_job(environ: Mapping[str, str] = os.environ) -> bool:
    return bool(environ.get("SLURM_JOB_ID") or environ.get("SPUR_JOB_ID")) and not in_own_job(environ)


def slurm_conf(environ: Mapping[str, str] = os.environ) -> str:
    """The user's own SLURM_CONF, which a job of ours keeps under another name."""
    path = environ.get("SLURM_CONF", "")
    return environ.get(SAVED_CONF, "") if os.path.basename(path) == REFUSING_CONF else path


def without_own_job(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment for a real Slurm, to which one of our job ids would name somebody else's job."""
    if not in_own_job(environ):
        return dict(environ)
    prefixes = ("SLURM_", "SLURMD_", "STEPWIRE_JOB_", SAVED_CONF)
    kept = {
        name: value
        for name, value in environ.items()
        if name == "SLURM_CONF_SERVER" or not name.startswith(prefixes)
    }
    return kept | ({"SLURM_CONF": path} if (path := slurm_conf(environ)) else {})


def has_slurm_settings() -> bool:
    """Whether Slurm's commands would find a cluster, be they on PATH or not."""
    return (
        bool(slurm_conf()) or "SLURM_CONF_SERVER" in os.environ or any(map(os.path.exists, _SYSTEM_CONFIGS))
    )


def slurm_is_configured() -> bool:
    """Asks no command: a Slurm that does not answer is still where the user expects jobs to go."""
    srun = real_command("srun")
    if srun is None:
        return False
    # A distribution's package that nobody has set up would search the DNS for a cluster.
    return in_real_job() or has_slurm_settings() or os.path.dirname(srun) not in ("/usr/bin", "/bin")


def may_be_configured() -> bool:
    """Whether the real Slurm's commands are worth running at all."""
    if (path := slurm_conf()) and not os.path.exists(path):
        return False  # they would wait a minute for the file
    insisted = os.environ.get("STEPWIRE_BACKEND") == "slurm" and real_command("srun") is not None
    return insisted or slurm_is_configured()


def chosen_mark(home: Home) -> str:
    """`stepwire up` makes this file. A fabric that another command has started takes no jobs from Slurm."""
    return f"{home.root}/chosen"


def backend_name(requested: str | None = None) -> str:
    name = requested or os.environ.get("STEPWIRE_BACKEND")
    if name:
        if name not in ("local", "slurm"):
            raise UsageError(f"there is no back end {name[:80]!r}: choose local or slurm")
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
    if name == "slurm":
        from stepwire.srun.backends.slurm import SlurmBackend

        return SlurmBackend()
    from stepwire.srun.backends.local.backend import LocalBackend

    return LocalBackend()


def choose_backend(requested: str | None = None) -> Backend:
    return backend_called(backend_name(requested))
