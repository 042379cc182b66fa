"""Running the command of --notify."""

import os
import signal
import subprocess
import tempfile
import threading
from collections import deque
from contextlib import suppress
from functools import partial

from stepwire.daemons.host import processes
from stepwire.daemons.host.masking import Masker
from stepwire.daemons.host.secrets import fingerprints
from stepwire.schemas.errands import HOOK_SECONDS, Hook
from stepwire.schemas.text import printable

_COMPLAINT_BYTES = 300
_READ_BYTES = 16384
_KEPT_READS = 64
_LAST_WORDS_SECONDS = 1.0


def run_hook(hook: Hook, variables: dict[str, str], report: bytes, seconds: float = HOOK_SECONDS) -> str:
    """Returns what went wrong, if anything did. The report goes to stdin and nowhere else."""
    environment = hook.environment | {name.encode(): text.encode() for name, text in variables.items()}
    environment.pop(b"STEPWIRE_NOTIFY", None)  # a hook that runs srun must not call itself
    try:
        with tempfile.TemporaryFile() as stdin:
            stdin.write(report)
            stdin.seek(0)
            process = subprocess.Popen(
                [b"/bin/sh", b"-c", hook.command],
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                bufsize=0,
                env=environment,
                cwd=hook.cwd if os.path.isdir(hook.cwd) else None,
                start_new_session=True,
                preexec_fn=processes.reset_signals,
            )
    except OSError as error:
        return f"could not be started: {error.strerror}"
    # Only the end is kept: a file for all of it would let a hook fill the node's disk.
    ending: deque[bytes] = deque(maxlen=_KEPT_READS)
    assert process.stderr
    chunks = iter(partial(process.stderr.read, _READ_BYTES), b"")
    reader = threading.Thread(target=ending.extend, args=[chunks], daemon=True)
    reader.start()
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        return f"was killed after {seconds:g} s"
    reader.join(_LAST_WORDS_SECONDS)  # a child of the hook may hold the pipe
    said = Masker([fingerprints(hook.environment)]).mask(
        b"".join(ending.copy())
    )  # it goes into the job's log
    complaint = printable(said[-_COMPLAINT_BYTES:].strip().rpartition(b"\n")[2])
    return f"exited with {code}" + (f": {complaint}" if complaint else "") if code else ""
