"""Keeping a payload within its bound, whatever the number of ranks and the length of their lines. No I/O."""

import json
from typing import Any

from stepwire.schemas import limits
from stepwire.schemas.text import clip

PAYLOAD_BYTES = 16 * limits.KIB
"""As one line of JSON."""

_LIMITS = ((32, 32, 500), (16, 16, 300), (8, 12, 200), (4, 8, 200), (2, 4, 120), (1, 2, 60), (1, 1, 12))
"""Of objects in a list, of texts in a list, and of characters in a text."""
_NUMBERS_PER_OBJECT = 32
_WHOLE = ("text", "event", "id", "state")


def _fits(data: dict[str, Any]) -> bool:
    return len(json.dumps(data)) < PAYLOAD_BYTES


def _cut(value: Any, objects: int, texts: int, characters: int) -> Any:
    if isinstance(value, dict):
        return {key: _cut(each, objects, texts, characters) for key, each in value.items()}
    if isinstance(value, list) and value:
        most = {str: texts, int: objects * _NUMBERS_PER_OBJECT}.get(type(value[0]), objects)
        return [_cut(each, objects, texts, characters) for each in value[:most]]
    return clip(value, characters) if isinstance(value, str) else value


def _telling_first(data: dict[str, Any]) -> dict[str, Any]:
    blamed, step = set(data["verdict"]["ranks"]), data["verdict"]["step"]
    return data | {
        "ranks": sorted(data["ranks"], key=lambda rank: rank["rank"] not in blamed),
        "groups": sorted(data["groups"], key=lambda group: (not group["failed_first"], not group["odd"])),
        "steps": sorted(reversed(data["steps"]), key=lambda each: each["id"] != step),
    }


def shortened(data: dict[str, Any]) -> dict[str, Any]:
    """Every key stays. The verdict gives way only after the details have."""
    if _fits(data := data | {"shortened": False}):
        return data
    short = data
    data = _telling_first(data)
    whole = {key: data[key] for key in _WHOLE} | {"shortened": True}
    for verdicts_limits in _LIMITS:
        foremost: dict[str, Any] = {
            key: _cut(data[key], *verdicts_limits) for key in ("verdict", "line") if key in data
        }
        for each in _LIMITS[:-1] if verdicts_limits != _LIMITS[-1] else _LIMITS:
            short = {**_cut(data, *each), **foremost, **whole}
            if _fits(short):
                return short
    return short
