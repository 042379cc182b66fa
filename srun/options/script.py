"""Batch scripts and their headers: #SBATCH lines, and #STEPWIRE lines for the options that only we know."""

import os
import re
from collections.abc import Iterator

from stepwire.schemas import limits
from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import quoted, unix_text
from stepwire.schemas.text import printable
from stepwire.srun.options.scanner import Use
from stepwire.srun.options.table import Option, scanner_of

HETEROGENEOUS = "heterogeneous jobs are not supported; submit the parts separately, or use --backend=slurm"
_MARK = b"#SBATCH"
_OWN_MARK = "#STEPWIRE"
_OWN = re.compile(rf"{_OWN_MARK}(?=\s|--|:\s*-|$)")
"""A queued wrapper has other lines that begin with the same word."""
_PIECE = r"""(?s)(\s+)|(#.*)|"((?:[^"\\]|\\.)*)"|'([^']*)'|\\(.?)|([^\s"'\\#]+)|(["'])"""


def clean_script(data: bytes, name: str) -> bytes:
    """The script as a Unix editor would have saved it."""
    subject = f"batch script {printable(name)}"
    script = unix_text(data, subject).lstrip() if len(data) <= limits.SCRIPT_BYTES else data
    if len(script) > limits.SCRIPT_BYTES:
        raise UsageError(
            f"{subject} is over {limits.SCRIPT_BYTES // limits.MIB} MiB; move its data to a file"
        )
    if not script:
        raise UsageError(f"{subject} is empty")
    if not script.startswith(b"#!"):
        raise UsageError(f"{subject} must start with #! and an interpreter, such as #!/bin/sh")
    if b"\r" in script.partition(b"\n")[0]:
        raise UsageError(f"{subject} has a carriage return in its first line; save it with Unix line ends")
    return script


def wrap_script(command: bytes) -> bytes:
    # The null command ends the header, so that nothing in `command` is read as a directive.
    return b"#!/bin/sh\n:\n" + command + b"\n"


def _header(script: bytes) -> Iterator[bytes]:
    """The lines before the first command."""
    for line in re.finditer(rb".*\n|.+", script):
        if line[0].lstrip()[:1] not in (b"", b"#"):
            return
        yield line[0]


def split_words(line: str) -> list[str]:
    """Words as Slurm reads them: with quotes, backslashes and # comments, but no variables."""
    words: list[list[str]] = [[]]
    for piece in re.finditer(_PIECE, line, re.ASCII):
        space, comment, double, single, escaped, plain, stray = piece.groups()
        if stray:
            raise UsageError(f"a {stray} is never closed in {quoted(line.strip())}")
        if space or comment:
            words.append([])
        elif double:
            words[-1].append(re.sub(r"\\(.)", r"\1", double))
        else:
            words[-1].append(single or escaped or plain or "")
    return ["".join(pieces) for pieces in words if pieces]


def _directive_words(line: bytes) -> list[str]:
    return split_words(os.fsdecode(line[len(_MARK) :].rstrip(b"\r\n")))


def _own_part(line: bytes) -> str:
    """What follows #STEPWIRE, at the start of a line or as the comment of an #SBATCH line."""
    text = os.fsdecode(line.rstrip(b"\r\n"))
    if line.startswith(_MARK):
        pieces = re.finditer(_PIECE, text[len(_MARK) :], re.ASCII)
        text = next((piece[2] for piece in pieces if piece[2]), "")
    return text[len(_OWN_MARK) :] if _OWN.match(text) else ""


def _slurms_directives(line: bytes, foreign: bool) -> list[tuple[Option | None, Use]]:
    found, operands = scanner_of("sbatch").scan(_directive_words(line), permute=True, tolerant=foreign)
    if operands and not foreign:
        if operands[0].lower() in ("hetjob", "packjob"):
            raise UsageError(HETEROGENEOUS)
        raise UsageError(f"{quoted(operands[0])} is not an option; quote values that have spaces")
    return found


def _own_directives(text: str) -> list[tuple[Option | None, Use]]:
    if text.startswith(":"):
        raise UsageError(f"write {_OWN_MARK} without a colon")
    found, operands = scanner_of("sbatch").scan(split_words(text), permute=True)
    if operands:
        raise UsageError(f"{quoted(operands[0])} is not an option; quote values that have spaces")
    for option, _ in found:
        if option and not option.own:
            raise UsageError(f"{option.flag} is Slurm's option: put it in an #SBATCH line")
    return found


def directives(script: bytes, foreign: bool) -> Iterator[tuple[Option | None, Use]]:
    for number, line in enumerate(_header(script), 1):
        try:
            found = _slurms_directives(line, foreign) if line.startswith(_MARK) else []
            found += _own_directives(_own_part(line))
            if any(option and option.field in ("wrap", "backend") for option, _ in found):
                raise UsageError("--wrap and --backend belong on the command line")
        except UsageError as error:
            raise type(error)(f"line {number} of the script: {error}") from None
        yield from found


def has_other_directives(script: bytes) -> bool:
    """Whether it has lines for other schedulers, which Slurm would read."""
    return any(line.startswith((b"#PBS", b"#BSUB")) for line in _header(script))


def header_of(script: bytes) -> bytes:
    return b"".join(_header(script))


def for_real_sbatch(script: bytes) -> bytes:
    """With our options moved from #SBATCH to #STEPWIRE. No line changes its number."""
    lines = list(_header(script))
    moved = (_with_own_moved(line) if line.startswith(_MARK) else line for line in lines)
    return b"".join(moved) + script[sum(map(len, lines)) :]


def _written(words: list[str]) -> list[str]:
    return [re.sub(r"""[\s"'\\#]""", r"\\\g<0>", word, flags=re.ASCII) or '""' for word in words]


def _with_own_moved(line: bytes) -> bytes:
    words = _directive_words(line)
    slurms: list[str] = []
    ours: list[str] = []
    while words:
        found, rest = scanner_of("sbatch").scan(words, tolerant=True)
        for option, use in found:
            (ours if option and option.own else slurms).extend(use.words)
        slurms += rest[:1]  # the value of a flag that only the real sbatch knows keeps its place
        words = rest[1:]
    if not ours:
        return line
    first = [_MARK.decode(), *_written(slurms)] if slurms else []
    return os.fsencode(" ".join([*first, _OWN_MARK, *_written(ours)]) + _own_part(line) + "\n")
