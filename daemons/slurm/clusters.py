"""Each cluster numbers its own jobs, so those that share a home get a state folder each.

The first has the folder itself, and notes its name there. The others have `clusters/NAME` inside it.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home
from stepwire.daemons.slurm.records import read_job
from stepwire.fabric.journal.disk import create_file, list_folder, read_stored
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.wire import FileFormat

_OWNER: FileFormat[str] = FileFormat("cluster", 1, str)
_COMPARED_JOBS = 200
_ANSWER_SECONDS = 10


class StateFolder(Struct, frozen=True):
    """Only `home` touches it."""

    root: str
    cluster: str = ""
    """Empty where that is not known, which stands for the first."""

    def home(self, *, create: bool = False, ask: bool = True) -> Home:
        first = Home(self.root)
        if not self.cluster:
            return first
        name = re.sub(r"[^a-z0-9_-]", "_", self.cluster.lower())
        own, path = Home(f"{first.root}/clusters/{name}"), f"{first.root}/cluster"
        with suppress(OSError):
            if (owner := read_stored(_OWNER, path)) is None:
                if not ask:
                    return own if os.path.isdir(own.root) else first
                is_theirs = not os.path.isdir(own.root) and _has_jobs_of_this_cluster(first)
                if is_theirs is False:
                    os.makedirs(own.root, 0o700, exist_ok=True)
                    return own
                if is_theirs and (create or os.path.isdir(first.root)):
                    create_file(path, _OWNER.dumps(name))
                    owner = read_stored(_OWNER, path)  # another cluster may have been faster
            return first if owner in (None, name) else own
        return first


def _families(nodes: Iterable[str]) -> set[str]:
    """In a cloud, nodes come and go, and only the start of their names stays."""
    return {re.split(r"[0-9]", node)[0] for node in nodes}


def _has_jobs_of_this_cluster(home: Home) -> bool | None:
    """For a folder from before clusters were told apart. True if it has none; None if Slurm does not say."""
    nodes: set[str] = set()
    for job in sorted(map(int, filter(str.isdecimal, list_folder(home.jobs))))[-_COMPARED_JOBS:]:
        with suppress(StepwireError):
            nodes.update(stored.job.nodes if (stored := read_job(home, job)) else ())
    if not nodes:
        return True
    environment = {name: text for name, text in os.environ.items() if not name.startswith("SINFO_")}
    environment["STEPWIRE_BACKEND"] = "slurm"
    with suppress(OSError):
        listed = processes.ask(["sinfo", "-ahN", "-o", "%N"], _ANSWER_SECONDS, environment).stdout.split()
        return not _families(nodes).isdisjoint(_families(map(os.fsdecode, listed))) if listed else None
    return None
