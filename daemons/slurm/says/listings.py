"""The columns that we ask Slurm's commands for, and their answers.

In Slurm's source they are in src/squeue/print.c and src/sacct/print.c.
"""

import math
import os
import re
import signal
from contextlib import suppress
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.schemas.text import printable
from stepwire.schemas.times import parse_time_limit

SEPARATOR = "\x1f"
"""Names and paths may have any printable character."""
_FIELDS = "JobID ArrayJobID ArrayTaskID State RestartCnt SubmitTime StartTime exit_code NodeList Reason Name"
_DETAILS = "EndTime TimeLimit BatchFlag BatchHost Partition Account WorkDir STDOUT STDERR"
SQUEUE_COLUMNS = "|,".join(f"{field}:" for field in _FIELDS.split()) + "".join(
    f"{SEPARATOR},{field}:" for field in _DETAILS.split()
)
SPUR_COLUMNS = "%i|||%T||%V|%S||%N|%r|%j"
"""Those of `_FIELDS` that Spur can print."""
SQUEUE_SLUIDS = "JobID:|,Sluid:"
SQUEUE_STEPS = "%i %S %A"
SQUEUE_SUBMISSION = "%A %V"
_ACCOUNTS = "JobIDRaw,JobID,State,ExitCode,Submit,Start,End,Timelimit,NodeList,Partition,WorkDir,JobName"
SACCT_FIELDS = (f"{_ACCOUNTS},StdOut,StdErr", _ACCOUNTS)
"""Before 24.05, sacct refuses the first."""
SACCT_SLUIDS = "JobIDRaw,OriginalSLUID"

OUT_OF_MEMORY_REASON = "OutOfMemory"
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
_ALSO_FAILED = {"OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "PREEMPTED"}
_WAITING = "PENDING CONFIGURING EXPEDITING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT"
_STATES = {
    **dict.fromkeys(_WAITING.split(), "PENDING"),
    **dict.fromkeys(("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING"), "RUNNING"),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), "COMPLETING"),
    "REVOKED": "CANCELLED",
}
_OUT_OF_MEMORY_SIGNAL = 125
"""Slurm's own number for the kernel's SIGKILL."""
_SLUID_FIELD = re.compile(rb"((?<!%)(?:%%)*)%[0-9]*S")


class Queued(Struct, frozen=True, array_like=True, gc=False):
    id: int
    array: int
    indexes: tuple[int, ...]
    """The members of an array that have not started share one entry, under the array's id."""
    state: str
    """In our own words for it."""
    attempt: int
    submitted_seconds: int
    """A requeue renews it."""
    started_seconds: int
    """0 unless it has been given nodes."""
    exit: Exit
    """Says nothing unless it agrees with the state: see `Job.known_exit`."""
    reason: str
    name: str
    ended_seconds: int = 0
    time_limit_seconds: float | None = None
    nodes: str = ""
    is_batch: bool = False
    batch_host: str = ""
    partition: str = ""
    account: str = ""
    work_dir: bytes = b""
    stdout: bytes = b""
    stderr: bytes = b""
    """These two may have patterns such as %j."""
    suspended_seconds: int = 0
    """Known while it runs, since Slurm puts its end off by that much."""

    @property
    def active(self) -> bool:
        return self.state not in _ENDED

    @property
    def needs_sluid(self) -> bool:
        return any(_SLUID_FIELD.search(each) for each in (self.stdout, self.stderr))


def _state_in(word: str, reason: str) -> tuple[str, str]:
    """Our word for one of Slurm's states, and a reason that keeps what that word does not say."""
    reason = "" if reason == "None" else reason
    if word in _ALSO_FAILED:
        return "FAILED", word.title().replace("_", "")
    if word in _ENDED or word in _STATES:
        return _STATES.get(word, word), reason
    return "PENDING", f"Slurm calls it {printable(word)}"  # to take it for ended would stop its followers


def exit_in(text: str) -> Exit | None:
    """sacct writes CODE:SIGNAL, and squeue too from 23.02 on. Before, that gave the status of `wait`."""
    if not (found := re.fullmatch(r"([0-9]{1,3}):([0-9]{1,3})|([0-9]{1,5})", text)):
        return None
    code, number = (int(found[3]) >> 8, int(found[3]) & 0x7F) if found[3] else map(int, found.groups()[:2])
    return Exit(code=code, signal=signal.SIGKILL.value if number == _OUT_OF_MEMORY_SIGNAL else number)


def _number_in(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _seconds_in(text: str) -> int:
    """Spur ignores SLURM_TIME_FORMAT, and prints UTC."""
    with suppress(ValueError):
        return int(datetime.fromisoformat(f"{text}+00:00").timestamp()) if "T" in text else int(text)
    return 0


def _limit_in(text: str) -> float | None:
    try:
        return parse_time_limit(text)
    except StepwireError:
        return None  # such as NOT_SET


def _indexes_in(text: str) -> tuple[int, ...]:
    """From 0,4-20:2%3."""
    spans = re.findall(r"([0-9]+)(?:-([0-9]+)(?::([1-9][0-9]*))?)?", text.partition("%")[0])
    return tuple(
        index
        for first, last, stride in spans
        for index in range(int(first), min(int(last or first), limits.ARRAY_INDEX) + 1, int(stride or 1))
    )


def _queued(row: list[str], details: list[str]) -> Queued:
    job, array, indexes, word, restarts, submitted, started, status, nodes, reason, name = row
    state, reason = _state_in(word, reason)
    queued = Queued(
        id=int(job),
        array=_number_in(array),
        indexes=_indexes_in(indexes),
        state=state,
        attempt=_number_in(restarts),
        submitted_seconds=_seconds_in(submitted),
        started_seconds=_seconds_in(started) if nodes else 0,
        exit=exit_in(status) or Exit(),
        reason=os.fsencode(reason).decode(errors="replace"),
        name=os.fsencode(name).decode(errors="replace"),
        nodes=nodes,
    )
    if len(details) != len(_DETAILS.split()):
        return queued
    ended, limit, batch, host, partition, account, folder, stdout, stderr = (
        "" if each in ("N/A", "n/a", "(null)") else each for each in details
    )
    is_batch, limit_seconds = _number_in(batch) > 0, _limit_in(limit)
    runs_out = word == "RUNNING" and limit_seconds and queued.started_seconds
    put_off = _number_in(ended) - queued.started_seconds - int(limit_seconds or 0) if runs_out else 0
    return replace(
        queued,
        ended_seconds=0 if queued.active else _number_in(ended),
        time_limit_seconds=limit_seconds,
        suspended_seconds=max(0, put_off),
        is_batch=is_batch,
        batch_host=host,
        partition=partition,
        account=account,
        work_dir=os.fsencode(folder),
        stdout=os.fsencode(stdout) if is_batch else b"",
        stderr=os.fsencode(stderr) if is_batch else b"",
    )


def jobs_in_queue(answer: str) -> dict[int, Queued]:
    """Raises if none of it can be read: to find no job means that Slurm has forgotten them all."""
    jobs, count = {}, len(_FIELDS.split())
    for line in answer.split("\n"):
        head, *details = line.split(SEPARATOR)
        if len(row := head.split("|", count - 1)) == count and row[0].isdecimal():
            jobs[int(row[0])] = _queued(row, details)
    if not jobs and (rest := re.sub(r"(?m)^CLUSTER: .*", "", answer).strip()):
        raise StepwireError(f"squeue's answer cannot be read: {printable(rest[:80])}")
    return jobs


def steps_in_queue(answer: str) -> list[tuple[int, int, int]]:
    """Without the script's and the extern step."""
    rows = re.findall(r"(?m)^ *\S+\.([0-9]+) +([0-9]+) +([0-9]+) *$", answer)
    return [(int(step), int(started), int(tasks)) for step, started, tasks in rows]


def jobs_in_accounts(answer: str) -> dict[int, Queued]:
    rows = (line.split(SEPARATOR) for line in answer.split("\n"))
    sizes = [fields.count(",") + 1 for fields in SACCT_FIELDS]
    return {int(row[0]): _accounted(row) for row in rows if len(row) in sizes and row[0].isdecimal()}


def _accounted(row: list[str]) -> Queued:
    raw, shown, state, status, submitted, started, ended, limit, nodes, partition, folder, name, *paths = row
    member = re.fullmatch(r"([0-9]+)_\[?([^\]]+)\]?", shown)
    nodes = "" if nodes.startswith("None") else nodes
    word, reason = _state_in(state.partition(" ")[0], "")
    stdout, stderr = map(os.fsencode, paths or ("", ""))
    return Queued(
        id=int(raw),
        array=int(member[1] if member else raw),
        indexes=_indexes_in(member[2]) if member else (),
        state=word,
        attempt=0,
        submitted_seconds=_number_in(submitted),
        started_seconds=_number_in(started) if nodes else 0,
        exit=exit_in(status) or Exit(),
        reason=reason,
        name=os.fsencode(name).decode(errors="replace"),
        ended_seconds=_number_in(ended),
        time_limit_seconds=_limit_in(limit),
        nodes=nodes,
        is_batch=True,
        partition=partition,
        work_dir=os.fsencode(folder),
        stdout=stdout or os.path.join(os.fsencode(folder), b"slurm-%d.out" % int(raw)),
        stderr=stderr,
    )


def with_sluids(jobs: dict[int, Queued], answer: str) -> dict[int, Queued]:
    """Puts each job's unique name for the %S in its paths."""
    sluids = {int(job): os.fsencode(sluid) for job, sluid in re.findall(r"(?m)^([0-9]+)\|(s\w+)", answer)}

    def expanded(path: bytes, sluid: bytes) -> bytes:
        return _SLUID_FIELD.sub(lambda found: found[1] + sluid, path)

    return jobs | {
        job: replace(
            each, stdout=expanded(each.stdout, sluids[job]), stderr=expanded(each.stderr, sluids[job])
        )
        for job, each in jobs.items()
        if job in sluids
    }


def submission_time(job: int, answer: str) -> int | None:
    found = re.search(rf"(?m)^{job} ([0-9]+)$", answer)
    return int(found[1]) if found else None


def setting(name: str, config: str) -> str | None:
    """From `scontrol show config`. Empty if it is not set."""
    found = re.search(rf"(?m)^{name}\s*= (.*)", config)
    return found[1].removeprefix("(null)") if found else None


def memory_seconds(config: str) -> float:
    """For how long the controller lists a job that has ended; 0 if it does not say."""
    age = (setting("MinJobAge", config) or "").partition(" ")[0]
    return int(age) or math.inf if age.isdecimal() else 0


def tasks_by_node(layout: bytes) -> list[tuple[str, list[int]]]:
    """From `sattach --layout`."""
    rows = re.findall(rb"(?m)^\s*Node [0-9]+ \((\S+)\), [0-9]+ task\(s\): ([0-9 ]+)", layout)
    return [(node.decode(errors="replace"), [*map(int, tasks.split())]) for node, tasks in rows]


def spurs_refusal(errors: bytes) -> bytes | None:
    found = re.search(rb"(?<=error: )(?:unexpected argument|invalid value) '.*", errors)
    return found[0] if found else None


def release(version: str) -> tuple[int, int] | None:
    """From --version."""
    found = re.search(r"([0-9]{2})\.([0-9]{2})\.[0-9]", version)
    return (int(found[1]), int(found[2])) if found else None


def spurs_new_job(said: bytes) -> int:
    """The id of the job that Spur's srun has made for itself, once that runs; or else 0."""
    found = re.search(rb"(?m)^srun: job ([0-9]{1,18}) running on ", said)
    return int(found[1]) if found else 0
