"""Python keyword arguments as command-line words, so that both take one way through the table."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from stepwire.schemas.errors import UnknownOption, UsageError
from stepwire.schemas.parsing import quoted
from stepwire.schemas.times import format_elapsed, parse_time_limit
from stepwire.srun.options import values
from stepwire.srun.options.parse import parse_value
from stepwire.srun.options.scanner import suggestion
from stepwire.srun.options.site_options import is_site_option
from stepwire.srun.options.table import Option, options_of, site_option

_SWITCHES = (values.parse_switch, values.parse_negated_switch)
_FRACTIONS = (values.parse_seconds, values.parse_duration)
_SECONDS = (*_FRACTIONS, values.parse_whole_seconds)
_WHOLE_NUMBERS = (values.parse_count, values.parse_offset, values.parse_job_id, values.parse_whole_seconds)
_NEVER_NUMBERS = (
    values.parse_path,
    values.parse_host_path,
    values.parse_hosts,
    values.parse_name,
    os.fsencode,
)
_MOMENTS = ("--begin", "--deadline")
_LISTS = ("nodelist", "exclude", "array", "dependency", "partition", "export", "gres", "container-mounts")


def keywords_to_argv(command: str, keywords: Mapping[str, object], *, foreign: bool = False) -> list[str]:
    """None means not given. sbatch's `script` and `script_args` come last, after --.

    With `foreign`, a real Slurm judges the options that are not ours.
    """
    keywords = dict(keywords)
    if not isinstance(extra := keywords.pop("extra_options", None) or {}, Mapping):
        raise _wrong_type("extra_options", extra, "a mapping of names to values")
    keywords |= {str(name).lstrip("-").replace("-", "_"): value for name, value in extra.items()}
    known = {
        name.replace("-", "_"): option
        for option in options_of(command)
        for name in (*option.names, *option.keywords)
        if len(name) > 1 and option.field not in ("help", "version")
    }
    operands = ("script", "script_args") if command == "sbatch" else ()
    argv: list[str] = []
    seen: dict[str, str] = {}
    for name, value in keywords.items():
        if name in operands:
            continue
        flag = "--" + name.replace("_", "-")
        if name not in known and foreign and is_site_option(command, flag):
            argv += _words(site_option(flag), name, value, foreign) if value is not None else []
            continue
        if name not in known:
            raise UnknownOption(
                f"{command} has no option {quoted(name)}{suggestion(name, [*known, *operands])}"
            )
        if value is None:
            continue
        option = known[name]
        if seen.setdefault(option.flag, name) != name:
            raise UsageError(f"{seen[option.flag]} and {name} are the same option; give one of them")
        argv += _words(option, name, value, foreign)
    return argv + _script_words(keywords.get("script"), keywords.get("script_args"))


def _words(option: Option, name: str, value: object, foreign: bool) -> list[str]:
    checked = option.output or not foreign
    if isinstance(value, bool) and option.takes != "value":
        if not value:
            return ["--no-requeue"] if option.flag == "--requeue" else []
        if checked:
            parse_value(option, "", name)
        return [option.flag]
    if option.parse in _SWITCHES:
        raise _wrong_type(name, value, "True or False")
    if option.field == "set_env":
        texts = _assignments(name, value)
    elif option.repeatable and isinstance(value, list | tuple):
        texts = [_text(option, name, item) for item in value]
    elif option.names[0] in _LISTS and isinstance(value, list | tuple | range):
        texts = [_joined(option, name, value)]
    elif option.field == "nodes" and isinstance(value, tuple) and len(value) == 2:
        texts = ["-".join(_text(option, name, item) for item in value)]
    elif option.field == "dependency" and isinstance(value, Mapping):
        texts = [",".join(_condition(option, name, kind, jobs) for kind, jobs in value.items())]
    else:
        texts = [_text(option, name, value)]
    for text in texts if checked else ():
        parse_value(option, text, name)
    return [f"{option.flag}={text}" for text in texts]


def _joined(option: Option, name: str, items: Sequence[object]) -> str:
    if isinstance(items, range) and items and items.step > 0 and option.field == "array":
        return f"{items[0]}-{items[-1]}:{items.step}"
    if isinstance(items, range) and option.field != "array":
        raise _wrong_type(name, items, "a string or a list")
    if isinstance(items, range):
        raise UsageError(f"{name} needs a range that rises and is not empty")
    return ",".join(_text(option, name, item) for item in items)


def _condition(option: Option, name: str, kind: object, jobs: object) -> str:
    listed = [] if jobs is True else jobs if isinstance(jobs, list | tuple) else [jobs]
    return ":".join(_text(option, name, part) for part in (kind, *listed))


def _assignments(name: str, value: object) -> list[str]:
    if not isinstance(value, Mapping):
        raise _wrong_type(name, value, "a mapping of names to strings")
    pairs = [(_string(name, variable), _string(name, text)) for variable, text in value.items()]
    if any("=" in variable for variable, _ in pairs):
        raise UsageError(f"{name}: the name of a variable cannot contain '='")
    return [f"{variable}={text}" for variable, text in pairs]


def _text(option: Option, name: str, value: object) -> str:
    if option.flag in _MOMENTS and isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%dT%H:%M:%S")
    if option.flag in _MOMENTS and isinstance(value, timedelta):
        return f"now+{max(0, round(value.total_seconds()))}"
    if isinstance(value, timedelta) and (option.parse is parse_time_limit or option.parse in _SECONDS):
        if value <= timedelta(0):
            raise UsageError(f"{name} must be a time above zero; pass None for no limit")
        if option.parse in _FRACTIONS:
            return f"{value.total_seconds():f}"
        seconds = -(-value // timedelta(seconds=1))
        return format_elapsed(seconds) if option.parse is parse_time_limit else str(seconds)
    if isinstance(value, float) and option.parse in _FRACTIONS:
        return f"{value:f}"
    if isinstance(value, int) and not isinstance(value, bool) and option.parse not in _NEVER_NUMBERS:
        if value.bit_length() > 64 or (value < 0 and option.parse is parse_time_limit):
            raise UsageError(f"{name} is out of range")
        return str(int(value))
    if not isinstance(value, str) and option.parse in (*_WHOLE_NUMBERS, values.parse_node_range):
        raise _wrong_type(name, value, "a whole number")
    text = _string(name, value)
    # Only a slash tells a host file from a host.
    return (
        os.path.join(".", text)
        if option.parse is values.parse_hosts and isinstance(value, os.PathLike)
        else text
    )


def _string(name: str, value: object) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise _wrong_type(name, value, "a string")
    return os.fsdecode(value)


def _script_words(script: object, arguments: object) -> list[str]:
    if script is None:
        if arguments:
            raise UsageError("script_args needs a script; give its path as script")
        return []
    if not isinstance(arguments, list | tuple | None):
        raise _wrong_type("script_args", arguments, "a list of strings")
    return ["--", _string("script", script), *(_string("script_args", word) for word in arguments or ())]


def _wrong_type(name: str, value: object, expected: str) -> UsageError:
    return UsageError(f"{name} cannot be of type {type(value).__name__}; pass {expected}")
