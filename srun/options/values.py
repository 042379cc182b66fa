"""Parsers of single option values. The caller adds the option's name to their errors."""

import os
import re
import signal

from stepwire.schemas import hostlist, limits
from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import is_number, parse_number, quoted
from stepwire.schemas.specs import Dependency, WarningSignal
from stepwire.srun.options.parsed import Dependencies, JobArray

HIGHEST_JOB_ID = 2**53
_MOST_SECONDS = 10**9
_MOST_GPUS = 1024
_MOST_DEPENDENCIES = limits.ARRAY_TASKS
_LONGEST_PATH = 4095
_MEGABYTES = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}


def read_file(path: bytes | str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(limits.SCRIPT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {quoted(path)}: {error.strerror}") from None
    if len(data) > limits.SCRIPT_BYTES:
        raise UsageError(
            f"{quoted(path)} is larger than the limit of {limits.SCRIPT_BYTES // limits.MIB} MiB"
        )
    return data


def unicode_text(text: str | bytes) -> str:
    """Text that can be stored and sent: bytes that are not UTF-8 are replaced."""
    return os.fsencode(text).decode(errors="replace")


def parse_switch(text: str) -> bool:
    """The value of a flag that needs none, where one is given: -K0, or SLURM_LABELIO=1."""
    if is_number(text):
        return int(text) != 0
    if text.lower() not in ("", "yes", "true", "no", "false"):
        raise UsageError(f"{quoted(text)} is neither on nor off; write 1 or 0")
    return text.lower() not in ("no", "false")


def parse_negated_switch(text: str) -> bool:
    return not parse_switch(text)


def parse_exclusive(text: str) -> bool:
    # A fabric has one user and no security labels, so those two kinds hold by themselves.
    return text not in ("user", "mcs") and (text in ("exclusive", "topo") or parse_switch(text))


class OneOf:
    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def __call__(self, text: str) -> str:
        if text not in self.choices:
            raise UsageError(f"{quoted(text)} is not a choice; write {' or '.join(self.choices)}")
        return text


def parse_count(text: str) -> int:
    return parse_number(text, 1, limits.TASKS)


def parse_offset(text: str) -> int:
    return parse_number(text, 0, limits.HOSTS)


def parse_job_id(text: str) -> int:
    return parse_number(text, 1, HIGHEST_JOB_ID)


def parse_whole_seconds(text: str) -> int:
    return parse_number(text, 0, _MOST_SECONDS)


def parse_seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text) or not float(text):
        raise UsageError(f"{quoted(text)} is not a number of seconds above 0")
    return float(text)


def parse_duration(text: str) -> float:
    """In seconds."""
    units, amount = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}, r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
    if not re.fullmatch(f"{amount}|(?:{amount}[smhd]){{1,4}}", text):
        raise UsageError(f"{quoted(text)} is not a duration; write seconds, or as in 90s, 10m or 1h30m")
    return sum(float(count) * units[unit] for count, unit in re.findall(f"({amount})([smhd]?)", text))


def parse_node_range(text: str) -> tuple[int, int]:
    low, dash, high = text.partition("-")
    fewest = parse_count(low)
    return fewest, parse_number(high, fewest, limits.TASKS) if dash else fewest


def parse_gpus(text: str) -> int:
    """The total of a list of [TYPE:]COUNT."""
    total = sum(parse_number(part.rpartition(":")[2], 0, _MOST_GPUS) for part in text.split(","))
    return parse_number(str(total), 0, _MOST_GPUS)


def parse_megabytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12})(?:([KMGT])B?)?", text.upper())
    if not match:
        raise UsageError(f"{quoted(text)} is not an amount of memory; write it like 500M or 4G")
    return -int(-int(match[1]) * _MEGABYTES[match[2] or ""] // 1)


def parse_name(text: str) -> str:
    name = unicode_text(text)
    if len(name) > limits.NAME_CHARACTERS:
        raise UsageError(f"the name is longer than {limits.NAME_CHARACTERS} characters; shorten it")
    return name


def parse_partition(text: str) -> str:
    """Of several partitions, the job runs in the first."""
    return parse_name(text.partition(",")[0])


def parse_path(text: str) -> bytes:
    path = os.fsencode(text)
    if not 0 < len(path) <= _LONGEST_PATH:
        raise UsageError(f"a path must have 1 to {_LONGEST_PATH} bytes, not {len(path)}")
    return path


def parse_assignment(text: str) -> tuple[bytes, bytes]:
    name, equals, value = os.fsencode(text).partition(b"=")
    if not name or not equals:
        raise UsageError("expected NAME=VALUE")
    return name, value


def parse_hosts(text: str) -> tuple[str, ...]:
    """A host list or, with a slash in it, the path of a host file."""
    return parse_host_path(text) if "/" in text else tuple(hostlist.expand(text))


def parse_host_path(text: str) -> tuple[str, ...]:
    return tuple(hostlist.parse_host_file(read_file(text)))


def parse_distribution(text: str) -> str:
    """The order across nodes. What follows it is about sockets and cores, to which nothing is bound."""
    across_nodes = re.split("[:,]", text, maxsplit=1)[0].lower()
    return OneOf("block", "cyclic", "arbitrary")("block" if across_nodes == "*" else across_nodes)


def parse_open_mode(text: str) -> str:
    # Jobs inherit the mode as a single letter.
    return OneOf("append", "truncate")({"a": "append", "t": "truncate"}.get(text, text.lower()))


def parse_mpi(text: str) -> str:
    if text != "none":
        raise UsageError(
            f"Stepwire provides no MPI start-up ({quoted(text)}); use --backend=slurm on a cluster, "
            "or `mpirun stepwire tap -- COMMAND`"
        )
    return text


def parse_label_format(text: str) -> str:
    """Text with the fields {step}, {task}, {rank}, {node} and {time}, which may be padded: {task:>3}."""
    field = r"\{\{|\}\}|\{(step|task|rank|node|time)(:([^{}]?[<>^])?[0-9]{0,3}(\.[0-9]{1,3})?[ds]?)?\}"
    way_out = "the fields are {step}, {task}, {rank}, {node} and {time}, and may be padded like {task:>3}"
    label = parse_name(text)
    if re.search("[{}]", re.sub(field, "", label)):
        raise UsageError(f"{quoted(text)} has an unknown field or a stray brace; {way_out}")
    try:
        label.format(step="", task=0, rank=0, node="", time="")
    except ValueError as error:
        raise UsageError(f"{quoted(text)} cannot be filled in ({error}); {way_out}") from None
    return label


def parse_signal(text: str) -> int:
    """A number, or a name with or without SIG."""
    if is_number(text):
        return parse_number(text, 0, 64)
    known = signal.Signals.__members__.get("SIG" + text.upper().removeprefix("SIG"))
    if known is None:
        raise UsageError(f"{quoted(text)} is not a signal; write a number or a name such as USR1")
    return known.value


def parse_warning_signal(text: str) -> WarningSignal:
    """[B:]SIGNAL[@SECONDS]. R: is about reservations, of which there are none."""
    scope, _, rest = text.rpartition(":")
    if scope.upper() not in ("", "B", "R", "BR", "RB"):
        raise UsageError(f"{quoted(text)} is not of the form [B:]SIGNAL[@SECONDS]")
    name, at, seconds = rest.partition("@")
    return WarningSignal(
        signal=parse_signal(name),
        seconds=parse_number(seconds, 0, 65535) if at else 60,
        batch_only="B" in scope.upper(),
    )


def parse_array(text: str) -> JobArray:
    """Indexes and ranges, such as 0,4-20:2, and after % how many may run at once."""
    ranges, percent, throttle = text.partition("%")
    indexes: list[int] = []
    for part in ranges.removeprefix("[").removesuffix("]").split(","):
        match = re.fullmatch(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", part)
        if not match:
            raise UsageError(f"{quoted(text)} is not a list of indexes; write it like 0,4-20:2%3")
        first = parse_number(match[1], 0, limits.ARRAY_INDEX)
        last = parse_number(match[2] or match[1], first, limits.ARRAY_INDEX)
        span = range(first, last + 1, parse_number(match[3] or "1", 1, limits.ARRAY_INDEX))
        if len(indexes) + len(span) > limits.ARRAY_TASKS:
            raise UsageError(f"an array may have up to {limits.ARRAY_TASKS} tasks; split it")
        indexes += span
    at_once = parse_number(throttle, 0, limits.ARRAY_INDEX) if percent else 0
    return JobArray(tuple(sorted(set(indexes))), min(at_once, limits.TASKS) or None)


def parse_dependencies(text: str) -> Dependencies:
    """Conditions joined by commas (all must hold) or by question marks (any)."""
    if text in ("", "0"):
        return Dependencies()
    if "," in text and "?" in text:
        raise UsageError("conditions are joined by ',' (all) or by '?' (any), not by both")
    if len(re.findall("[,?:]", text)) > 2 * _MOST_DEPENDENCIES:
        raise UsageError(f"a job may depend on up to {_MOST_DEPENDENCIES} others; depend on an array instead")
    conditions = [condition for part in re.split("[,?]", text) for condition in _parse_condition(part)]
    return Dependencies(tuple(conditions), "?" in text)


def _parse_condition(text: str) -> list[Dependency]:
    if text == "singleton":
        return [Dependency(kind="singleton")]
    name, *targets = ["afterany", text] if text[:1].isdigit() else text.split(":")
    matches = [re.fullmatch(r"([0-9]+)(?:_([0-9]+)|_\*)?(?:\+([0-9]{1,7}))?", target) for target in targets]
    for kind in ("after", "afterany", "afterok", "afternotok", "aftercorr"):
        if kind == name.lower() and matches and all(matches):
            return [
                Dependency(
                    kind=kind,
                    job=parse_job_id(match[1]),
                    array_task=parse_number(match[2], 0, limits.ARRAY_INDEX) if match[2] else None,
                    delay_seconds=int(match[3] or 0) * 60,
                )
                for match in matches
                if match
            ]
    raise UsageError(
        f"{quoted(text)} is not a dependency; write singleton, or after, afterany, afterok, afternotok "
        "or aftercorr and job ids, like afterok:12:13"
    )
