"""stepwire up and stepwire down"""

import contextlib
import os
import time

import click
from msgspec.structs import replace

from stepwire.daemons.host.home import Home, host_name
from stepwire.daemons.host.settings import listen_addresses, read_settings
from stepwire.daemons.local import lifecycle
from stepwire.daemons.local.controller import local_node_names
from stepwire.fabric.journal.disk import remove_file, replace_file
from stepwire.schemas import limits
from stepwire.schemas.contact import Identity
from stepwire.schemas.errors import StepwireError, Unreachable, UsageError
from stepwire.schemas.hostlist import compress
from stepwire.schemas.messages import Done, FabricStatus, GetStatus, JobList, ListJobs, Shutdown
from stepwire.schemas.stored import FabricConfig
from stepwire.srun.backends.choice import chosen_mark
from stepwire.srun.backends.local import backend as local
from stepwire.srun.backends.local.ssh import SshStarter, parse_hosts
from stepwire.srun.commands.click_support import PATH
from stepwire.srun.commands.key import issue_key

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
        remove_file(chosen_mark(home))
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
    lifecycle.ensure_running(home, lambda: config)


def _start_remote_agents(home: Home, hosts: list[str], starter: SshStarter) -> bool:
    """Reports on stderr. False if any host failed; the others stay up."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    failures = 0
    columns = ("Starting agents", BarColumn(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=len(hosts))
        results = starter.start_all(hosts, lambda host: issue_key(home, Identity("node", host)))
        for count, (host, failure) in enumerate(results, 1):
            progress.advance(bar)
            if failure:
                failures += 1
                console.print(f"stepwire: error: {host}: {failure}", style="red")
            elif not console.is_terminal:
                console.print(f"{host} is up ({count} of {len(hosts)})")
    return not failures


def _wished_config(
    home: Home, nodes: int | None, cpus: int | None, hosts: list[str], flags: dict[str, str | None]
) -> FabricConfig:
    """What is not named stays as the running fabric has it."""
    config = lifecycle.read_config(home) or FabricConfig(host=host_name())
    given = {name: text for name, text in flags.items() if text}
    settings = read_settings({**os.environ, **given}, config.settings)
    if hosts and not settings.listen:
        settings = replace(settings, listen="*")
    if settings.listen:
        listen_addresses(settings.listen)
    if nodes is None:
        nodes = 0 if hosts else config.local_nodes
    remote = tuple(hosts) or config.remote_nodes
    config = replace(
        config, local_nodes=nodes, cpus=cpus or config.cpus, remote_nodes=remote, settings=settings
    )
    if twice := set(remote) & set(local_node_names(config)):
        raise UsageError(f"{min(twice)} would be both a local node and a host: give --nodes 0")
    return config


@click.command()
@click.option(
    "--nodes",
    type=click.IntRange(0, limits.LOCAL_NODES),
    envvar="STEPWIRE_NODES",
    help="Local nodes n1..nN. Default: as it runs now, or 4; with --hosts, 0.",
)
@click.option(
    "--cpus",
    type=click.IntRange(1, limits.CPUS_PER_NODE),
    envvar="STEPWIRE_CPUS",
    help="CPUs to count on each node. Default: 8, or all of a host's.",
)
@click.option("--hosts", type=PATH, metavar="LIST|FILE", help="Start agents on these hosts through ssh.")
@click.option("--ssh", envvar="STEPWIRE_SSH", default="ssh", help="The ssh command, with any options.")
@click.option("--remote-command", envvar="STEPWIRE_REMOTE_COMMAND", help="How to run stepwire on the hosts.")
@click.option("--listen", help="Also accept keys over TCP, on this address or interface.")
@click.option("--ports", help="A range to take the three TCP ports from, such as 40000-40099.")
def up(
    nodes: int | None,
    cpus: int | None,
    hosts: str | None,
    ssh: str,
    remote_command: str | None,
    listen: str | None,
    ports: str | None,
) -> int:
    """Start a fabric of Stepwire's own nodes, and return when they are ready.

    On Slurm you do not need it. Until `stepwire down`, the jobs that you start on this host then run on
    these nodes, and not on Slurm.
    """
    if os.environ.get("STEPWIRE_KEY"):
        raise UsageError("STEPWIRE_KEY names somebody else's fabric: unset it to start your own")
    home = Home.local()
    names = [] if hosts is None else parse_hosts(hosts)
    starter = SshStarter(ssh, remote_command, cpus)
    config = _wished_config(home, nodes, cpus, names, {"STEPWIRE_LISTEN": listen, "STEPWIRE_PORTS": ports})
    unchanged = lifecycle.read_config(home) == config and os.path.exists(home.wanted)
    try:
        start_fabric(home, config)
        status = await_nodes(set(local_node_names(config)))
    except StepwireError:
        if not os.path.exists(home.wanted):
            remove_file(home.config)  # so that the next command does not fail in the same way
            remove_file(chosen_mark(home))
        raise
    complete = True
    if unchanged:  # a new key would lock out an agent that is merely late
        with contextlib.suppress(Unreachable):
            await_nodes(set(config.remote_nodes), limits.LINK_SILENCE_SECONDS)
        status = await_nodes(set())
    if missing := [node.name for node in status.nodes if node.name in config.remote_nodes and not node.up]:
        complete = _start_remote_agents(home, missing, starter)
        status = await_nodes(set())
    ready = compress([node.name for node in status.nodes if node.up])
    if not (ready or complete):
        stop_fabric(home)
        return 1
    replace_file(chosen_mark(home), b"")
    where = f"; listening on {status.endpoints[0]}" if status.endpoints else ""
    click.echo(f"The fabric is up. Nodes: {ready or 'none'}{where}")
    return 0 if complete else 1


@click.command()
def down() -> None:
    """Stop the fabric of Stepwire's own nodes, and cancel its jobs.

    Journals stay readable. Jobs on Slurm are left alone.
    """
    click.echo("The fabric is down." if stop_fabric(Home.local()) else "No fabric was running.")
