"""The folder through which one srun and its job's collector talk, so that either can be away for any time.

srun loads this in a bare Python, so it imports next to nothing. Short facts are symbolic links, which fit
on a full disk. The folder's name has the version of all this.
"""

import os

LAUNCHES = "launches2"
WAKE = "wake.fifo"
"""In the job's folder. A launch's token on it has the collector look at that launch."""

# The collector's news, a line each: one of these words, a space, and the rest.
STEP, LISTED, ERRORS, SAY, BUSY, FAILED, SUMMARY, DONE = (
    b"step",  # JOB STEP ATTEMPT
    b"listed",  # viewers can find the step, or that is not worth waiting for
    b"errors",  # the file that takes the step's stderr
    b"say",  # a line for the caller's stderr
    b"busy",  # the journal is still being completed
    b"failed",  # why a file of ours lacks output
    b"summary",  # failed tasks are worth one
    b"done",
)
_LINE_BYTES = 4096
_SAID_BYTES = 1 << 20


def _write_if_read(fifo: str, line: bytes) -> bool:
    try:
        with open(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            return bool(pipe.write(line[: _LINE_BYTES - 1] + b"\n"))
    except OSError:
        return False


class LaunchFolder:
    def __init__(self, job_folder: str, token: int) -> None:
        self.job_folder, self.token = job_folder, token
        self.path = f"{job_folder}/{LAUNCHES}/{token}"
        self.record_path = f"{self.path}/record"
        self.news_path = f"{self.path}/news.fifo"

    def leave_process(self, pid: int, started: int) -> None:
        """Of the real srun."""
        self._leave("process", pid, started)

    def process(self) -> list[int]:
        return self._left("process")

    def leave_exit(self, returncode: int) -> None:
        self._leave("exit", returncode)
        self._wake()

    def returncode(self) -> int | None:
        return next(iter(self._left("exit")), None)

    def note_journalled(self) -> None:
        """For a later collector, which no longer finds a finished step in the spool."""
        self._leave("journalled", 1)

    def was_journalled(self) -> bool:
        return bool(self._left("journalled"))

    def add_slurms_words(self, lines: bytes) -> None:
        try:
            with open(f"{self.path}/said", "ab", buffering=0) as file:
                if file.tell() < _SAID_BYTES:
                    file.write(lines)
        except OSError:
            return
        self._wake()

    def slurms_words(self, offset: int) -> bytes:
        """Whole lines."""
        try:
            with open(f"{self.path}/said", "rb") as file:
                file.seek(offset)
                text = file.read()
        except OSError:
            return b""
        return text[: text.rfind(b"\n") + 1]

    def tell(self, word: bytes, rest: bytes = b"") -> bool:
        """False if srun is not listening."""
        return _write_if_read(self.news_path, word + b" " + rest.replace(b"\n", b" "))

    def _wake(self) -> None:
        _write_if_read(f"{self.job_folder}/{WAKE}", b"%d" % self.token)

    def _leave(self, name: str, *numbers: int) -> None:
        try:
            os.symlink(" ".join(map(str, numbers)), f"{self.path}/{name}")
        except OSError:
            pass  # the collector then sees only that the processes are gone

    def _left(self, name: str) -> list[int]:
        try:
            return [*map(int, os.readlink(f"{self.path}/{name}").split())]
        except (OSError, ValueError):
            return []
