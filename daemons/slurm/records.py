"""What the hubs of a real Slurm's steps leave in the shared state folder."""

import os
import time

from msgspec import Struct

from stepwire.daemons.home import Home
from stepwire.daemons.hub.trash import Trash
from stepwire.daemons.jobs.catalog import Catalog
from stepwire.daemons.jobs.retention import Retention
from stepwire.daemons.processes import is_alive
from stepwire.fabric.disk import LocalDisk, read_file, replace_file
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import Malformed
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.specs import Owner
from stepwire.schemas.stored import JOB_FORMAT, Settings, StoredJob
from stepwire.schemas.wire import FileFormat

_SWEEP_SECONDS = 600
_ABANDONED_SECONDS = 30 * 86400


class HubAddress(Struct, frozen=True):
    """In a step's folder for as long as its hub runs. It holds a key."""

    process: Owner
    local: Contact
    remote: Contact


_ADDRESS: FileFormat[HubAddress] = FileFormat("address", 1, HubAddress)


def address_path(home: Home, step: StepKey) -> str:
    return f"{home.jobs}/{step.folder}/address"


def write_address(home: Home, step: StepKey, address: HubAddress) -> None:
    replace_file(address_path(home, step), _ADDRESS.dumps(address))


def read_address(home: Home, step: StepKey) -> HubAddress | None:
    path = address_path(home, step)
    try:
        # Listing a folder makes an NFS client forget that it found no such file a moment ago.
        return (
            _ADDRESS.loads(read_file(path) or b"", path)
            if "address" in os.listdir(os.path.dirname(path))
            else None
        )
    except (OSError, Malformed):
        return None


def live_hubs(home: Home, job: int) -> set[int]:
    """The process ids of the job's hubs on this host."""
    addresses = (read_address(home, step) for step in Catalog(LocalDisk(home.jobs)).steps(job))
    return {address.process.pid for address in addresses if address and is_alive(address.process)}


def write_job(home: Home, job: Job) -> None:
    replace_file(f"{home.jobs}/{job.id}/job", JOB_FORMAT.dumps(StoredJob(job=job)))


def set_aside(home: Home, folder: str) -> None:
    """Slurm's ids come round again. What an earlier job left under this one is kept out of its way."""
    if os.path.exists(f"{home.jobs}/{folder}"):
        os.makedirs(f"{home.root}/earlier", 0o700, exist_ok=True)
        os.rename(f"{home.jobs}/{folder}", f"{home.root}/earlier/{folder.replace('/', '.')}-{time.time_ns()}")


def sweep(home: Home, settings: Settings, trash: Trash) -> None:
    """Applies the total quota. No daemon is there to do it, so a hub does as it ends, every few minutes."""
    stamp = f"{home.root}/swept"
    if os.path.exists(stamp) and abs(time.time() - os.stat(stamp).st_mtime) < _SWEEP_SECONDS:
        return
    replace_file(stamp, b"")
    catalog, busy = Catalog(LocalDisk(home.jobs)), set()
    jobs = catalog.job_ids()
    for step in (step for job in jobs for step in catalog.steps(job)):
        path = address_path(home, step)
        if (
            os.path.exists(path)
            and time.time() - os.stat(os.path.dirname(path)).st_mtime < _ABANDONED_SECONDS
        ):
            busy.add(step)
    retention = Retention(home.jobs, settings, trash)
    retention.survey(jobs, {step.job for step in busy}, busy)
    retention.enforce(0, max(jobs, default=0))
