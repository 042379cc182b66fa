"""stepwire up and stepwire down"""

import os
import time

import click
from msgspec.structs import replace

from stepwire.daemons import lifecycle
from stepwire.daemons.home import Home, host_name
from stepwire.daemons.settings import listen_addresses, read_settings
from stepwire.fabric.disk import remove_file
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError, Unreachable
from stepwire.schemas.hostlist import compress
from stepwire.schemas.messages import Done, FabricStatus, GetStatus, JobList, ListJobs, Shutdown
from stepwire.schemas.stored import FabricConfig
from stepwire.srun.backends import local

_READY_SECONDS = 60.0


def stop_fabric(home: Home) -> bool:
    """False if none was running."""
    running = os.path.exists(home.wanted) or local.remote_contact(home) is not None
    unfinished = bool(os.path.isdir(home.steps) and os.listdir(home.steps))
    if running or (unfinished and lifecycle.read_config(home)):
        with local.connect() as client:
            client.call(Shutdown(), Done)
        lifecycle.await_keeper_exit(home)
    if not os.path.exists(home.wanted):
        remove_file(home.config)
    return running


def await_nodes(names: set[str], seconds: float = _READY_SECONDS) -> FabricStatus:
    deadline = time.monotonic() + seconds
    with local.connect() as client:
        while True:
            status = client.call(GetStatus(), FabricStatus)
            missing = names - {node.name for node in status.nodes if node.up}
            if not missing:
                return status
            if time.monotonic() > deadline:
                raise Unreachable(f"{compress(sorted(missing))} did not come up: see {Home.local().log}")
            time.sleep(0.02)


def start_fabric(home: Home, config: FabricConfig) -> None:
    """Replaces a fabric of another shape, unless that has jobs."""
    current = lifecycle.read_config(home)
    if current and current != config:
        if os.path.exists(home.wanted):
            with local.connect() as client:
                if any(job.active for job in client.call(ListJobs(), JobList).jobs):
                    raise StepwireError(
                        "a fabric with other settings is running jobs: `stepwire down` ends them"
                    )
        stop_fabric(home)
    lifecycle.ensure_running(home, local.MAIN_MODULE, lambda: config)


@click.command()
@click.option(
    "--nodes",
    type=click.IntRange(0, limits.LOCAL_NODES),
    envvar="STEPWIRE_NODES",
    help="Local nodes n1..nN. Default: 4.",
)
@click.option(
    "--cpus",
    type=click.IntRange(1, limits.CPUS_PER_NODE),
    envvar="STEPWIRE_CPUS",
    help="CPUs to count on each node. Default: 8.",
)
@click.option("--listen", help="Also accept keys over TCP, on this address or interface.")
@click.option("--ports", help="A range to take the three TCP ports from, such as 40000-40099.")
def up(nodes: int | None, cpus: int | None, listen: str | None, ports: str | None) -> None:
    """Start a fabric, and return when its nodes are ready."""
    home = Home.local()
    flags = {"STEPWIRE_LISTEN": listen, "STEPWIRE_PORTS": ports}
    config = lifecycle.read_config(home) or FabricConfig(host=host_name())
    settings = read_settings(
        {**os.environ, **{name: text for name, text in flags.items() if text}}, config.settings
    )
    if settings.listen:
        listen_addresses(settings.listen)
    config = replace(
        config,
        local_nodes=config.local_nodes if nodes is None else nodes,
        cpus=cpus or config.cpus,
        settings=settings,
    )
    try:
        start_fabric(home, config)
        status = await_nodes({f"n{number}" for number in range(1, config.local_nodes + 1)})
    except StepwireError:
        if not os.path.exists(home.wanted):
            remove_file(home.config)  # so that the next command does not fail in the same way
        raise
    names = compress([node.name for node in status.nodes if node.up]) or "none"
    click.echo(
        f"The fabric is up. Nodes: {names}"
        + (f"; listening on {status.endpoints[0]}" if status.endpoints else "")
    )


@click.command()
def down() -> None:
    """Cancel all jobs and stop the fabric. Journals stay readable."""
    click.echo("The fabric is down." if stop_fabric(Home.local()) else "No fabric was running.")
