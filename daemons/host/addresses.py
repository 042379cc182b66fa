"""Finding an address under which a hub answers."""

import socket
from collections.abc import Iterable

from msgspec.structs import replace

from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import Unreachable

_CONNECT_SECONDS = 3.0

CONTROLLER_VARIABLE = "STEPWIRE_CONTROLLER_ADDRESS"
"""Tells a task on another host the address under which its node has reached the controller."""


def host_and_port(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def at_host(contact: Contact, host: str) -> Contact:
    def moved(endpoint: str) -> str:
        return f"tcp://{f'[{host}]' if ':' in host else host}:{host_and_port(endpoint)[1]}"

    return replace(
        contact, control=moved(contact.control), ingest=moved(contact.ingest), feed=moved(contact.feed)
    )


def connection_error(contact: Contact) -> OSError | None:
    """Why nothing listens there. ZeroMQ itself would go on trying in silence."""
    host, port = host_and_port(contact.control)
    try:
        socket.create_connection((host.encode(), port), _CONNECT_SECONDS).close()  # type: ignore[arg-type]
    except OSError as error:
        return error
    return None


def first_reachable(contact: Contact, likelier_hosts: Iterable[str]) -> Contact:
    """An address in the contact is the user's choice. A host name is only tried after the likelier hosts."""
    host = host_and_port(contact.control)[0]
    is_address = ":" in host or host.replace(".", "").isdigit()
    error = None
    for candidate in dict.fromkeys([host] if is_address else [*likelier_hosts, host]):
        if (error := connection_error(found := at_host(contact, candidate))) is None:
            return found
    raise Unreachable(
        f"cannot reach the collector at {contact.control} ({error and (error.strerror or error)}): "
        "set STEPWIRE_LISTEN to an interface, and STEPWIRE_PORTS to ports, that this node can reach"
    )
