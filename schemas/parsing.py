"""What all parsers of users' text share."""

import codecs

from stepwire.schemas.errors import UsageError
from stepwire.schemas.text import printable

_SHOWN_CHARACTERS = 80
_MOST_DIGITS = 18


def quoted(text: str | bytes) -> str:
    """A short, safe rendering of bad input for an error message."""
    return f"'{printable(text[:_SHOWN_CHARACTERS])}{'...' if len(text) > _SHOWN_CHARACTERS else ''}'"


def is_number(text: str) -> bool:
    """Unlike str.isdigit, true only for ASCII digits, and only for as many as fit 64 bits."""
    return len(text) <= _MOST_DIGITS and text.isascii() and text.isdigit()


def parse_number(text: str, lowest: int, highest: int) -> int:
    if not is_number(text) or not lowest <= int(text) <= highest:
        raise UsageError(f"{quoted(text)} is not a whole number from {lowest} to {highest}")
    return int(text)


def unix_text(data: bytes, name: str) -> bytes:
    """A text file without what Windows editors add: a byte order mark, UTF-16 and CRLF."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            data = data.decode("utf-16").encode()
        except UnicodeError:
            raise UsageError(f"{name} is damaged UTF-16 text; save it as UTF-8") from None
    if b"\0" in data:
        raise UsageError(f"{name} contains a NUL byte, so it is binary or UTF-16; save it as UTF-8 text")
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
