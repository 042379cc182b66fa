"""A program that sums up dumps of PyTorch's Flight Recorder, as one line of JSON each.

A pickle without any class can still take all memory or time, and its folder may hang. So this is a process
of its own, with limits. It uses only the standard library.
"""

import io
import json
import math
import os
import pickle
import resource
import stat
import sys
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

_FILE_BYTES = 64 << 20
_MEMORY_BYTES = 768 << 20
_CPU_SECONDS = 10
_FOLDER_ENTRIES = 100_000
_KEPT_CALLS = 4
_FRAMES = 64
_GROUPS = 64
_CHARACTERS = 1000


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("a dump has no classes")


def _text(value: object) -> str:
    if not isinstance(value, str) or len(value) > _CHARACTERS:
        raise ValueError
    return value.encode(errors="replace").decode()


def _is_open(entry: dict[str, Any]) -> bool:
    """Gloo leaves the state at `scheduled`, and NCCL may retire a collective that has timed out."""
    if entry["profiling_name"].startswith("gloo:"):
        return not entry["retired"]
    return bool(entry["state"] != "completed")


def _number(entry: dict[str, Any]) -> int:
    return int(entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"])


def _call(entry: dict[str, Any]) -> dict[str, object]:
    frames = entry.get("frames", [])[:_FRAMES]
    sizes = (str(math.prod(map(int, size[:16]))) for size in entry.get("input_sizes", [])[:4])
    return {
        "number": _number(entry),
        "operation": _text(entry["profiling_name"]).rpartition(":")[2],
        "sizes": ", ".join(sizes),
        "created_ns": int(entry["time_created_ns"]),
        "is_open": _is_open(entry),
        "stack": [
            f"{_text(each['name'])} ({_text(each['filename'])}:{int(each['line'])})" for each in frames
        ],
    }


def _summary(dump: dict[str, Any]) -> dict[str, object]:
    """Of each group, the first collectives that are open and the last ones."""
    by_group: dict[str, list[dict[str, Any]]] = {}
    transfers = False
    for entry in dump["entries"]:
        if entry.get("is_p2p"):
            transfers |= _is_open(entry)
        else:
            by_group.setdefault(_text(entry["process_group"][0]), []).append(entry)
    groups = []
    for name, entries in islice(by_group.items(), _GROUPS):
        # Collectives end in order, so one that looks open before a finished one was only never examined.
        ended = max((at for at, each in enumerate(entries) if not _is_open(each)), default=-1)
        kept = {*range(ended + 1, len(entries))[:_KEPT_CALLS], *range(len(entries))[-_KEPT_CALLS:]}
        calls = [_call(entries[at]) | ({"is_open": False} if at <= ended else {}) for at in sorted(kept)]
        members = json.loads(dump.get("pg_config", {}).get(name, {}).get("ranks", "[]"))
        is_default = entries[0]["process_group"][1] == "default_pg"
        groups.append({"name": name, "is_default": is_default, "members": members, "calls": calls})
    times = [int(entry["time_created_ns"]) for entry in dump["entries"]]
    return {"groups": groups, "transfers": transfers, "first_ns": min(times), "last_ns": max(times)}


def _read(path: str) -> dict[str, object]:
    """Empty if it cannot be read."""
    with suppress(Exception), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return _summary(_PlainUnpickler(io.BytesIO(file.read(_FILE_BYTES))).load())
    return {}


def _files(prefix: str, since_ns: int, until_ns: int) -> list[tuple[int, str, int]]:
    """The user's own, with their ranks and times."""
    (folder, start), found = os.path.split(prefix), []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in islice(entries, _FOLDER_ENTRIES):
            rank = entry.name[len(start) :]
            if entry.name.startswith(start) and rank.isascii() and rank.isdigit() and len(rank) < 8:
                with suppress(OSError):
                    status = entry.stat()
                    is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid()
                    if is_own and since_ns <= status.st_mtime_ns <= until_ns:
                        found.append((int(rank), entry.path, status.st_mtime_ns))
    return sorted(found)


def main() -> None:
    """All files are listed first, so that one which is not reached is not taken for absent."""
    for limit, most in (
        (resource.RLIMIT_AS, _MEMORY_BYTES),
        (resource.RLIMIT_CPU, _CPU_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    since_ns, until_ns = map(int, sys.argv[1:3])
    for source, prefix in enumerate(sys.argv[3:]):
        files = _files(prefix, since_ns, until_ns)
        for has_contents in (False, True):
            for rank, path, written_ns in files:
                head = {"source": source, "rank": rank, "written_ns": written_ns}
                print(json.dumps(head | (_read(path) if has_contents else {})), flush=True)


if __name__ == "__main__":
    main()
