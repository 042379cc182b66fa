"""Which cluster the real Slurm's commands speak to, and so which state folder is meant."""

import os
import time
from contextlib import suppress

from xxhash import xxh3_64_hexdigest

from stepwire.daemons.host.home import make_runtime_folder, runtime_root, slurm_root
from stepwire.daemons.slurm import site_config
from stepwire.daemons.slurm.clusters import StateFolder
from stepwire.fabric.journal.disk import read_file, replace_file
from stepwire.schemas.errors import StepwireError
from stepwire.srun.site import in_real_job, is_spur, may_be_configured, real_command

_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
_NAME_SECONDS = 86400
_SILENCE_SECONDS = 60
_ANSWER_SECONDS = 10


def state_folder(ask: bool = True) -> StateFolder:
    """For viewers, STEPWIRE_CLUSTER names another cluster."""
    chosen = os.environ.get("STEPWIRE_CLUSTER")
    return StateFolder(slurm_root(), cluster_name(ask) if chosen is None else chosen.lower())


def cluster_folder() -> str:
    """On this host, for what its commands have answered."""
    words = [real_command("squeue") or "", *(os.environ.get(name, "") for name in _CLUSTER_VARIABLES)]
    return f"{runtime_root()}/queue-{xxh3_64_hexdigest(os.fsencode(chr(10).join(words)))}"


def cluster_name(ask: bool = True) -> str:
    """Empty if there is none to be had. Without `ask`, the controller's last answer must do."""
    if in_real_job():
        return os.environ.get("SLURM_CLUSTER_NAME", "").lower()
    chosen = os.environ.get("SLURM_CLUSTERS", "")
    if chosen not in ("", "all") and "," not in chosen:
        return chosen.lower()
    return (site_config.cluster_name() or _controllers_answer(ask)).lower()


def _controllers_answer(ask: bool) -> str:
    """Where the configuration is no file that we know of."""
    srun, scontrol = real_command("srun") or "", real_command("scontrol") or ""
    if not may_be_configured() or is_spur() or os.path.dirname(scontrol) != os.path.dirname(srun):
        return ""
    from stepwire.daemons.slurm.says import listings
    from stepwire.srun.backends.slurm.job_state.queue import run_real

    name, path = "", f"{cluster_folder()}/name"
    with suppress(OSError, StepwireError):
        make_runtime_folder(os.path.dirname(path))
        name = os.fsdecode(read_file(path) or b"")
        if time.time() - os.stat(path).st_mtime < (_NAME_SECONDS if name else _SILENCE_SECONDS):
            return name
    if not ask:
        return name
    with suppress(OSError, StepwireError):
        name = (
            listings.setting("ClusterName", run_real("scontrol", "show", "config", seconds=_ANSWER_SECONDS))
            or name
        )
    with suppress(OSError):
        replace_file(path, os.fsencode(name))
    return name
