"""The named numbers of a line, and where they stand."""

import re

from stepwire.srun.progress.counters import Span
from stepwire.srun.progress.names import is_evaluation, is_loss, name_of, side_of

NUMBER = (
    r"[-+−]?(?:(?:\d{1,3}(?:,\d{3}){1,4}(?![\d])\.?\d*|\d+,\d+(?!,?\.?\d)|\d+\.\d*|\.\d+|\d+)(?:[ed][-+]?\d+)?"
    r"|nan|inf(?:inity)?)"
)
BLANK = "\0"
"""Stands in for what is already read, such as a counter."""

_NAMES = 128
_WORDS = 5
_WRAPPER = (
    r"(?:(?:[a-z]{1,9}\.)?(?:b?float\d*|(?:long)?double|decimal|tensor|(?:device)?array)\(['\[]{0,2}"
    r"|\[ ?(?=[^\],]{1,30}\])"
    r"|<tf\.Tensor: [^>]{0,60}numpy=)?"
)
_VALUE = re.compile(
    rf"(?P<link>(?: is|['\"])? {{0,30}}(?:[-=]>|[=:：])[ \t]{{0,30}}"
    rf"|(?<!number)(?<!number of)(?: is| was| became| of)?[ \t]{{1,12}})"
    rf"['\"]?{_WRAPPER}(?P<value>{NUMBER})(?:ms|s)?(?![\w/]|-\w|[.:]\d|\.[a-z]|,\d{{3}}\b)",
    re.IGNORECASE | re.ASCII,
)
_WORD = r"[a-z][\w/@.-]{0,60}"
_PHRASE = re.compile(
    rf"(?<![\w/.@-])(?:{_WORD} ){{0,8}}{_WORD}(?: ?\([\w /%-]{{1,20}}\)| ?\[[a-z/%]{{1,8}}\])?$",
    re.IGNORECASE | re.ASCII,
)
_AT_A_COUNTER = re.compile(
    rf"(?: \([a-z ]{{1,30}}\))? (?:at|after|in|for|on|of|@)(?: the)? ?{BLANK}[{BLANK} ,]{{0,60}}$",
    re.IGNORECASE,
)
"""As in `loss at step 7: 0.4`."""
_FILLERS = frozenset(
    "info debug warning the a an and with is was at in on to has have gives got our my its this "
    "s ms sec secs seconds min mins minutes h day days it/s s/it mb gb mib gib am pm finished done "
    "completed complete ended end results result summary set now".split()
)
_LOSS_AS_A_HEADING = re.compile(r"(?i)loss(?:es)?\W{1,6}$")
_BARE_MEASURE = re.compile(r"(?i)loss|^(?:train|val|cost)$")
_WHOLE_MEASURE = re.compile(r"(?i)(loss|norm|ppl)$")
"""A whole number behind a bare word is prose, unless the word is such a one or has an underscore."""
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
        end = next((at for at, word in enumerate(kept, 1) if is_loss(word.lower())), len(kept))
        side, kept = side_of(" ".join(kept)), kept[max(0, end - 2) : end]
        kept = [side] * bool(side and not side_of(" ".join(kept))) + kept
    return kept


def pairs_in(text: str, *, is_counted: bool) -> list[tuple[str, Span, Span]]:
    """Each with the place of its name, and of its value. No two have one name.

    A name and a number with only a space between them count beside a loss or a counter.
    """
    found: dict[str, tuple[str, Span, Span]] = {}
    end, section, last_side, is_heading = 0, "", "", False
    takes_bare = is_counted or "loss" in text.lower()
    for value in _VALUE.finditer(text):
        start, end = end, value.end()
        start = max(start, value.start() - 120)
        phrase = _PHRASE.search(_AT_A_COUNTER.sub("", text[start : value.start()]))
        if not phrase or _FILE.search(phrase[0].rpartition(" ")[2]):
            continue
        words, link = _words(phrase[0]), value["link"].strip(" \t'\"")
        is_real = not value["value"].lstrip("+-").isdigit()
        if value["link"] == ":" and "." in words[-1] and not is_real:  # a logger's module and line
            continue
        if not link.endswith(("=", ":", "：", ">")):
            if (
                words[-1].lower() in _FILLERS
                or not takes_bare
                or not (is_real or (is_counted and "_" in words[-1]) or _WHOLE_MEASURE.search(words[-1]))
            ):
                continue
            if not is_counted and not found and not _BARE_MEASURE.search(" ".join(words)) and len(words) > 2:
                continue
        if words[-1].lower() == "total" and _LOSS_AS_A_HEADING.search(text, start, start + phrase.start()):
            words = ["total", "loss"]
        if not (name := name_of(" ".join(words))):
            continue
        if name in ("train", "val", "valid") and is_real and "loss" not in text.lower():
            name += "_loss"
        if found:
            section = side_of(text[start : start + phrase.start()]) or section
        own_side = side_of(name)
        if not own_side and section not in ("", "train"):
            name = f"{section}_{name}"
        elif not own_side and last_side and (name in found or is_heading and is_loss(name)):
            name = f"{last_side}_{name}"
        if not found:  # Test samples=9 loss=0.4
            is_heading = len(words) > 1 and is_evaluation(words[0]) and not is_loss(name)
        last_side, plain, number = own_side or last_side, name, 1
        while name in found:
            name = f"{plain}_{(number := number + 1)}"
        spelled = " ".join(words)
        begins = phrase.end() - len(spelled) if phrase[0].endswith(spelled) else phrase.start()
        found[name] = name, (start + begins, start + phrase.end()), value.span("value")
        if len(found) == _NAMES:
            break
    return [*found.values()]
