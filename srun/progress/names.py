"""What numbers are called, and which of them is the training loss."""

import re

_NOT_IN_A_NAME = re.compile(r"[^a-z0-9/]+")
_NOT_MEASURES = re.compile(
    r"(\w+_)?(rank|pid|port|exitcode|errno|signal|world|world_size|line|seed)|eta|v_num|cuda|num_proc"
    r"|((global|train|current|first|last|start|max|num)_)?(step|iter|iteration|total)"
    r"|job|task|job_step|timestamp|time_ns|step_id|attempt|\w*error_code|train/step|[^a-z].*|"
)
_LOSS = re.compile(
    r"loss(?:es)?(?![a-z])(?![_/]?(?:scal|w$|weight|coef|factor|lambda|alpha|type|fn|func|ratio|time|std|diff))"
)
_OTHER_WORD_FOR_LOSS = re.compile(
    r"(?:train(?:ing)?[_/])?(?:(?:avg|average|mean)_?)?(?:cost|nll|xent|ce|cross_entropy|objective|mse)"
)
_PLAIN_WORDS = frozenset(
    "loss losses train training tr trn total all lm avg average mean batch step epoch running current "
    "reduced value smoothed overall".split()
)
_RECORD = re.compile(r"(?:^|[_/])(?:best|min|max|prev|lowest)")
_SIDE = re.compile(
    r"(?<![a-z])(?:(?P<val>val|vali|valid|validat(?:ed?|ion|ing)|dev)|(?P<eval>eval|evaluat(?:ed?|ion|ing))"
    r"|(?P<test>test|tested|testing)|(?P<train>train|training))(?:(?![a-z])|(?=loss|acc))",
    re.IGNORECASE,
)


def name_of(words: str) -> str | None:
    """None for what is no measure, such as a port."""
    name = _NOT_IN_A_NAME.sub("_", words.lower()).strip("_/")
    return None if _NOT_MEASURES.fullmatch(name) else name


def side_of(words: str) -> str:
    """val, eval, test or train, whichever comes last. Empty if there is none."""
    return next((each.lastgroup or "" for each in reversed([*_SIDE.finditer(words)])), "")


def is_evaluation(name: str) -> bool:
    return side_of(name) not in ("", "train")


def is_loss(name: str) -> bool:
    """Not `loss_scale`."""
    return bool(_LOSS.search(name) or _OTHER_WORD_FOR_LOSS.fullmatch(name))


def is_record(name: str) -> bool:
    return bool(_RECORD.search(name))


def is_whole_loss(name: str) -> bool:
    """Not one of its terms."""
    name = re.sub(r".*/(?=.*loss)", "", name)  # actor/loss
    return _PLAIN_WORDS.issuperset(re.findall(r"[a-z0-9]+", name.replace("loss", "_loss")))
