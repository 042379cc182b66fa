"""The samples in files that trainers write: metrics.csv, trainer_state.json and TensorBoard's events."""

import csv
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Literal

from msgspec.structs import replace

from stepwire.schemas import limits
from stepwire.schemas.text import printable, size_text
from stepwire.srun.progress.csv_files import header_in, rows_in
from stepwire.srun.progress.event_files import is_event_file, scalars_in
from stepwire.srun.progress.names import is_evaluation, name_of
from stepwire.srun.progress.samples import Loop, Sample

Kind = Literal["csv", "state", "events"]

NO_VALUES = "has no values yet"

_START_BYTES = 64 * limits.KIB
_STATE_BYTES = 64 * limits.MIB
_BATCH = 4096
_LOOPS = 4096
_TRAINERS_TAG = re.compile(r"(train|eval|test)/(.*)")

_Row = tuple[float, float | None, float | None, Mapping[str, float]]
"""Seconds, step, total and values."""


def kind_of(path: str) -> Kind | None:
    """By its content, or else by its name. None for a log."""
    if not os.path.isfile(path):
        return None
    start = b""
    with suppress(OSError), open(path, "rb") as file:
        start = file.read(_START_BYTES)
    text, name = start.decode("utf-8-sig", "replace").lstrip(), os.path.basename(path)
    if is_event_file(start) or name.startswith("events.out.tfevents."):
        return "events"
    if (text.startswith("{") and '"log_history":' in text) or name == "trainer_state.json":
        return "state"
    lines = filter(str.strip, text.splitlines())
    if not name.endswith(".csv"):
        lines = filter(re.compile(r"[^=:]*[,;][^=:]*").fullmatch, islice(lines, 1))
    is_table = header_in(lines)
    return "csv" if is_table or name == "metrics.csv" else None


def _of_csv(path: str) -> Iterator[_Row]:
    return ((0, step, None, values) for step, values in rows_in(path))


def _of_state(path: str) -> Iterator[_Row]:
    if os.path.getsize(path) > _STATE_BYTES:
        raise ValueError(f"it is larger than {size_text(_STATE_BYTES)}")
    with open(path, encoding="utf-8-sig") as file:
        text = file.read()
    try:
        yield from _of_history(json.loads(text))
    except json.JSONDecodeError:
        with suppress(ValueError):  # if it is cut off, its whole entries
            yield from _of_history(json.loads(text[: text.rindex("},") + 1] + "]}"))
        raise ValueError("it is cut off, or no JSON") from None


def _of_history(state: object) -> Iterator[_Row]:
    if not isinstance(state, dict) or not isinstance(history := state.get("log_history"), list):
        raise ValueError("it has no log_history")
    total = state.get("max_steps")
    for entry in history:
        numbers = entry.items() if isinstance(entry, dict) else ()
        values = {name: float(value) for name, value in numbers if type(value) in (int, float)}
        yield 0, values.pop("step", None), total if type(total) is int and total > 0 else None, values


def _of_events(path: str) -> Iterator[_Row]:
    with open(path, "rb") as file:
        is_trainers = b"train/epoch" in file.read(_START_BYTES)
        file.seek(0)
        row: tuple[float, int, None, dict[str, float]] = 0, -1, None, {}
        was_evaluation = False
        try:
            for seconds, step, tag, value in scalars_in(file):
                # Hugging Face's Trainer: as it prints them.
                if is_trainers and (parts := _TRAINERS_TAG.fullmatch(tag)):
                    tag = parts[2] if parts[1] == "train" else f"{parts[1]}_{parts[2]}"
                evaluates = was_evaluation if tag == "epoch" else _is_evaluation(tag)
                if step != row[1] or tag in row[3] or evaluates != was_evaluation:
                    yield row
                    row = seconds if 0 < seconds < 1e10 else 0, step, None, {}
                row[3][tag], was_evaluation = value, evaluates
        except ValueError:
            yield row
            raise
        yield row


_READERS: dict[Kind, Callable[[str], Iterator[_Row]]] = {
    "csv": _of_csv,
    "state": _of_state,
    "events": _of_events,
}
_is_evaluation = lru_cache(maxsize=1024)(is_evaluation)


@lru_cache(maxsize=1024)
def _name(word: str) -> str | None:
    return None if word == "hp_metric" else name_of(word[:100])


def rows_of(
    path: str, kind: Kind, attempt: int, shown: str, on_note: Callable[[str], None]
) -> Iterator[list[Sample]]:
    """A file that is damaged gives what comes before the damage."""
    loop = Loop(None, wording=("file", "", ""), source=shown, attempt=attempt)
    rows: list[Sample] = []
    is_empty = True
    try:
        for seconds, step, total, values in _READERS[kind](path) if os.path.getsize(path) else ():
            named = {name: value for word, value in values.items() if (name := _name(word))}
            epoch = named.get("epoch")
            if named.keys() - {"epoch"} and math.isfinite((step or 0) + (epoch or 0)):
                is_empty = False
                rows.append(
                    Sample(loop, int(seconds * 1e9), step, total, epoch, (*named,), (*named.values(),))
                )
            if len(rows) == _BATCH:
                yield rows
                rows = []
    except (OSError, ValueError, OverflowError, RecursionError, csv.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        on_note(f"{shown} cannot be read{' to its end' * (not is_empty)}: {printable(str(cause))}")
    else:
        if is_empty:
            on_note(f"{shown} {NO_VALUES}")
    yield rows


def name_by_name(batches: Iterable[list[Sample]]) -> Iterator[list[Sample]]:
    """Each name in a loop of its own, since a file's names need not count the same steps."""
    loops: dict[tuple[Loop, str], Loop] = {}
    for rows in batches:
        samples = []
        for row in rows:
            for name, value in zip(row.names, row.values, strict=True):
                if (row.loop, name) not in loops:
                    if name == "epoch" or len(loops) >= _LOOPS:
                        continue
                    loops[row.loop, name] = replace(
                        row.loop, wording=("file", "", name), is_aside=is_evaluation(name)
                    )
                samples.append(
                    Sample(
                        loops[row.loop, name], row.time_ns, row.step, row.total, row.epoch, (name,), (value,)
                    )
                )
        yield samples
