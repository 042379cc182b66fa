"""Choosing the back end, and finding the real Slurm's commands behind our own."""

import os
from collections.abc import Mapping

from stepwire.daemons.home import Home
from stepwire.schemas.errors import Unreachable, UsageError
from stepwire.srun.backends.base import Backend

SHIM_MARK = ".stepwire-commands"
"""A file of this name marks a folder of our own Slurm-named commands."""

_OWN_JOB = "STEPWIRE_JOB_ID"
_SYSTEM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_ANSWER_SECONDS = 30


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


def without_own_job(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment for a real Slurm, to which one of our job ids would name somebody else's job."""
    if not in_own_job(environ):
        return dict(environ)
    prefixes = ("SLURM_", "SLURMD_", "STEPWIRE_JOB_")
    return {
        name: value
        for name, value in environ.items()
        if name.startswith("SLURM_CONF") or not name.startswith(prefixes)
    }


def may_be_configured() -> bool:
    """Whether the real Slurm's commands are worth running at all."""
    sinfo = real_command("sinfo")
    if sinfo is None or real_command("srun") is None:
        return False
    if path := os.environ.get("SLURM_CONF"):
        return os.path.exists(path)  # or they would wait a minute for the file
    if in_real_job() or "SLURM_CONF_SERVER" in os.environ or os.environ.get("STEPWIRE_BACKEND") == "slurm":
        return True
    # A distribution's package that nobody has set up would search the DNS for a cluster.
    return os.path.dirname(sinfo) not in ("/usr/bin", "/bin") or any(map(os.path.exists, _SYSTEM_CONFIGS))


def _slurm_answers() -> bool:
    sinfo = real_command("sinfo")
    if sinfo is None or not may_be_configured():
        return False
    import subprocess

    try:
        nothing = subprocess.DEVNULL
        done = subprocess.run(
            [sinfo, "-h"], stdin=nothing, stdout=nothing, stderr=nothing, timeout=_ANSWER_SECONDS
        )
    except OSError:
        return False
    except subprocess.TimeoutExpired:
        # Guessing "local" would run the job on a login node.
        raise Unreachable("the real sinfo neither answers nor fails: choose with --backend") from None
    return done.returncode == 0


def backend_name(requested: str | None = None) -> str:
    name = requested or os.environ.get("STEPWIRE_BACKEND")
    if name:
        if name not in ("local", "slurm"):
            raise UsageError(f"there is no back end {name[:80]!r}: choose local or slurm")
        return name
    if in_own_job() or os.environ.get("STEPWIRE_KEY"):
        return "local"
    if in_real_job() and real_command("srun"):
        return "slurm"
    return "local" if os.path.exists(Home.local().config) or not _slurm_answers() else "slurm"


def backend_called(name: str) -> Backend:
    if name == "slurm":
        from stepwire.srun.backends.slurm import SlurmBackend

        return SlurmBackend()
    from stepwire.srun.backends.local import LocalBackend

    return LocalBackend()


def choose_backend(requested: str | None = None) -> Backend:
    return backend_called(backend_name(requested))
