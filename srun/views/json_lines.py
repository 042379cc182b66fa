"""One JSON object for each event. docs/reference/logs.md describes them."""

from base64 import b64encode
from datetime import datetime, timedelta
from functools import lru_cache

import msgspec

from stepwire.schemas.frames import Exit
from stepwire.srun.reading.events import Event, Frame, Gap, Line, Notice, OfStream, TaskExit

_ENCODER = msgspec.json.Encoder()
_EPOCH = datetime(1970, 1, 1)


@lru_cache(maxsize=16)
def _time(time_ns: int) -> str | None:
    if not time_ns:
        return None  # a log file has no times
    return f"{(_EPOCH + timedelta(microseconds=max(0, time_ns) // 1000)).isoformat(timespec='microseconds')}Z"


def _exit(exit: Exit) -> dict[str, object]:
    return {"code": exit.code, "signal": exit.signal}


def _content(event: Line | Frame) -> dict[str, object]:
    data = event.data.removesuffix(b"\n")
    fields: dict[str, object] = {
        "rank": event.rank,
        "time": _time(event.time_ns),
        "partial": len(data) == len(event.data),
    }
    try:
        fields["text"] = data.decode()
    except UnicodeDecodeError:
        fields["text"] = data.decode(errors="replace")
        fields["base64"] = b64encode(data).decode()
    return fields


def _details(event: Event) -> tuple[str, dict[str, object]]:
    if isinstance(event, Line | Frame):
        return "line", _content(event)
    if isinstance(event, Gap):
        return "gap", {"size": event.size, "cause": event.cause, "text": event.text}
    if isinstance(event, Notice):
        return "notice", {"kind": event.kind, "text": event.text}
    if isinstance(event, TaskExit):
        return "exit", {
            "node": event.node,
            "task": event.task,
            "time": _time(event.time_ns),
            **_exit(event.exit),
        }
    end = event.outcome
    return "end", {"time": _time(end.ended_ns), "state": end.state, "reason": end.reason, **_exit(end.exit)}


def json_line(event: Event) -> bytes:
    kind, details = _details(event)
    step = event.step
    fields: dict[str, object] = {
        "type": kind,
        "job": step and step.job,
        "step": step and step.step_name,
        "attempt": step and step.attempt,
    }
    if isinstance(event, OfStream):
        fields.update(
            node=event.node, task=event.task, stream=event.stream, file=event.file, offset=event.offset
        )
    fields.update(details, cursor=event.cursor)
    return _ENCODER.encode(fields) + b"\n"
