"""The words by which a line counts steps and epochs, and those that mark work beside the training."""

import re

WHOLE = r"(?:\d{1,3}(?:[,_]\d{3}){1,4}(?!\d)|\d{1,15})"
_REAL = r"\d{1,15}(?:\.\d{1,15})?(?:e[-+]?\d\d?)?"
_OF = r"\s*(?:/|of|out of)\s*"
_OUT_OF = rf"(?P<done>{WHOLE}){_OF}(?P<total>{WHOLE})(?![\w/]|[.:]\d)"
_UNIT = (
    r"(?P<unit>(?:time)?step|iter(?:ation)?|cycle|frame|round|generation|episode|update|sweep|trial|batch)"
)
_FLAGS = re.IGNORECASE | re.ASCII
_COUNTS = [
    re.compile(each, _FLAGS)
    for each in (
        rf"(?<![a-z])(?P<whole>global[_ ])?{_UNIT}(?:e?s)?['\"]?[\s:=#\[(]{{0,16}}{_OUT_OF}",
        rf"(?<![\w./]){_OUT_OF}\]? {_UNIT}e?s\b",
        rf"\b(?:process(?:ed|ing)|progress|completed):?(?: [a-z]+)?[\s\[(]{{1,16}}{_OUT_OF}",
        rf"(?<![a-z])(?P<unit>t|time)\s*[=:]\s*(?P<done>{_REAL})(?: ?[a-z]{{1,5}})??{_OF}"
        rf"(?P<total>{_REAL})(?![\d/:]|\.\d)",
    )
]
_BRACKETED = re.compile(rf"[\[(]\s*{_OUT_OF}", _FLAGS)
_NO_SETTING = r"(?<!from )(?<!best.)(?<!per.)(?<!max.)(?<!num.)"
_EPOCH = re.compile(
    rf"(?<![a-z]){_NO_SETTING}(?:epoch|ep(?=[ :=]))(?:\([a-z]+\))?['\"]?[\s:=#\[(]{{0,8}}"
    rf"(\d{{1,9}})(?![\d%]|\.\d)(?:{_OF}(\d{{1,9}}))?",
    _FLAGS,
)
_LEADING_EPOCH = re.compile(r"\s*(\d{1,6})/(\d{1,6})\s.*%\|", _FLAGS)
"""As YOLO titles its bars."""
_DONE = (
    rf"(?P<done>\d{{1,12}}(?:\.\d+)?(?:[km]|e\+?\d\d?)\b|{WHOLE})(?![\d%]|[.:e]\d|\.(?:batch|extern)| ?m?s\b)"
)
_TO_VALUE = r"['\"]?\s*[:=#]?\s*[\[(]?\s*['\"]?(?:(?:np\.int\d+|tensor|array)\()?"
_OWN_WORD = rf"(?<![\w/-]){_NO_SETTING}(?<!warmup )(?<!every )(?<!total )(?<!ation )"
_WHOLE_STEP = re.compile(
    rf"(?<![a-z])(?:global[_ ]?(?:step|iter)(?:/max_steps)?|num_updates|total_it|train/step)"
    rf"{_TO_VALUE}{_DONE}(?:{_OF}(?P<total>{WHOLE}))?",
    _FLAGS,
)
_STEP = re.compile(
    rf"{_OWN_WORD}(?:(?:train(?:ing)?|cur(?:rent)?)_)?(?:step|iter(?:ation)?){_TO_VALUE}{_DONE}"
    rf"(?:{_OF}(?P<total>\d{{1,12}}[km]\b))?",
    _FLAGS,
)
_STEPS_BESIDE_A_LOSS = [
    re.compile(each, _FLAGS)
    for each in (
        rf"{_OWN_WORD}(?:steps|iters|iterations|itr?|updates?|episode|round|(?:mini-?)?batch(?:_id|_idx|es)?)"
        rf"{_TO_VALUE}{_DONE}(?:{_OF}(?P<total>{WHOLE}))?",
        rf"{_OWN_WORD}(?:global_)?(?:step|iter(?:ation)?){_TO_VALUE}(?P<done>\d{{1,12}})\.0+(?!\d)",
        rf"\bafter {_DONE} (?:training )?(?:step|iteration|batch|update)",
        rf"\btrain {_DONE}:",
        r"\[ *(?P<epoch>\d{1,6}), *(?P<done>\d{1,12})\]",
        r"(?<![\w/.:])(?P<done>\d{1,12}) ?/ ?(?P<total>\d{1,12})(?![\w/]|[.:]\d)",
        r"^\s*\[?\s*(?P<done>\d{1,9}k?)[\]:,|]?\s+(?:[|-] *)?(?=[a-z])",
    )
]
_EPOCH_BEFORE_BRACKET = re.compile(r"(?:\[ *|(?:train|test): +)(\d{1,6})(?: */ *\d{1,6})?\]? ?$", _FLAGS)
_ASIDE = re.compile(
    r"(?i)(?<![a-z])(?:(?:down|up|pre)?load(?:ing|ed)?|tokeni[sz]\w*|eval(?:uat\w*)?|val(?:id\w*)?"
    r"|test(?:ing)?|sanity\w*|map|filter(?:ing)?|shards?|sav(?:ing|ed)|split|extracting|fetching|caching"
    r"|pre-?process\w*|prepar\w+|warm(?:ing)?.?up|scanning|compiling|capturing|resolving|indexing|copying"
    r"|waiting|retry\w*|resum\w+|skipping)(?![a-z])"
)
_NO_TITLE = re.compile(
    r"(?<![\w/.-])[\w/.-]+ ?[=:] *[-+]?[\d.]{1,20}(?![\d.]*[%/])|(?<!\S)(?=\S*\.py|[^\s/]*/[a-z][^\s/]*/)\S+"
)
"""Values such as `val_loss=0.3`, and the paths that loggers print."""

TITLE_CHARACTERS = 200
Span = tuple[int, int]


def is_aside(title: str) -> bool:
    """Loading, evaluation and the like, whose steps are not the run's."""
    return bool(_ASIDE.search(_NO_TITLE.sub(" ", title[-TITLE_CHARACTERS:])))


def epoch_in(text: str) -> re.Match[str] | None:
    """Its groups are the epoch, and perhaps their number."""
    return _EPOCH.search(text) or _LEADING_EPOCH.match(text)


def count_in(text: str, epoch: re.Match[str] | None) -> re.Match[str] | None:
    """A counter with its total."""
    found = next(filter(None, (each.search(text) for each in _COUNTS)), None)
    if found or not (epoch or "loss" in text.lower()):
        return found
    at = epoch.end() if epoch else 0
    first = _BRACKETED.search(text, at)
    # Of [1/5][10/100], the first is the epoch.
    return (first and not epoch and _BRACKETED.match(text, first.end() + 1)) or first


def counter_in(text: str, epoch: re.Match[str] | None, *, has_loss: bool) -> re.Match[str] | None:
    """With or without a total. Its groups are `done`, and perhaps `total` and `epoch`."""
    if found := _WHOLE_STEP.search(text):
        return found
    count = count_in(text, epoch)
    if count and (count.groupdict().get("unit") or "").lower() in ("t", "time"):
        count = None
    if count and count.re is not _BRACKETED:
        return count
    if found := _STEP.search(text):
        return found
    rest = text[: epoch.start()] + "_" * len(epoch[0]) + text[epoch.end() :] if epoch else text
    # Behind the loss, 9500/10000 is an accuracy.
    end = rest.lower().find("loss")
    if count and (end < 0 or count.start() < end):
        return count
    for index, each in enumerate(_STEPS_BESIDE_A_LOSS if has_loss else ()):
        if (found := each.search(rest)) and (index < 3 or end < 0 or found.start() < end):
            return found
    return None


def epoch_before(counter: re.Match[str]) -> Span | None:
    """One that does not bear the word, as in `[3][10/100]`."""
    if "epoch" in counter.groupdict():
        return counter.span("epoch")
    before = counter.string[: counter.start()]
    found = _EPOCH_BEFORE_BRACKET.search(before) if counter.re is _BRACKETED else None
    return found.span(1) if found else None
