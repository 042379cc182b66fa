"""The masker of all that is made to be sent on."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from stepwire.daemons.host.secret_patterns import Span, secret_spans
from stepwire.fabric.render.states import SEQUENCE
from stepwire.schemas.privacy import HINT_TABLE, Privacy, salted_digest

_STARS = bytes(byte if byte in b"\r\n" else ord("*") for byte in range(256))
_DISTINCTIVE_BYTES = 8
"""A shorter secret counts only as a word of its own."""
_SHOWN_SEQUENCE = re.compile(rb"(?:\\x1b|\\u001b|\\033)\[[0-9;]*[mK]")
_ANY_SEQUENCE = re.compile(SEQUENCE.pattern + b"|" + _SHOWN_SEQUENCE.pattern)


class Masker:
    """Puts stars in the place of secrets, byte for byte, so that offsets in a journal still hold."""

    def __init__(self, known: Iterable[Privacy] = ()) -> None:
        self._digests: dict[tuple[int, bytes], dict[bytes, set[bytes]]] = defaultdict(dict)
        """By length and hint, and then by salt."""
        for privacy in known:
            for each in privacy.secrets:
                self._digests[each.length, each.hint].setdefault(privacy.salt, set()).add(each.digest)

    def mask(self, data: bytes) -> bytes:
        pieces = [(0, len(data))]
        """Where the text is, between escape sequences."""
        if b"\x1b" in data or b"\x08" in data or (b"\\" in data and _SHOWN_SEQUENCE.search(data)):
            edges = [0, *(at for match in _ANY_SEQUENCE.finditer(data) for at in match.span()), len(data)]
            pieces = [*zip(edges[::2], edges[1::2], strict=True)]
        text = b"".join(data[first:stop] for first, stop in pieces)
        spans = [*secret_spans(text), *self._known_spans(text)]
        if not spans:
            return data
        starts, masked = [0], bytearray(data)
        for first, stop in pieces:
            starts.append(starts[-1] + stop - first)
        for first, stop in spans:
            index = bisect_right(starts, first) - 1
            while first < stop:
                shift, end = pieces[index][0] - starts[index], min(stop, starts[index + 1])
                masked[first + shift : end + shift] = text[first:end].translate(_STARS)
                first, index = end, index + 1
        return bytes(masked)

    def text(self, text: str) -> str:
        return self.mask(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")

    def data(self, value: Any) -> Any:
        """Every string in what is to become JSON."""
        if isinstance(value, dict):
            return {key: self.data(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(each) for each in value]
        return self.text(value) if isinstance(value, str) else value

    def _known_spans(self, text: bytes) -> Iterator[Span]:
        bits = text.translate(HINT_TABLE) if self._digests else b""
        for (length, hint), by_salt in self._digests.items():
            first = -1
            while (first := bits.find(hint, first + 1)) >= 0:
                stop = first + length
                if length < _DISTINCTIVE_BYTES and (
                    text[max(0, first - 1) : first].isalnum() or text[stop : stop + 1].isalnum()
                ):
                    continue
                if any(salted_digest(text[first:stop], salt) in each for salt, each in by_salt.items()):
                    yield first, stop
