"""Asking sacct about a job that the controller has forgotten, where the site keeps accounts."""

import os
import re

from msgspec.structs import replace

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.frames import Exit
from stepwire.srun.backends.slurm.queue import Queued, indexes_in, limit_in, number_in, run_real, state_in

_FIELDS = "JobIDRaw,JobID,State,ExitCode,Submit,Start,End,Timelimit,NodeList,Partition,WorkDir,JobName"
_SEPARATOR = "\x1f"


def ask_accounting(job: int) -> list[Queued]:
    """The job, or all of its array. sacct of most releases does not know the output paths."""
    flags = ["-XnP", f"--delimiter={_SEPARATOR}", "-u", str(os.getuid()), "-j", str(job), "-o", _FIELDS]
    try:
        rows = [line.split(_SEPARATOR) for line in run_real("sacct", *flags).splitlines()]
    except StepwireError:
        return []
    return [_entry(row) for row in rows if len(row) == _FIELDS.count(",") + 1 and row[0].isdecimal()]


def with_end(seen: Queued, accounted: Queued) -> Queued:
    """What the controller had said of a job, with what only the accounts still know."""
    if not seen.active:
        return seen
    return replace(
        accounted, attempt=seen.attempt, batch_host=seen.batch_host, stdout=seen.stdout, stderr=seen.stderr
    )


def _entry(row: list[str]) -> Queued:
    raw, shown, state, status, submitted, started, ended, limit, nodes, partition, folder, name = row
    member = re.fullmatch(r"([0-9]+)_\[?([^\]]+)\]?", shown)
    code, _, signal = status.partition(":")
    nodes = "" if nodes.startswith("None") else nodes
    word, reason = state_in(state.partition(" ")[0], "")
    output = os.path.join(os.fsencode(folder), b"slurm-%d.out" % int(raw))
    return Queued(
        id=int(raw),
        array=int(member[1] if member else raw),
        indexes=indexes_in(member[2]) if member else (),
        state=word,
        attempt=0,
        submitted_seconds=number_in(submitted),
        started_seconds=number_in(started) if nodes else 0,
        exit=Exit(number_in(code), number_in(signal)),
        reason=reason,
        name=os.fsencode(name).decode(errors="replace"),
        ended_seconds=number_in(ended),
        time_limit_seconds=limit_in(limit),
        nodes=nodes,
        is_batch=True,
        partition=partition,
        work_dir=os.fsencode(folder),
        stdout=output,
    )
