"""Command lines of the commands that list and cancel jobs."""

import os
import pwd
import sys
from collections.abc import Sequence

from stepwire import __version__
from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import is_number, quoted
from stepwire.srun.command_help import SUMMARIES, examples_text
from stepwire.srun.options.scanner import Flag, Scanner

_CLUSTER = "stepwire"
CLUSTERS = Flag("clusters|cluster|M=NAMES", f"all, or {_CLUSTER}: a fabric is one cluster")


class Arguments:
    """What was given, by each flag's first name."""

    def __init__(self, values: dict[str, list[str]], operands: list[str]) -> None:
        self._values = values
        self.operands = operands

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def last(self, name: str) -> str:
        return self._values.get(name, [""])[-1]

    def items(self, name: str) -> list[str]:
        """The items of all the flag's comma-separated lists."""
        return [item for value in self._values.get(name, []) for item in value.split(",") if item]

    def users(self) -> list[str]:
        """The names of the users chosen by --user and --me."""
        users = self.items("user") + ([str(os.getuid())] if "me" in self else [])
        return users + [_user_name(int(user)) for user in users if is_number(user)]


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


class CommandLine:
    def __init__(self, usage: str, *flags: Flag, footer: str = "") -> None:
        self.usage = usage
        self._name = usage.split()[0]
        self.flags = (*flags, Flag("help|usage", "show this text"), Flag("version|V", "show the version"))
        self.footer = footer

    def parse(self, argv: Sequence[str]) -> Arguments:
        """Flags may follow operands."""
        found, operands = Scanner(self._name, self.flags).scan(argv, permute=True)
        values: dict[str, list[str]] = {}
        for flag, use in found:
            if flag:
                values.setdefault(flag.names[0], []).append(use.value or "")
        arguments = Arguments(values, operands)
        if (clusters := arguments.items("clusters")) and not {"all", "-1", _CLUSTER} & set(clusters):
            raise UsageError(
                f"there is no cluster {quoted(clusters[0])} here: give all, or use --backend slurm"
            )
        return arguments

    def answer(self, arguments: Arguments) -> bool:
        """Prints the help or the version, if asked to."""
        if "help" in arguments:
            from textwrap import fill

            lines = [flag.help_line() for flag in self.flags]
            footer = ["", *(fill(line, 100) for line in self.footer.split("\n"))] if self.footer else []
            head = [f"Usage: {self.usage}", "", f"{SUMMARIES[self._name]} Back end: local.", ""]
            write_lines([*head, "Options:", *lines, *footer, "", examples_text(self._name)])
        elif "version" in arguments:
            write_lines([f"stepwire {__version__}"])
        return "help" in arguments or "version" in arguments


def write_lines(lines: Sequence[str]) -> None:
    """Bytes that are not UTF-8 come out as they went in."""
    sys.stdout.flush()
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
