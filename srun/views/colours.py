"""A colour for each node."""

import os
import re
import zlib

# Red is left out: it would look like an error.
_FOREGROUNDS = (36, 32, 33, 35, 34, 96, 92, 93, 95, 94)
_NUMBERED = re.compile(r"(.*?)([0-9]{0,9})", re.DOTALL)


def wants_colour(fd: int, choice: str) -> bool:
    """`choice` is auto, always or never."""
    if choice != "auto":
        return choice == "always"
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def node_colour(node: str) -> int:
    """The same in every run, and different for nodes with neighbouring numbers."""
    match = _NUMBERED.fullmatch(node)
    stem, number = match.groups() if match else (node, "")
    return _FOREGROUNDS[(zlib.crc32(stem.encode(errors="replace")) + int(number or 0)) % len(_FOREGROUNDS)]


def painted(label: bytes, node: str) -> bytes:
    return b"\x1b[%dm%s\x1b[39m" % (node_colour(node), label) if label else label
