"""Gathers options from #SBATCH lines, input variables and the command line. Later ones win."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import quoted
from stepwire.schemas.runs import mark_of
from stepwire.srun.options import values
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.scanner import Use
from stepwire.srun.options.script import HETEROGENEOUS, directives, has_other_directives
from stepwire.srun.options.table import Option, options_of, scanner_of

_OF_THE_OUTER_JOB = frozenset({"nodes", "ntasks", "ntasks_per_node", "cpus_per_task", "gpus_per_task"})
_OF_THE_WATCHDOG = ("warn_silent", "hang_after", "on_hang", "on_failure", "max_requeues", "notify")
_GIVEN_BYTES = 8192
_ONLY_FOR_NEW_JOBS = ("dependency", "signal")


def parse_value(option: Option, text: str, source: str) -> object:
    """Errors name `source`: the flag, variable or keyword that the user wrote."""
    if option.treatment == "refuse":
        raise UsageError(
            f"{source} is not supported, and ignoring it would change what runs, where or when; "
            "drop it, or run on a real Slurm with --backend=slurm"
        )
    try:
        _encode(text)
        return option.parse(text)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None


def _encode(word: str) -> bytes:
    try:
        if "\0" not in word:
            return os.fsencode(word)
    except UnicodeError:
        pass
    raise UsageError(f"{quoted(word)} has a character that programs cannot be given; remove it")


class _Gathered:
    def __init__(self, foreign: bool) -> None:
        self.foreign = foreign
        self.fields: dict[str, Any] = {}
        self.inherited: set[str] = set()
        self.exports: dict[str, str] = {}
        self.container: dict[str, str] = {}
        self.unenforced: dict[str, None] = {}
        self.given: dict[bytes, bytes] = {}

    def add_flags(self, found: Iterable[tuple[Option | None, Use]]) -> None:
        for option, use in found:
            if option:
                self.add(option, use.value or "")
            if use.words and not (option and option.field == "wrap"):
                self._note(option, use)

    def _note(self, option: Option | None, use: Use) -> None:
        name, _, attached = use.words[0].partition("=")
        flag = _encode(option.flag if option else name)
        value = _encode((use.value or "") if option else attached or " ".join(use.words[1:]))
        if option and option.repeatable and flag in self.given:
            value = self.given[flag] + b" " + value
        # On Slurm they travel in a variable. Part of a secret could not be recognised.
        fits = sum(map(len, self.given.values())) + len(value) <= _GIVEN_BYTES
        self.given[flag] = value if fits else mark_of(value).encode()

    def add(self, option: Option, text: str, variable: str = "") -> None:
        lenient = self.foreign and not option.output
        # A host file may be a pipe, which the real Slurm must still be able to read.
        if lenient and option.field in ("", "nodelist", "exclude"):
            return
        try:
            value = parse_value(option, text, variable or option.flag)
        except UsageError:
            if lenient:
                return
            raise
        if option.repeatable:
            value = (*self.fields.get(option.field, ()), value)
        if option.field:
            self.fields[option.field] = value
            (self.inherited.add if variable else self.inherited.discard)(option.field)
        if option.exported_as:
            in_megabytes = option.parse is values.parse_megabytes
            self.exports[option.exported_as] = str(value) if in_megabytes else values.unicode_text(text)
        if option.treatment == "notice":
            self.unenforced[option.flag] = None
        elif option.treatment == "container":
            self.container[option.flag] = text if option.takes == "value" else "1"


def parse_command_line(
    command: str,
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    script: bytes | None = None,
    foreign: bool = False,
) -> Options:
    """With `foreign`, a real Slurm runs the job and judges the options; only ours are checked."""
    found, operands = scanner_of(command).scan(argv, tolerant=foreign)
    gathered = _Gathered(foreign)
    fields = gathered.fields
    fields["command"] = command
    if asked := {option.field: True for option, _ in found if option and option.field in ("help", "version")}:
        fields |= asked
        return Options(**fields)
    if not foreign and ":" in (operands if command == "srun" else operands[:1]):
        raise UsageError(f"':' separates the parts of a job, but {HETEROGENEOUS}")
    if script is not None:
        gathered.add_flags(directives(script, foreign))
    jobid = _last_value(found, "jobid")
    in_other_job = jobid is not None and environ.get("SLURM_JOB_ID", jobid) != jobid
    for option, variable, text in _input_variables(command, environ):
        if not (in_other_job and option.field in _OF_THE_OUTER_JOB):
            gathered.add(option, text, variable)
    gathered.add_flags(found)
    if fields.get("label_format") is not None:
        fields["label"] = True
    if not foreign:
        _apply_host_file(gathered, environ)
        notice = _notice(gathered, environ, script)
        if not fields.get("quiet") and environ.get("STEPWIRE_QUIET_FLAGS", "0") in ("", "0"):
            fields["notice"] = notice
    return Options(
        **fields,
        argv=tuple(map(_encode, operands)),
        passthrough=tuple(
            _encode(word) for option, use in found if not (option and option.own) for word in use.words
        ),
        given=gathered.given,
        inherited=frozenset(gathered.inherited),
        exports=gathered.exports,
        container={
            "STEPWIRE_" + flag[2:].upper().replace("-", "_"): text
            for flag, text in gathered.container.items()
        },
    )


def _input_variables(command: str, environ: Mapping[str, str]) -> Iterator[tuple[Option, str, str]]:
    for option in options_of(command):
        for variable in option.variables:
            reader = {"SBATCH": "sbatch", "SALLOC": "salloc"}.get(variable.partition("_")[0], "srun")
            if (reader == command or option.field in _OF_THE_WATCHDOG) and (text := environ.get(variable)):
                for item in _json_list(variable, text) if option.repeatable else [text]:
                    yield option, variable, item


def _json_list(variable: str, text: str) -> list[str]:
    import json  # unlike msgspec's, it carries bytes that are not UTF-8

    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        items = None
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise UsageError(f'{variable} must be a JSON list of strings, like ["/tmp/logs/*.log"]')
    return items


def _apply_host_file(gathered: _Gathered, environ: Mapping[str, str]) -> None:
    path = environ.get("SLURM_HOSTFILE")
    if path and not gathered.fields.get("nodelist"):
        gathered.add(scanner_of("srun").long["nodefile"], path, "SLURM_HOSTFILE")
        gathered.fields["distribution"] = "arbitrary"


def _notice(gathered: _Gathered, environ: Mapping[str, str], script: bytes | None) -> str:
    fields = gathered.fields
    unenforced = list(gathered.unenforced)
    if "jobid" in fields:
        unenforced += [
            f"--{name}" for name in _ONLY_FOR_NEW_JOBS if name in fields.keys() - gathered.inherited
        ]
    elif "relative" in fields:
        unenforced.append("--relative")
    if script is not None and not fields.get("ignore_pbs") and has_other_directives(script):
        unenforced.append("#PBS and #BSUB lines")
    remarks = [f"accepted but not enforced: {', '.join(unenforced)}"] if unenforced else []
    if gathered.container:
        flags = ", ".join(gathered.container)
        if environ.get("STEPWIRE_CONTAINERS") == "host":
            remarks.append(f"running on the host, without {flags}")
        elif fields["command"] != "srun" or not environ.get("STEPWIRE_CONTAINER_COMMAND", "").strip():
            raise UsageError(
                f"{flags}: Stepwire starts no containers; set STEPWIRE_CONTAINERS=host to run on the host, "
                "or STEPWIRE_CONTAINER_COMMAND to a command that srun puts in front of each task"
            )
    return f"{'; '.join(remarks)} (STEPWIRE_QUIET_FLAGS=1 hides this)" if remarks else ""


def _last_value(found: Sequence[tuple[Option | None, Use]], field: str) -> str | None:
    return next((use.value for option, use in reversed(found) if option and option.field == field), None)


def split_sbatch_arguments(argv: Sequence[str]) -> tuple[bytes | None, bytes | None]:
    """The script's path and the value of --wrap. With neither, the script comes on stdin."""
    found, operands = scanner_of("sbatch").scan(argv, tolerant=True)
    wrap = _last_value(found, "wrap")
    return _encode(operands[0]) if operands else None, None if wrap is None else _encode(wrap)


def backend_flag(command: str, argv: Sequence[str]) -> str | None:
    return _last_value(scanner_of(command).scan(argv, tolerant=True)[0], "backend")
