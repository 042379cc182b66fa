"""Keeping the few parts of a large log that speak of errors, at the speed of a search. No I/O."""

from stepwire.schemas import limits

_BLOCK_BYTES = 32 * limits.KIB
_SIGNS = (b"Traceback (most", b"rror: ", b"Exception: ", b"ERROR", b"FATAL", b"Segmentation", b"what():")
_LINES_PER_SIGN = 4
_FORM_BYTES = 80
_NUMBERS = b"0123456789 "


def error_places(text: bytes) -> list[int]:
    """Where the first and the last error line of each kind are."""
    return [at for sign in _SIGNS if (first := text.find(sign)) >= 0 for at in (first, text.rfind(sign))]


class Sieve:
    """Keeps each block that has a new kind of error line, with the blocks before and after it."""

    def __init__(self, room_bytes: int) -> None:
        self.kept: list[bytes] = []
        """Whole lines, in their order."""
        self.searched_bytes = 0
        self._room_bytes = room_bytes
        self._forms: set[bytes] = set()
        self._before = self._rest = b""
        self._keeps_next = False

    @property
    def is_full(self) -> bool:
        return self._room_bytes <= 0 and not self._keeps_next

    def add(self, data: bytes) -> None:
        for start in range(0, len(data), _BLOCK_BYTES):
            if self.is_full:
                return
            piece = data[start : start + _BLOCK_BYTES]
            self.searched_bytes += len(piece)
            if cut := piece.rfind(b"\n") + 1:
                self._sift(self._rest + piece[:cut])
            # Of a line that is longer than a block, the start has the label.
            self._rest = piece[cut:] if cut else self._rest or piece

    def _sift(self, block: bytes) -> None:
        is_news = self._room_bytes > 0 and self._has_news(block)
        if is_news or self._keeps_next:
            self.kept.append(self._before + block)
            self._room_bytes -= len(self.kept[-1])
            block = b""
        self._before, self._keeps_next = block, is_news

    def _has_news(self, block: bytes) -> bool:
        known = len(self._forms)
        for sign in _SIGNS:
            end = 0
            for _ in range(_LINES_PER_SIGN):
                if (at := block.find(sign, end)) < 0:
                    break
                start, end = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at)
                self._forms.add(block[start:end].translate(None, _NUMBERS)[:_FORM_BYTES])
        return len(self._forms) > known
