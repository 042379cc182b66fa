"""What a step records at its start, so that nothing private is sent on later. It holds no secret itself."""

from msgspec import Struct

from stepwire.schemas.ids import STDERR, STDOUT, task_of, task_stream

HINT_BYTES = 16
HINT_TABLE = bytes(b"01"[byte.bit_count() & 1] for byte in range(256))
"""One bit for each byte. In text that is translated so, a plain search finds where a secret may be."""
_DIGEST_BYTES = 5


class Fingerprint(Struct, frozen=True, array_like=True):
    """Enough to recognise a secret in text, and too little to rebuild one that cannot be guessed."""

    length: int
    hint: bytes
    digest: bytes

    @classmethod
    def of(cls, secret: bytes, salt: bytes) -> "Fingerprint":
        return cls(len(secret), secret[:HINT_BYTES].translate(HINT_TABLE), salted_digest(secret, salt))


def salted_digest(secret: bytes, salt: bytes) -> bytes:
    from hashlib import blake2b  # slow to load, and most steps have no secret

    return blake2b(secret, digest_size=_DIGEST_BYTES, key=salt).digest()


class Privacy(Struct, frozen=True, kw_only=True, omit_defaults=True):
    withheld: dict[int, int | None] = {}
    """The channels that the caller captured or discarded, each with the one task, if any, that it kept."""
    salt: bytes = b""
    secrets: tuple[Fingerprint, ...] = ()

    def withholds(self, stream: int) -> bool:
        task = task_of(stream)
        if task is None:
            return False
        channel = STDOUT if stream == task_stream(task, STDOUT) else STDERR
        return self.withheld.get(channel, task) != task
