"""The --forward-ray preset: which of Ray's log files belong to a job, and how to read them."""

import glob
import os
import re
from collections.abc import Mapping

from stepwire.daemons.host import processes
from stepwire.fabric.journal.disk import list_folder

_WANTED = re.compile(
    rb"worker-.*\.(out|err)|java-worker.*\.log|job-driver-.*\.log|(raylet|gcs_server).*\.err"
    rb"|monitor\.(log|err)|runtime_env_setup-.*\.log"
)
_WORKER = re.compile(rb"worker-.*-([0-9]+)(?:\.[0-9]+)?\.(out|err)")
_SESSION = re.compile(rb"/[^\0= ]*/session_[0-9]{4}-[0-9_-]+(?=[/\0 ])")
_MARKERS = (b":job_id:", b":actor_name:", b":task_name:")
_MARKER_LINE = re.compile(rb"^(?:%b).*\n" % b"|".join(_MARKERS), re.MULTILINE)
_ACTOR_LINE = re.compile(rb"^:actor_name:(.*)\n", re.MULTILINE)
_LONGEST_MARKER_BYTES = 4096
_RECORD = re.compile(rb"[0-9-]{10} [0-9:,]+\s+([A-Z]+) ")
_EVENT = b":event_summary:"
_LONGEST_MONITOR_LINE_BYTES = 65536
_PROCESS_SCAN_SECONDS = 1.0


class RaySessions:
    """Jobs may share a node and /tmp/ray, so a session is ours if Ray's daemons run in our job."""

    def __init__(self, job: int, environment: Mapping[bytes, bytes], root: bytes = b"") -> None:
        """`root` leads into the tasks' container."""
        self._job = b"%d" % job
        self._root = root
        roots = (environment.get(b"RAY_TMPDIR"), environment.get(b"TMPDIR"), b"/tmp")
        self._roots = {root + os.path.join(each, b"ray") for each in roots if each}
        self._ours: set[bytes] = set()
        self._others: set[bytes] = set()
        """Sessions in which another job's daemons were seen. One may be in both."""
        self._unclaimed: set[bytes] = set()
        """New sessions whose Ray came and went between two scans."""
        self._left: dict[bytes, bool] = {}
        """Whether each file is left to another step or job."""
        self._scanned = float("-inf")
        self._older = set(self._folders())

    def log_files(self, now: float) -> list[bytes]:
        unknown = set(self._folders()) - self._ours - self._others - self._unclaimed - self._older
        written = [folder for folder in unknown if any(map(_is_written_by_us, _logs_in(folder)))]
        if written or now - self._scanned >= _PROCESS_SCAN_SECONDS:
            self._scanned = now
            self._scan_processes()
        self._unclaimed.update(written)
        sessions = sorted(self._ours | (self._unclaimed - self._others))
        self._left = {
            path: self._left[path] if path in self._left else self._is_anothers(session, path)
            for session in sessions
            for path in _logs_in(session)
        }
        return [path for path, left in self._left.items() if not left]

    def _folders(self) -> list[bytes]:
        found = (folder for root in self._roots for folder in glob.glob(glob.escape(root) + b"/session_*"))
        return [self._resolved(folder) for folder in found if not os.path.islink(folder)]

    def _resolved(self, folder: bytes) -> bytes:
        """Followed from here, a container's links would lead out of it."""
        return os.path.normpath(folder) if self._root else os.path.realpath(folder)

    def _scan_processes(self) -> None:
        for pid in processes.all_pids():
            command = processes.read_proc(pid, "cmdline")
            program = os.path.basename(command.partition(b"\0")[0])
            if program in (b"raylet", b"gcs_server"):
                ours = processes.first_environment(pid).get(b"SLURM_JOB_ID") == self._job
                folders = {self._resolved(self._root + each) for each in _SESSION.findall(command)}
                (self._ours if ours else self._others).update(folders)

    def _is_anothers(self, session: bytes, path: bytes) -> bool:
        """Jobs, and nodes on one host, may share a session. A worker belongs where its raylet runs."""
        match = _WORKER.fullmatch(os.path.basename(path))
        if not match:
            return False
        raylet = (processes.stat_fields(int(match[1])) or [])[1:2]
        variables = processes.first_environment(int(raylet[0])) if raylet else {}
        if b"SLURM_JOB_ID" not in variables:
            return session in self._others
        stepd = variables.get(b"STEPWIRE_STEPD", b"").partition(b"-")[0]
        forwarded = variables.get(b"STEPWIRE_FORWARD_RAY") == b"1" and stepd not in (b"", b"%d" % os.getpid())
        return forwarded or variables[b"SLURM_JOB_ID"] != self._job


def _logs_in(session: bytes) -> list[bytes]:
    names = map(os.fsencode, list_folder(os.fsdecode(session) + "/logs"))
    return [b"%b/logs/%b" % (session, name) for name in sorted(names) if _WANTED.fullmatch(name)]


def _is_written_by_us(path: bytes) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return status.st_size > 0 and status.st_uid == os.getuid()


class WorkerLog:
    """Hides Ray's marker lines in a worker's file, and takes the label from them."""

    def __init__(self, pid: bytes, channel: bytes) -> None:
        self._suffix = f"[{pid.decode()}]" + (".err" if channel == b"err" else "")
        self.label = f"worker{self._suffix}"
        self._held = b""
        self._at_line_start = True

    def feed(self, data: bytes) -> list[tuple[str, bytes]]:
        """Pieces of output, each with its label."""
        # The filler keeps the middle of a line from looking like the start of one.
        filler = b"" if self._at_line_start else b"."
        text = filler + self._held + data
        last = text[text.rfind(b"\n") + 1 :]
        maybe_marker = any(marker.startswith(last[: len(marker)]) for marker in _MARKERS)
        self._held = last if maybe_marker and len(last) < _LONGEST_MARKER_BYTES else b""
        self._at_line_start = self._held == last
        first, *rest = _ACTOR_LINE.split(text[: len(text) - len(self._held)])
        pieces = [(self.label, _MARKER_LINE.sub(b"", first)[len(filler) :])]
        for name, output in zip(rest[::2], rest[1::2], strict=True):
            self.label = name.decode(errors="replace").strip()[:200] + self._suffix
            pieces.append((self.label, _MARKER_LINE.sub(b"", output)))
        return [piece for piece in pieces if piece[1]]

    def rest(self) -> bytes:
        held, self._held = self._held, b""
        return held


class MonitorLog:
    """Keeps the autoscaler's errors and events, and drops the status table that it logs every 5 s."""

    label = "monitor.log"

    def __init__(self) -> None:
        self._held = b""
        self._in_error = True  # a crash may come before the first record

    def feed(self, data: bytes) -> list[tuple[str, bytes]]:
        *lines, held = (self._held + data).split(b"\n")
        self._held = held[:_LONGEST_MONITOR_LINE_BYTES]
        kept = []
        for line in lines:
            if record := _RECORD.match(line):
                self._in_error = record[1] in (b"ERROR", b"CRITICAL")
            elif line.startswith(b"Traceback"):
                self._in_error = True
            if self._in_error or _EVENT in line:
                kept.append(line.replace(_EVENT, b"") + b"\n")
        return [(self.label, b"".join(kept))] if kept else []

    def rest(self) -> bytes:
        held, self._held = self._held, b""
        return held if self._in_error else b""


def log_filter(path: bytes) -> WorkerLog | MonitorLog | None:
    name = os.path.basename(path)
    if match := _WORKER.fullmatch(name):
        return WorkerLog(match[1], match[2])
    return MonitorLog() if name == b"monitor.log" else None
