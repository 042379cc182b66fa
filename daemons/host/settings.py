"""Reading STEPWIRE_* settings, and finding the address that other hosts can reach."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from stepwire.schemas import limits
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import UsageError
from stepwire.schemas.stored import Settings


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,6})?) ?([KMGT]?)(?:I?B)?", text.upper())
    size = int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")) if match else 0
    if size < limits.LEAST_QUOTA_BYTES:
        raise ValueError("a size of at least 1M, such as 500M or 20G")
    return size


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ValueError("a whole number above 0")
    return int(text)


def _percent(text: str) -> int:
    if not re.fullmatch(r"(?:[1-9][0-9]?|100)%?", text):
        raise ValueError("a percentage from 1 to 100")
    return int(text.removesuffix("%"))


def _ports(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) - 2 <= 65533:
        raise ValueError("a range of at least three ports, such as 40000-40099")
    return int(match[1]), int(match[2])


_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "STEPWIRE_STEP_QUOTA": ("step_quota_bytes", _size),
    "STEPWIRE_TOTAL_QUOTA": ("total_quota_bytes", _size),
    "STEPWIRE_KEEP_STEPS": ("kept_steps", _count),
    "STEPWIRE_DISK_SHARE": ("disk_share_percent", _percent),
    "STEPWIRE_NODE_TIMEOUT": ("node_silence_seconds", _count),
    "STEPWIRE_IDLE_EXIT": ("idle_exit_seconds", _count),
    "STEPWIRE_LISTEN": ("listen", str),
    "STEPWIRE_PORTS": ("ports", _ports),
}


def read_settings(environ: Mapping[str, str] = os.environ, base: Settings | None = None) -> Settings:
    values = {}
    for variable, (field, parse) in _VARIABLES.items():
        if text := environ.get(variable, "").strip():
            try:
                values[field] = parse(text)
            except ValueError as error:
                raise UsageError(f"{variable}={text[:80]!r} will not do: give {error}") from None
    if "node_silence_seconds" in values:
        values["node_patience_seconds"] = values["node_silence_seconds"]
    return replace(base or Settings(), **values)


def local_contact(folder: str) -> Contact:
    return Contact(
        control=f"ipc://{folder}/control", ingest=f"ipc://{folder}/ingest", feed=f"ipc://{folder}/feed"
    )


def listen_addresses(listen: str) -> tuple[str, str]:
    """For an interface, a host name, an address or `*`: what to bind, and what to tell others."""
    import socket

    if listen in ("*", "0.0.0.0", "::"):
        return "::" if listen == "::" else "0.0.0.0", socket.gethostname()
    if listen in (name for _, name in socket.if_nameindex()):
        import psutil

        found = [
            each.address for each in psutil.net_if_addrs().get(listen, ()) if each.family == socket.AF_INET
        ]
    else:
        try:
            name = listen.encode() if listen.isascii() else listen  # text would load the IDNA tables
            found = [
                str(each[4][0]) for each in sorted(socket.getaddrinfo(name, None), key=lambda each: each[0])
            ]
        except (OSError, UnicodeError):
            found = []
    if not found:
        raise UsageError(
            f"cannot listen on {listen!r}: give an address of this host, or an interface that has one"
        )
    return found[0], found[0]
