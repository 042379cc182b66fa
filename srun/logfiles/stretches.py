"""The stretches of a log in which a verdict has no use for the order among writers. No I/O."""

import re
from collections.abc import Iterable

from stepwire.schemas import limits
from stepwire.srun.error_lines import error_places
from stepwire.srun.logfiles.labels import Author, LabelReader

Parts = list[tuple[Author | None, bytes]]

_STRETCH_BYTES = 128 * limits.KIB
_EVENT = re.compile(rb"(?i)\b(nan|inf|infinity|srun|slurmstepd)\b|\*\*\*|sig(term|int)")
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)


def _is_routine(text: bytes) -> bool:
    forms = b"\n".join(set(text.translate(_ZEROED).split(b"\n")))
    return not (_EVENT.search(forms) or error_places(forms, thorough=len(forms) * 4 < len(text)))


def stretches(labels: LabelReader, pieces: Iterable[bytes]) -> list[tuple[bytes, Parts | None]]:
    """Each with its lines by author, which costs far less than a frame for each line.

    That is None where something happens: an error, a word of Slurm's, or a writer's last lines.
    """
    if not labels.are_known:
        return [(each, None) for each in pieces]
    texts = []
    for piece in pieces:
        first = 0
        while first < len(piece):
            stop = piece.find(b"\n", first + _STRETCH_BYTES) + 1 or len(piece)
            stop = stop if len(piece) - stop > _STRETCH_BYTES // 2 else len(piece)
            texts.append(piece[first:stop])
            first = stop
    found: list[tuple[bytes, Parts | None]] = []
    later: set[Author | None] = set()
    for text in reversed(texts):
        parts = [*labels.gather(text)]
        authors = {author for author, _ in parts}
        is_routine = authors <= later and text.endswith(b"\n") and _is_routine(text)
        found.append((text, parts if is_routine else None))
        later |= authors
    return found[::-1]
