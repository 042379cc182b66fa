"""The node-local folder through which a job's processes on one host find each other. srun loads this.

Nothing here touches the state folder, which may be frozen.
"""

import fcntl
import os
import time
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import make_runtime_folder, runtime_root
from stepwire.daemons.host.settings import local_contact
from stepwire.daemons.slurm.clusters import StateFolder
from stepwire.daemons.slurm.launch_folder import LAUNCHES, LaunchFolder
from stepwire.fabric.journal.disk import list_folder, read_file, read_stored, remove_folder, replace_file
from stepwire.schemas.contact import Contact, KeyPair
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.jobs import JobFacts
from stepwire.schemas.privacy import Privacy
from stepwire.schemas.runs import Invocation
from stepwire.schemas.specs import FileRoute, Forwarding, Guard, LoggerSpec, Owner, Process
from stepwire.schemas.stored import Settings
from stepwire.schemas.wire import FileFormat

SCRIPT_LAUNCH = 1
"""The script's token among those of the job's sruns."""
_START_SECONDS = 10.0
_ENTER_SECONDS = 3.0
_STALE_SECONDS = 3600


class ScriptSetup(Struct, frozen=True, kw_only=True):
    """What the follower of a batch script needs to know."""

    parent: Owner
    """The process that waits for the script. Its stdout and stderr are the job's files."""
    identity: str
    starts: dict[int, int]
    """For each of those two that is a regular file, its size when the script began."""
    discarded: tuple[int, ...] = ()
    """Those that are /dev/null. The script writes to a named pipe instead."""
    forwarding: Forwarding = Forwarding()


class JobSetup(Struct, frozen=True, kw_only=True):
    home: bytes
    settings: Settings
    kind: Literal["sbatch", "salloc", "srun"]
    """salloc is any job whose end we do not see, and srun one that is a single step."""
    name: str
    token: int = 0
    submitted_ns: int = 0
    script: ScriptSetup | None = None
    cluster: str = ""
    time_limit_seconds: float | None = None
    """As it was submitted. A Slurm before 23.02 does not tell it to the job."""

    @property
    def state(self) -> StateFolder:
        return StateFolder(os.fsdecode(self.home), self.cluster)


class Listening(Struct, frozen=True, kw_only=True):
    """Kept so that a collector that is started again takes the same ports and keys."""

    contact: Contact | None
    """None where no port could be opened."""
    server: KeyPair
    owner: KeyPair
    node: KeyPair
    everywhere: bool = False
    """On all of the host's addresses."""


class LaunchRecord(Struct, frozen=True, kw_only=True):
    """One srun, batch script or run of `tap`, from before its start."""

    name: str
    launcher: Owner
    """Our process that starts it, and waits for it."""
    owner: Owner | None = None
    on_disconnect: Literal["detach", "cancel"] = "detach"
    """What becomes of the step when its `owner` is gone."""
    facts: JobFacts | None = None
    """As srun knows them, for the names of files. Only an srun has them."""
    parented: bool = True
    """Otherwise its tasks have no publishers, and only a helper step answers probes."""
    carried: bool = False
    """The job's own output comes from the journal, so the tasks wait for that."""
    prints: bool = False
    """srun subscribes to the step."""
    logger: LoggerSpec | None = None
    errors: FileRoute | None = None
    """Where Slurm writes the step's stderr."""
    quiet: bool = False
    on_terminal: bool = False
    tapped: bool = False
    """Its launcher is rank 0 of `tap`, which the other ranks may outlive."""
    warn_silent_seconds: float | None = None
    guard: Guard = Guard()
    context: Process = Process()
    """For the watchdog's errands."""
    privacy: Privacy = Privacy()
    holds_tasks: bool = False
    """As in NodeLink. The collector lets them go."""
    invocation: Invocation | None = None
    time_limit_seconds: float | None = None
    """The step's own, inside a job."""


class ScriptEnd(Struct, frozen=True):
    exit: Exit
    by_slurm: bool
    """Slurm is ending the whole job, and its steps have their grace time."""


SETUP: FileFormat[JobSetup] = FileFormat("setup", 1, JobSetup)
LISTENING: FileFormat[Listening] = FileFormat("listening", 1, Listening)
LAUNCH: FileFormat[LaunchRecord] = FileFormat("launch", 2, LaunchRecord)
SCRIPT_END: FileFormat[ScriptEnd] = FileFormat("ended", 1, ScriptEnd)


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.spool = f"{path}/jobs"
        self.launches = f"{path}/{LAUNCHES}"
        self.setup_path = f"{path}/setup"
        self.listening_path = f"{path}/listening"
        self.script_end_path = f"{path}/ended"
        self.script_lifeline = f"{path}/script.fifo"
        self.script_pid_path = f"{path}/script.pid"
        self.follower_mark = f"{path}/following"
        self.keeper_lock = f"{path}/keeper.lock"
        self.log = f"{path}/daemons.log"
        self.contact = local_contact(path)
        self._users_lock = f"{path}/users.lock"

    @classmethod
    def of_job(cls, home: bytes, job: str) -> "JobFolder":
        """`job` is its id or, before it has one, anything unique."""
        return cls(f"{runtime_root()}/job-{xxh3_64_hexdigest(b' '.join([home, job.encode()]))}")

    def discard_path(self, fd: int) -> str:
        return f"{self.path}/discarded.{fd}"

    def setup(self) -> JobSetup:
        return SETUP.loads(read_file(self.setup_path) or b"", self.setup_path)

    def follower(self) -> int:
        """The process that follows the script, as the keeper has noted it."""
        return int(read_file(f"{self.path}/script.lock") or 0)

    def has_script(self) -> bool:
        return os.path.exists(self.script_lifeline)

    def forget_launch(self, token: int) -> None:
        remove_folder(LaunchFolder(self.path, token).path)

    def listening(self) -> Listening | None:
        data = read_file(self.listening_path)
        return LISTENING.loads(data, self.listening_path) if data else None

    def launch(self, token: int) -> LaunchRecord | None:
        return read_stored(LAUNCH, LaunchFolder(self.path, token).record_path)

    def write_launch(self, token: int, record: LaunchRecord) -> None:
        if os.path.isdir(self.path):  # or this would make the folder of a job that has ended
            replace_file(LaunchFolder(self.path, token).record_path, LAUNCH.dumps(record))

    def launch_tokens(self) -> list[int]:
        return [int(name) for name in list_folder(self.launches) if name.isdecimal()]

    def script_end(self) -> ScriptEnd | None:
        data = read_file(self.script_end_path)
        return SCRIPT_END.loads(data, self.script_end_path) if data else None

    def enter(self, setup: JobSetup) -> int:
        """Makes the folder if need be. While the returned descriptor is open, the collector stays."""
        deadline = time.monotonic() + _ENTER_SECONDS
        while time.monotonic() < deadline:
            make_runtime_folder(self.path)
            with suppress(FileNotFoundError):
                lock = os.open(self._users_lock, os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if os.path.samestat(os.fstat(lock), os.stat(self._users_lock)):
                        if not os.path.exists(self.setup_path):
                            replace_file(self.setup_path, SETUP.dumps(setup))
                        return os.dup(lock)
                except BlockingIOError:
                    time.sleep(0.005)  # a collector is just leaving
                finally:
                    os.close(lock)
        raise StepwireError(f"the last collector of this job has not left {self.path}")

    def lock_out_users(self) -> int | None:
        """A descriptor that keeps new users out; None while there is one."""
        return processes.try_lock(self._users_lock)

    def await_listening(self) -> Listening:
        self._await(self.listening_path)
        return self.listening() or self.await_listening()

    def await_follower(self) -> None:
        self._await(self.follower_mark)

    def wake_follower(self) -> None:
        with suppress(OSError):  # there is none, or it looks twice a second anyway
            with open(os.open(self.script_lifeline, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                pipe.write(b".")

    def _await(self, path: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not os.path.exists(path):
            if time.monotonic() > deadline or not os.path.isdir(self.path):
                raise StepwireError(f"the job's collector did not start in {self.path}")
            time.sleep(0.002)

    def remove(self) -> None:
        """Renames first, so that the name is free for a new folder at once."""
        with suppress(OSError):
            os.rename(self.path, gone := f"{self.path}.{os.getpid()}")
            remove_folder(gone)


def remove_stale_folders() -> None:
    """Those of jobs that Slurm killed, together with whoever would have removed them."""
    for name in list_folder(runtime_root()):
        folder = JobFolder(f"{runtime_root()}/{name}")
        with suppress(OSError):
            if name.startswith("job-") and time.time() - os.stat(folder.path).st_mtime > _STALE_SECONDS:
                if (lock := folder.lock_out_users()) is not None:
                    folder.remove()
                    os.close(lock)
