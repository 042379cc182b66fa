"""Running the command of --notify."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress

from stepwire.daemons.host import processes
from stepwire.schemas.errands import HOOK_SECONDS, Hook
from stepwire.schemas.text import printable

_COMPLAINT_BYTES = 300


def run_hook(hook: Hook, variables: dict[str, str], report: bytes, seconds: float = HOOK_SECONDS) -> str:
    """Returns what went wrong, if anything did. The report goes to stdin and nowhere else."""
    environment = hook.environment | {name.encode(): text.encode() for name, text in variables.items()}
    environment.pop(b"STEPWIRE_NOTIFY", None)  # a hook that runs srun must not call itself
    try:
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr:
            stdin.write(report)
            stdin.seek(0)
            process = subprocess.Popen(
                [b"/bin/sh", b"-c", hook.command],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                env=environment,
                cwd=hook.cwd if os.path.isdir(hook.cwd) else None,
                start_new_session=True,
                preexec_fn=processes.reset_signals,
            )
            try:
                code = process.wait(seconds)
            except subprocess.TimeoutExpired:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                return f"was killed after {seconds:g} s"
            stderr.seek(max(0, os.fstat(stderr.fileno()).st_size - _COMPLAINT_BYTES))
            complaint = printable(stderr.read(_COMPLAINT_BYTES).strip().rpartition(b"\n")[2])
    except OSError as error:
        return f"could not be started: {error.strerror}"
    return f"exited with {code}" + (f": {complaint}" if complaint else "") if code else ""
