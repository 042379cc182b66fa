"""The output formats of squeue and sinfo: -o '%.8j %N' and -O name:.8,nodelist."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from stepwire.schemas.errors import UsageError
from stepwire.schemas.hostlist import natural_key
from stepwire.schemas.parsing import parse_number, quoted
from stepwire.srun.options.scanner import suggestion

RowT = TypeVar("RowT")

WIDEST_COLUMN = 10_000
_LONG_FORMAT_WIDTH = 20


@dataclass(frozen=True)
class Field(Generic[RowT]):
    letter: str
    """For -o; empty if it has none."""
    name: str
    """For -O."""
    title: str
    value: Callable[[RowT], object]
    order: Callable[[RowT], float] | None = None
    """Where the text does not sort as the value does."""


@dataclass(frozen=True)
class Column(Generic[RowT]):
    field: Field[RowT]
    width: int = 0
    right: bool = False
    prefix: str = ""
    suffix: str = ""

    def cell(self, text: str) -> str:
        if self.width:
            text = (str.rjust if self.right else str.ljust)(text[: self.width], self.width)
        return self.prefix + text + self.suffix


def _by_letter(letter: str, fields: Sequence[Field[RowT]]) -> Field[RowT]:
    for field in fields:
        if letter and field.letter == letter:
            return field
    letters = "".join(sorted(field.letter for field in fields))
    raise UsageError(f"there is no field {quoted('%' + letter)}; the letters are {letters}")


def parse_short_format(text: str, fields: Sequence[Field[RowT]]) -> list[Column[RowT]]:
    if text == "%all":
        text = "|".join(f"%{field.letter}" for field in fields if field.letter)
    head, *parts = re.split(r"%(\.?)([0-9]*)(.?)", text, flags=re.DOTALL)
    if not parts:
        raise UsageError(f"the format {quoted(text)} has no field; write it like '%i %.8j'")
    return [
        Column(
            _by_letter(parts[start + 2], fields),
            width=parse_number(parts[start + 1] or "0", 0, WIDEST_COLUMN),
            right=bool(parts[start]),
            prefix="" if start else head,
            suffix=parts[start + 3],
        )
        for start in range(0, len(parts), 4)
    ]


def parse_long_format(text: str, fields: Sequence[Field[RowT]]) -> list[Column[RowT]]:
    named = {field.name.lower(): field for field in fields}
    columns = []
    for item in text.split(","):
        name, colon, layout = item.partition(":")
        field = named.get(name.strip().lower())
        if field is None:
            raise UsageError(f"there is no field {quoted(name)}{suggestion(name.lower(), named)}; see --help")
        sized = layout.removeprefix(".")
        suffix = sized.lstrip("0123456789")
        digits = sized[: len(sized) - len(suffix)]
        width = parse_number(digits or "0", 0, WIDEST_COLUMN) if colon else _LONG_FORMAT_WIDTH
        columns.append(Column(field, width, right=sized != layout, suffix=suffix))
    return columns


def sort_rows(rows: Iterable[RowT], order: str, fields: Sequence[Field[RowT]]) -> list[RowT]:
    """`order` lists field letters; a minus before one reverses it."""
    ordered = list(rows)
    for item in reversed(order.split(",")) if order else ():
        field = _by_letter(item.lstrip("+-"), fields)
        ordered.sort(key=_sort_key(field), reverse=item.startswith("-"))
    return ordered


def _sort_key(field: Field[RowT]) -> Callable[[RowT], tuple[object, ...]]:
    return lambda row: (field.order(row),) if field.order else natural_key(str(field.value(row)))


def render(columns: Sequence[Column[RowT]], rows: Iterable[RowT], header: bool) -> list[str]:
    lines = ["".join(column.cell(column.field.title) for column in columns)] if header else []
    return lines + ["".join(column.cell(str(column.field.value(row))) for column in columns) for row in rows]


def legend(fields: Sequence[Field[RowT]]) -> str:
    return ", ".join(f"{field.name} (%{field.letter})" if field.letter else field.name for field in fields)
