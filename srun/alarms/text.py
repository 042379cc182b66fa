"""A payload in words, for a mail, a chat or a terminal. No I/O."""

from collections.abc import Iterator
from typing import Any

import msgspec

from stepwire.schemas.jobs import ACTIVE_STATES, UNKNOWN
from stepwire.schemas.text import clip, printable
from stepwire.srun.diagnosis.render.arrays import ArrayResult
from stepwire.srun.diagnosis.verdict import Verdict

TEXT_BYTES = 2000
"""With a newline after its last line."""

_WIDTHS = (600, 400, 300, 200, 150, 100)
_NAME_CHARACTERS = 40
_MOST_ALIKE = 3
_MOST_EVIDENCE = 6
_ARRAY_COLUMNS = 160
_HAPPENINGS = {
    "failure": "has a failure",
    "divergence": "has diverged",
    "limit": "is forecast to miss a limit",
    "line": "has written the line",
}
_ENDINGS = {
    "COMPLETED": "has completed",
    "FAILED": "has failed",
    "CANCELLED": "was cancelled",
    "TIMEOUT": "has met its time limit",
    "NODE_FAIL": "has lost a node",
    "REQUEUED": "was requeued",
    UNKNOWN: "has ended, and nothing has recorded how",
}


def _headline(data: dict[str, Any]) -> str:
    event, state = data["event"], data["state"]
    if event == "hang":
        what = "is hung" if data.get("hung") else "makes no progress"
    elif event == "timeout":
        what = (
            f"is still {state} at the timeout" if state in ACTIVE_STATES else "could not be looked at in time"
        )
    elif event == "end" or (event == "failure" and state in _ENDINGS and state != UNKNOWN):
        what = _ENDINGS.get(state, "has ended")
    else:
        what = _HAPPENINGS.get(event, f"has an event: {event}")
    noun = "step" if "." in data["id"] else "array" if data["array"] else "job"
    name = f" ({clip(data['name'], _NAME_CHARACTERS)})" if data["name"] else ""
    return f"{noun} {data['id']}{name} {what}"


def _lines(data: dict[str, Any]) -> Iterator[str]:
    """What matters least comes last."""
    verdict = msgspec.convert(data["verdict"], Verdict)
    yield _headline(data)
    if line := data.get("line"):
        yield f"  | {line['text']}"
    yield from msgspec.structs.replace(
        verdict, evidence=verdict.evidence[:_MOST_EVIDENCE], advice=verdict.advice[:_MOST_ALIKE]
    ).lines
    if data["progress"]:
        yield f"last progress: {data['progress']['text']}"
    if data["array"]:
        yield from msgspec.convert(data["array"], ArrayResult).lines(_ARRAY_COLUMNS)
    yield from (f"reason: {each}" for each in data["reasons"][:_MOST_ALIKE])
    yield from (f"note: {each}" for each in data["notes"][:_MOST_ALIKE] if each not in verdict.summary)


def _within(line: str, size: int) -> bytes:
    data = line.encode()
    return data if len(data) <= size else data[: size - 3].decode(errors="ignore").encode() + b"..."


def text_of(data: dict[str, Any]) -> str:
    """Printable lines, of which the first can be a subject. The longest are cut before any is left out."""
    lines = [printable(line) for line in _lines(data)]
    for width in _WIDTHS:
        if len(text := b"\n".join(_within(line, width) for line in lines)) < TEXT_BYTES:
            return text.decode()
    return text[:TEXT_BYTES].rpartition(b"\n")[0].decode()
