"""Passing over text in which a regular expression cannot match, at the speed of a search for bytes."""

import re
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_NOT_PLAIN = re.compile(r"[^!-~]+")
"""Only ASCII is the same in every decoding, and a space may stand where a label was taken out."""
_FOLDED_TO_ASCII = [each.encode() for each in "\u0130\u0131\u017f\u212a"]


def _choices(items: Any) -> Iterator[list[str]]:
    """Lists of words. Every match has a word from each list."""
    literal = ""
    for operation, argument in items:
        literal += chr(argument) if operation.name == "LITERAL" else " "
        if operation.name == "SUBPATTERN" and not argument[1]:  # which are its own flags
            yield from _choices(argument[3])
        elif operation.name in ("MAX_REPEAT", "MIN_REPEAT") and argument[0]:
            yield from _choices(argument[2])
        elif operation.name == "BRANCH" and all(branches := [_best(each) for each in argument[1]]):
            yield [word for words in branches for word in words]
    yield from ([word] for word in _NOT_PLAIN.split(literal) if word)


def _best(items: Any) -> list[str]:
    return max(_choices(items), key=lambda words: min(map(len, words)), default=[])


class Needles:
    def __init__(self, pattern: re.Pattern[str]) -> None:
        self._ignores_case = bool(pattern.flags & re.IGNORECASE)
        self._words = [each.encode() for each in _best(_parser.parse(pattern.pattern, pattern.flags))]
        if self._ignores_case:
            self._words = [each.lower() for each in self._words]

    def may_match(self, text: bytes) -> bool:
        if self._ignores_case:
            if not text.isascii() and any(each in text for each in _FOLDED_TO_ASCII):
                return True
            text = text.lower()
        return not self._words or any(word in text for word in self._words)
