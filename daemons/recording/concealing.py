"""Text as a run's record keeps it: with a mark in the place of each secret."""

import re
from collections.abc import Iterable

from stepwire.daemons.host.masking import Masker
from stepwire.daemons.host.secret_patterns import secret_spans
from stepwire.daemons.host.secrets import is_a_setting
from stepwire.schemas.privacy import Fingerprint, Privacy
from stepwire.schemas.runs import MARK, mark_of

_STARS = re.compile(rb"\*+")
_RANDOM_WORD = re.compile(
    rb"(?<![A-Za-z0-9/.@-])(?:(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{24,}"
    rb"|[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})"
)
"""A key of no known name or shape. Digests in paths and in the names of images stay."""
_URL = re.compile(rb"(https?://[^/?\s]*)([^\s'\"]*)")
_KEY_IN_URL = re.compile(rb"(?<=\?).+|(?<=/)(?=(?:[A-Za-z_-]*[0-9]){3})[\w-]{16,}")
"""Whoever knows the address of a ping or a download may use it."""
_SHORTEST_BYTES = 4
_MOST_SECRETS = 128


def readable(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _stars(found: re.Match[bytes]) -> bytes:
    return b"*" * len(found[0])


class Concealer:
    def __init__(self, known: Iterable[Privacy], script: bytes = b"") -> None:
        """What the `script` gives away as secret is concealed wherever it comes again."""
        found = {script[first:stop] for first, stop in secret_spans(script)[:_MOST_SECRETS]}
        own = (each for each in found if len(each) >= _SHORTEST_BYTES and not is_a_setting(each))
        self.known = [*known, Privacy(secrets=tuple(Fingerprint.of(each, b"") for each in own))]
        self._masker = Masker(self.known)

    def __call__(self, data: bytes, limit_bytes: int = 4096) -> str:
        """Of what is past the limit, only a mark is kept."""
        masked = self._masker.mask(data[: 2 * limit_bytes])[:limit_bytes]
        masked = _RANDOM_WORD.sub(_stars, masked)
        masked = _URL.sub(lambda url: url[1] + _KEY_IN_URL.sub(_stars, url[2]), masked)

        def marked(stars: re.Match[bytes]) -> bytes:
            secret = data[stars.start() : stars.end()]
            is_mark = MARK.fullmatch(readable(secret))
            return secret if is_mark or secret == stars[0] else mark_of(secret).encode()

        rest = f"...{mark_of(data[limit_bytes:])}" if len(data) > limit_bytes else ""
        return readable(_STARS.sub(marked, masked)) + rest

    def option(self, flag: bytes, value: bytes) -> str:
        """Its name may say that it is secret. A hook's command mostly has a private address."""
        return mark_of(value) if flag == b"--notify" else self(flag + b"=" + value).partition("=")[2]
