"""The stretches of a log in which a verdict has no use for the order among writers. No I/O."""

import re
from collections.abc import Sequence

from stepwire.schemas import limits
from stepwire.srun.error_lines import error_places
from stepwire.srun.logfiles.labels import Author, LabelReader

Parts = list[tuple[Author | None, bytes]]

_STRETCH_BYTES = 128 * limits.KIB
_WRITER_BYTES = 2 * limits.KIB
_EVENT = re.compile(rb"(?i)\b(nan|inf|infinity|srun|slurmstepd)\b|\*\*\*|sig(term|int)")
_ZEROED = bytes.maketrans(b"123456789", b"0" * 9)


def _is_routine(text: bytes) -> bool:
    forms = b"\n".join(set(text.translate(_ZEROED).split(b"\n")))
    return not (_EVENT.search(forms) or error_places(forms, thorough=len(forms) * 4 < len(text)))


def stretches(labels: LabelReader, pieces: Sequence[bytes]) -> list[tuple[bytes, Parts | None]]:
    """Each with its lines by author, which costs far less than a frame for each line.

    That is None where something happens: an error, a word of Slurm's, or a writer's last lines.
    """
    if not labels.are_known:
        return [(each, None) for each in pieces]
    found: list[tuple[bytes, Parts | None]] = []
    later: set[Author | None] = set()
    for piece in reversed(pieces):
        stop = len(piece)
        while stop:
            size = max(_STRETCH_BYTES, _WRITER_BYTES * len(later))
            first = piece.rfind(b"\n", 0, stop - size) + 1 if stop > size * 3 // 2 else 0
            parts = [*labels.gather(text := piece[first:stop])]
            authors = {author for author, _ in parts}
            is_routine = authors <= later and text.endswith(b"\n") and _is_routine(text)
            found.append((text, parts if is_routine else None))
            later |= authors
            stop = first
    return found[::-1]
