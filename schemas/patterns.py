"""Slurm's file name patterns, such as out/%x-%j_%03t.log."""

import os
import re

from stepwire.schemas.ids import BATCH
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.specs import FileRoute

_FIELD = re.compile(rb"%%|%([0-9]*)([AabJjNnrSstux])")
_WIDEST_PADDING = 10
_NO_ARRAY_INDEX = 4294967294  # what Slurm writes for %a outside an array


def is_per_task(route: FileRoute) -> bool:
    """Whether the path depends on the task or its node."""
    return _has_field(route, (b"t", b"n", b"N"))


def is_per_node(route: FileRoute) -> bool:
    return _has_field(route, (b"n", b"N"))


def _has_field(route: FileRoute, letters: tuple[bytes, ...]) -> bool:
    if route.literal or b"\\" in route.pattern:
        return False
    return any(match[2] in letters for match in _FIELD.finditer(route.pattern))


def expand_path(
    route: FileRoute, facts: JobFacts, step: int, *, task: int = 0, node: str = "", node_index: int = 0
) -> bytes:
    """An absolute path. As in Slurm, a backslash anywhere turns expansion off and is dropped."""
    if route.literal:
        return os.path.join(route.base, route.pattern)
    if b"\\" in route.pattern:
        return os.path.join(route.base, route.pattern.replace(b"\\", b""))
    array_index = _NO_ARRAY_INDEX if facts.array_index is None else facts.array_index
    values: dict[bytes, int | str] = {
        b"A": facts.id if facts.array_job is None else facts.array_job,
        b"a": array_index,
        b"b": array_index % 10,
        b"J": facts.id,
        b"j": facts.id,
        b"N": node,
        b"n": node_index,
        b"r": facts.attempt,
        b"S": facts.sluid or facts.id,
        b"s": "batch" if step == BATCH else step,
        b"t": task,
        b"u": facts.user,
        b"x": facts.name,
    }

    def replace(match: re.Match[bytes]) -> bytes:
        if not match[2]:
            return b"%"
        value = values[match[2]]
        if isinstance(value, str):
            return _harmless(value)
        width = min(int(match[1].lstrip(b"0")[:3] or 0), _WIDEST_PADDING)
        suffix = b".%d" % step if match[2] == b"J" and step != BATCH else b""
        return b"%0*d%s" % (width, value, suffix)

    return os.path.join(route.base, _FIELD.sub(replace, route.pattern))


def _harmless(name: str) -> bytes:
    """A name that stays inside its path component, whatever stands beside it."""
    if not name.strip("."):
        return b"_" * max(1, len(name))
    return name.encode(errors="surrogateescape").replace(b"/", b"_").replace(b"\0", b"_")
