"""The programs and data that scripts use, in a folder that the jobs' user can read."""

import shutil
import subprocess
from pathlib import Path
from random import Random

_HERE = Path(__file__).parent
# `emit` puts the task's number in place of @.
PAYLOADS = {
    "short": "task @ starts\n\n  loss=0.5 ✓\n".encode(),
    "many": b"".join(b"task @ line %d %s\n" % (n, b"." * (n % 190)) for n in range(1500)),
    "long": b"task @ " + b"long " * 3000 + b"\nshort\n",
    "block": b"@" * 1023 + b"\n" + b"@" * 1024 + b"\n",
    "unfinished": b"task @\nno newline",
    "bar": b"".join(b"\r\x1b[32m%3d%%\x1b[0m @" % n for n in range(0, 101, 10)) + b"\r\n",
    "binary": bytes(range(256)) + Random(0).randbytes(20000),
}


def payload(name: str, task: int) -> bytes:
    return PAYLOADS[name].replace(b"@", b"%d" % task)


def install(folder: Path, blocker: Path | None) -> None:
    """Without a compiler or a `blocker` that was built elsewhere, the kit lacks that program."""
    shutil.copytree(_HERE / "programs", folder)
    shutil.copytree(_HERE.parent / "peers/lookalikes/pyxis", folder / "pyxis")
    shutil.copy(_HERE.parent / "peers/nccl-ras", folder)
    (folder / "payloads").mkdir()
    for name, data in PAYLOADS.items():
        (folder / "payloads" / name).write_bytes(data)
    if blocker:
        shutil.copy(blocker, folder / "blocker")
    elif shutil.which("gcc"):
        subprocess.run(["gcc", "-o", folder / "blocker", folder / "blocker.c"], check=True)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
