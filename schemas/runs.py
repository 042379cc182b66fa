"""What a run was, as `stepwire diff` compares it. Only its owner reads it: viewers never get it."""

import re

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from stepwire.schemas.ids import StepKey
from stepwire.schemas.wire import FileFormat

FIRST_STEPS = 8
"""These are always recorded. Later ones are if they last or fail."""
RUN_FILE = r"run\.(?:batch|[0-9]{1,10})@([0-9]{1,10})"
MARK = re.compile("[\U000f0000-\U000fffff]")
_FIRST_MARK = 0xF0000


def mark_of(secret: bytes) -> str:
    """One private character that stands for a secret. Its 16 bits show a change, and confirm no guess."""
    return chr(_FIRST_MARK + (xxh3_64_intdigest(secret) & 0xFFFF))


def run_file(first: StepKey) -> str:
    """In the job's folder. Each of a job's collectors has its own, named after its first step."""
    return f"run.{first.step_name}@{first.attempt}"


class Part(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pass


class Invocation(Part, frozen=True, kw_only=True):
    """How a step was asked for. It may still hold secrets."""

    options: dict[bytes, bytes] = {}
    argv: tuple[bytes, ...] = ()
    environment: dict[bytes, bytes] = {}
    cwd: bytes = b""
    script: bytes = b""
    script_path: bytes = b""
    """Where the script can be read, if it is not given."""


class Python(Part, frozen=True, kw_only=True):
    path: str
    version: str = ""
    packages: dict[str, str] = {}
    seen: bool = False
    """It was found among the step's processes. Otherwise the command leads to it."""
    variables: dict[str, str] = {}
    """Those in which the process that was seen differs from the step."""


class Checkout(Part, frozen=True, kw_only=True):
    root: str
    commit: str = ""
    branch: str = ""
    dirty: dict[str, str] | None = None
    """A mark of each file's content, which is empty for one that is deleted. None is not known."""
    unknown_because: str = ""


class StepRun(Part, frozen=True, kw_only=True):
    """Marks stand in the place of its secrets."""

    step: int
    name: str
    command: str = ""
    options: dict[str, str] = {}
    variables: dict[str, str] = {}
    folder: str = ""
    script: str = ""
    files: dict[str, str] = {}
    """Marks of the programs and settings that the command or the script names."""
    checkout: Checkout | None = None
    python: Python | None = None


RUN_FORMAT: FileFormat[bytes] = FileFormat("run", 1, bytes)
"""A list of StepRun, packed with zstd."""
