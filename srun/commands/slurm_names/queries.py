"""What the listing commands ask of the fabric. It is loaded on first use, so that they work without it."""

from stepwire.schemas.messages import FabricStatus, GetStatus, JobList, ListJobs
from stepwire.schemas.status import NodeStatus


def list_jobs() -> JobList:
    from stepwire.srun.backends.local.backend import connect

    with connect() as client:
        return client.call(ListJobs(), JobList)


def list_nodes() -> list[NodeStatus]:
    from stepwire.srun.backends.local.backend import connect

    with connect() as client:
        return client.call(GetStatus(), FabricStatus).nodes
