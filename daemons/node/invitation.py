"""Asking the workers of a launcher to make themselves known. A task's parent imports this, so it is small.

The way in is PYTHONPATH: unlike torchrun's PYTHON_EXEC, it does no harm in a container that lacks the path.
"""

import os

_LAUNCHERS = (b"torchrun", b"torch.distributed.run", b"torch.distributed.launch", b"accelerate launch")
_SCRIPT_BYTES = 65536
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "worker_site")


def worker_address(publisher: int) -> str:
    """Of an abstract socket. Both ends check who is at the other."""
    return f"stepwire-workers-{publisher}"


def _shell_script(path: bytes) -> bytes:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                text = file.read(_SCRIPT_BYTES)
            first = text.partition(b"\n")[0]
            if path.endswith(b".sh") or (first.startswith(b"#!") and b"sh" in first):
                return text
    except (OSError, ValueError):
        pass
    return b""


def invite_workers(
    argv: "list[bytes]", environment: "dict[bytes, bytes]", cwd: bytes, publisher: int
) -> None:
    """Changes the environment only of a task whose command, or whose shell script, names a launcher."""
    if environment.get(b"STEPWIRE_WORKERS") == b"0":
        return
    text = b" ".join([*argv, *(_shell_script(os.path.join(cwd, word)) for word in argv[:3])])
    if any(launcher in text for launcher in _LAUNCHERS):
        site, path = os.fsencode(_SITE), environment.get(b"PYTHONPATH")
        if site not in (path or b"").split(b":"):
            environment[b"PYTHONPATH"] = site + b":" + path if path else site
            environment[b"STEPWIRE_WORKER_PATH"] = b"kept" if path else b"empty"
        environment[b"STEPWIRE_WORKER_SOCKET"] = worker_address(publisher).encode()
