"""A viewer gets the bytes that the tasks wrote, or `verify` says what is missing."""

import base64
import json
import re
from collections import Counter, defaultdict
from pathlib import Path

from tests.twins.kit import payload

Stream = tuple[str, int | None, str]  # step, task unless Slurm has mixed them, stdout or stderr


def written(meet: Path) -> dict[int, dict[Stream, bytes]]:
    """By job, from the notes of `emit`."""
    jobs: dict[int, dict[Stream, bytes]] = defaultdict(dict)
    for note in meet.glob("wrote.*"):
        _, job, step, task, stream = note.name.split(".")
        data = b"".join(payload(name, int(task)) for name in note.read_text().split())
        jobs[int(job)][step, int(task), stream] = data
    return jobs


def viewed(json_lines: bytes) -> dict[Stream, bytes]:
    streams: dict[Stream, bytearray] = defaultdict(bytearray)
    for event in map(json.loads, json_lines.splitlines()):
        if event["type"] == "line":
            data = base64.b64decode(event["base64"]) if "base64" in event else event["text"].encode()
            streams[event["step"], event["task"], event["stream"]] += data + b"\n" * (not event["partial"])
    return {stream: bytes(data) for stream, data in streams.items()}


def _of_step(streams: dict[Stream, bytes], step: str) -> bytes:
    return b"".join(data for stream, data in streams.items() if stream[0] == step)


def _admits(verdict: str, step: str) -> bool:
    """Whether `verify` calls the step, a range around it or the whole job not whole."""
    for what, names in re.findall(r"(?m)^(step|job) \d+\.?(\S*): .*NOT WHOLE", verdict):
        first, _, last = names.partition("-")
        if (
            what == "job"
            or step == names
            or (last and step.isdigit() and int(first) <= int(step) <= int(last))
        ):
            return True
    return False


def complaints(
    wrote: dict[Stream, bytes], seen: dict[Stream, bytes], verify_status: int, verdict: str, may_lack: bool
) -> dict[str, str]:
    found = {}
    if verify_status and not (may_lack and verify_status == 1):
        found["verify"] = f"exits with {verify_status}: {verdict}"
    for (step, task, stream), data in sorted(wrote.items()):
        got = seen.get((step, task, stream), b"")
        if step == "batch":  # which has other lines between these
            lines = iter(got.splitlines())
            whole = all(any(each.endswith(line) for each in lines) for line in data.splitlines())
        elif any(each[:2] == (step, None) for each in seen):
            got = _of_step(seen, step)
            whole = Counter(_of_step(wrote, step)) <= Counter(got)
        else:
            whole = got == data
        if not whole and not (verify_status == 1 and _admits(verdict, step)):
            found["journal"] = (
                f"task {task} of step {step} wrote {len(data)} bytes to {stream}, ending {data[-30:]!r}; "
                f"the viewer got {len(got)}, ending {got[-30:]!r}; verify says: {verdict}"
            )
    return found
