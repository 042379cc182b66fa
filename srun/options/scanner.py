"""Splits a command line into flags and operands by the rules of getopt_long."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from stepwire.schemas.errors import UnknownOption
from stepwire.schemas.parsing import quoted


class Flag:
    def __init__(self, spelling: str, help: str = "", own: bool = False) -> None:
        """`spelling` is NAMES, NAMES=VALUE or NAMES[=VALUE], with | between the names."""
        head, equals, _ = spelling.partition("=")
        names = head.removesuffix("[")
        self.names = names.split("|")
        """Long names, without dashes, and one-letter short names."""
        self.flag = f"--{self.names[0]}"
        self.takes = "optional" if head != names else "value" if equals else "nothing"
        """An optional value must be attached: --name=VALUE or -xVALUE."""
        self.own = own
        """Not one of Slurm's: it gives way where an abbreviation would otherwise be ambiguous."""
        self.placeholder = spelling.removeprefix(names)
        self.help = help

    def help_line(self) -> str:
        short = next((f"-{name}, " for name in self.names if len(name) == 1), "    ")
        return f"  {short + self.flag + self.placeholder:<32} {self.help}"


FlagT = TypeVar("FlagT", bound=Flag)


class Use(NamedTuple):
    """One appearance of a flag."""

    value: str | None
    words: tuple[str, ...]


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(name[:100], list(known), 1)
    return f" (did you mean {prefix}{nearest[0]}?)" if nearest else ""


class Scanner(Generic[FlagT]):
    def __init__(
        self,
        command: str,
        flags: Iterable[FlagT],
        takes_next_word: Callable[[str], bool] = lambda word: False,
        has_parts: bool = False,
    ) -> None:
        """`takes_next_word` is asked about what a tolerant scan cannot read.

        With `has_parts`, such a scan goes on after a colon, as between the parts of a heterogeneous job.
        """
        self._has_parts = has_parts
        self._takes_next_word = takes_next_word
        self._command = command
        named = [(name, flag) for flag in flags for name in flag.names]
        self.long = {name: flag for name, flag in named if len(name) > 1}
        self._short = {name: flag for name, flag in named if len(name) == 1}

    def scan(
        self, argv: Sequence[str], *, permute: bool = False, tolerant: bool = False
    ) -> tuple[list[tuple[FlagT | None, Use]], list[str]]:
        """The flags and the operands. The first operand ends the flags, unless `permute`.

        With `tolerant` nothing raises: what cannot be read is reported with None for its flag.
        """
        found: list[tuple[FlagT | None, Use]] = []
        operands: list[str] = []
        words = iter(argv)
        for word in words:
            if word == "--":
                break
            if word == ":" and tolerant and self._has_parts:
                found.append((None, Use(None, (word,))))
                continue
            if word == "-" or not word.startswith("-"):
                operands.append(word)
                if not permute:
                    break
                continue
            try:
                found += [self._read_long(word, words)] if word[1] == "-" else self._read_bundle(word, words)
            except UnknownOption:
                if not tolerant:
                    raise
                value = islice(words, int(self._takes_next_word(word)))
                found.append((None, Use(None, (word, *value))))
        return found, [*operands, *words]

    def _read_long(self, word: str, following: Iterator[str]) -> tuple[FlagT, Use]:
        name, equals, value = word[2:].partition("=")
        flag = self.long.get(name) or self._complete(name)
        if equals and flag.takes == "nothing":
            raise self._error(f"option {flag.flag} takes no value")
        if equals or flag.takes != "value":
            return flag, Use(value if equals else None, (word,))
        return flag, self._with_next(word, following)

    def _read_bundle(self, word: str, following: Iterator[str]) -> list[tuple[FlagT, Use]]:
        found = []
        for position, letter in enumerate(word[1:], 2):
            flag = self._short.get(letter)
            if flag is None:
                raise self._error(f"unrecognized option {quoted('-' + letter)}")
            if flag.takes == "nothing":
                found.append((flag, Use(None, (f"-{letter}",))))
                continue
            rest = word[position:]
            if rest or flag.takes == "optional":
                return [*found, (flag, Use(rest or None, (f"-{letter}{rest}",)))]
            return [*found, (flag, self._with_next(f"-{letter}", following))]
        return found

    def _with_next(self, word: str, following: Iterator[str]) -> Use:
        value = next(following, None)
        if value is None:
            raise self._error(f"option {word} needs a value")
        return Use(value, (word, value))

    def _complete(self, prefix: str) -> FlagT:
        matches = {
            flag.names[0]: flag for name, flag in self.long.items() if prefix and name.startswith(prefix)
        }
        flags = [flag for flag in matches.values() if not flag.own] or list(matches.values())
        if len(flags) == 1:
            return flags[0]
        if flags:
            raise self._error(f"option --{prefix} is ambiguous: it could be --{', --'.join(matches)}")
        raise self._error(f"unrecognized option {quoted('--' + prefix)}{suggestion(prefix, self.long, '--')}")

    def _error(self, cause: str) -> UnknownOption:
        return UnknownOption(f"{cause}; see `{self._command} --help`")
