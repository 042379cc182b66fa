"""The named numbers of a line, and where they stand."""

import re

from stepwire.srun.progress.counters import Span
from stepwire.srun.progress.names import is_loss, name_of, side_of

NUMBER = (
    r"[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,4}(?![\d])\.?\d*|\d+\.\d*|\.\d+|\d+)(?:[ed][-+]?\d+)?|nan|inf(?:inity)?)"
)
BLANK = "\0"
"""Stands in for what is already read, such as a counter."""

_NAMES = 64
_WORDS = 4
_WRAPPER = (
    r"(?:(?:(?:np|numpy|jnp|tf)\.)?(?:float\d*|tensor|(?:device)?array)\(\[{0,2}|\[ ?(?=[^\],]{1,30}\]))?"
)
_VALUE = re.compile(
    rf"(?P<link>['\"]? {{0,30}}[=:][ \t]{{0,30}}|(?: is| was| became| of)?[ \t]{{1,12}})"
    rf"['\"]?{_WRAPPER}(?P<value>{NUMBER})(?:ms|s)?(?![\w/]|-\w|[.:]\d|\.[a-z]|,\d{{3}}\b)",
    re.IGNORECASE | re.ASCII,
)
_WORD = r"[a-z][\w/@.-]{0,60}"
_PHRASE = re.compile(
    rf"(?<![\w/.@-])(?:{_WORD} ){{0,8}}{_WORD}(?: ?\([\w /%-]{{1,20}}\)| ?\[[a-z/%]{{1,8}}\])?$",
    re.IGNORECASE | re.ASCII,
)
_FILLERS = frozenset(
    "info debug warning the a an and with is was at in on to has have gives got our my its this "
    "s ms sec secs seconds min mins minutes h day days it/s s/it mb gb mib gib am pm finished done "
    "completed complete ended end results result summary set now".split()
)
_BARE_MEASURE = re.compile(r"(?i)loss|^(?:train|val|cost)$")
_FILE = re.compile(r"\.(?:py|cc|cpp|c|h|cu|go|rs|sh|lua)$|^\w+/\w+/\w+/")


def _words(phrase: str) -> list[str]:
    """Those that belong to the name: after the last filler, and no sentence."""
    words = phrase.split(" ")
    cut = [
        at + 1
        for at, word in enumerate(words[:-1])
        if word.lower() in _FILLERS or word[-1] in ".-" or _FILE.search(word)
    ]
    kept = words[max(cut, default=0) :]
    if any(map(is_loss, map(str.lower, words))) and not any(map(is_loss, map(str.lower, kept))):
        kept = words  # loss at this batch
    elif (side := side_of(" ".join(words[: len(words) - len(kept)]))) and not side_of(" ".join(kept)):
        kept = [side, *kept]
    if len(kept) > _WORDS:
        kept = [
            *filter(None, [side_of(" ".join(kept[:-1]))]),
            next(filter(is_loss, map(str.lower, kept)), kept[-1]),
        ]
    return kept


def pairs_in(text: str, *, is_counted: bool) -> list[tuple[str, Span, Span]]:
    """Each with the place of its name, and of its value. No two have one name.

    A name and a number with only a space between them count beside a loss or a counter.
    """
    found: dict[str, tuple[str, Span, Span]] = {}
    end, section, last_side = 0, "", ""
    takes_bare = is_counted or "loss" in text.lower()
    for value in _VALUE.finditer(text):
        start, end = end, value.end()
        phrase = _PHRASE.search(text[start : value.start()], max(0, value.start() - start - 120))
        if not phrase or _FILE.search(phrase[0].rpartition(" ")[2]):
            continue
        words, link = _words(phrase[0]), value["link"].strip(" \t'\"")
        if link not in ("=", ":"):
            is_real = not value["value"].lstrip("+-").isdigit()
            if (
                words[-1].lower() in _FILLERS
                or not takes_bare
                or not (is_real or words[-1].lower().endswith("loss"))
            ):
                continue
            if not is_counted and not found and not _BARE_MEASURE.search(" ".join(words)) and len(words) > 2:
                continue
        if not (name := name_of(" ".join(words))):
            continue
        if name in ("train", "val", "valid") and "loss" not in text.lower():
            name += "_loss"
        if found:
            section = side_of(text[start : start + phrase.start()]) or section
        own_side = side_of(name)
        if not own_side and section not in ("", "train"):
            name = f"{section}_{name}"
        elif name in found and not own_side and last_side:
            name = f"{last_side}_{name}"
        last_side, plain, number = own_side or last_side, name, 1
        while name in found:
            name = f"{plain}_{(number := number + 1)}"
        found[name] = name, (start + phrase.start(), value.start()), value.span("value")
        if len(found) == _NAMES:
            break
    return [*found.values()]
