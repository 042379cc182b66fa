"""stepwire key"""

import os

import click
from msgspec.structs import replace

from stepwire.daemons.host.addresses import at_host
from stepwire.daemons.host.home import Home
from stepwire.daemons.local import lifecycle
from stepwire.fabric.journal.disk import read_file, replace_file
from stepwire.fabric.net.keys import CONTACT_FORMAT, KeyRing, key_text
from stepwire.schemas.contact import Identity, Role
from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.hostlist import check_node_name
from stepwire.schemas.text import printable
from stepwire.srun.commands.click_support import PATH


def issue_key(home: Home, identity: Identity, address: str | None = None) -> str:
    check_node_name(identity.name)
    config, data = lifecycle.read_config(home), read_file(home.contact)
    if not (config and config.settings.listen and data):
        raise UsageError(
            "keys are for a fabric that listens on TCP: start it with `stepwire up --listen ADDRESS`"
        )
    contact = replace(CONTACT_FORMAT.loads(data, home.contact), keys=KeyRing(home.keys).issue(identity))
    return key_text(at_host(contact, address) if address else contact)


@click.group()
def key() -> None:
    """Issue and revoke keys to a fabric of `stepwire up --listen`. They open no job on Slurm."""


def _issuing(role: Role, help: str) -> None:
    @key.command(role, help=help)
    @click.argument("name")
    @click.option(
        "-o", "--output", type=PATH, metavar="FILE", help="Write it to a file that only you can read."
    )
    @click.option("--address", help="The address that its holder uses, such as 127.0.0.1 behind a tunnel.")
    def issue(name: str, output: str | None, address: str | None) -> None:
        text = issue_key(Home.local(), Identity(role, name), address)
        if output:
            replace_file(os.path.abspath(output), f"{text}\n".encode())
        else:
            click.echo(text)


_issuing("viewer", "Print a key that can watch, and nothing else. Its holder sets STEPWIRE_KEY=FILE.")
_issuing("node", "Print a key with which `stepwire agent` can serve that one node.")


@key.command("list")
def list_keys() -> None:
    """List who holds a key."""
    for holder in sorted(KeyRing(Home.local().keys).holders(), key=lambda each: (each.role, each.name)):
        click.echo(printable(f"{holder.role} {holder.name}"))


@key.command()
@click.argument("role", type=click.Choice(["viewer", "node"]))
@click.argument("name")
def revoke(role: Role, name: str) -> None:
    """Refuse a key from now on, and close its connections within a second."""
    if not KeyRing(Home.local().keys).revoke(Identity(role, name)):
        raise NotFound(f"no {role} called {name} holds a key: see `stepwire key list`")
