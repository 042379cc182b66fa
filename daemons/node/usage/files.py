"""Reading the kernel's small files, with as few calls as can be."""

import os
import re


def read(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, 16384)
        finally:
            os.close(fd)
    except OSError:
        return b""


def number_in(path: str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None


def field(text: bytes, name: bytes) -> int:
    """Of lines such as `anon 12` or `RssAnon: 12 kB`. 0 if there is none."""
    match = re.search(rb"\n%b:?\s+(\d+)" % name, b"\n" + text)
    return int(match[1]) if match else 0
