"""--multi-prog files: on each line, some ranks and their command."""

import os
import re

from stepwire.schemas import limits
from stepwire.schemas.errors import UsageError
from stepwire.schemas.parsing import unix_text
from stepwire.schemas.ranks import format_ranks, parse_ranks
from stepwire.srun.options.script import split_words


def task_commands(
    data: bytes, ntasks: int | None, extra: tuple[bytes, ...] = ()
) -> dict[int, tuple[bytes, ...]]:
    """The command of each task, followed by `extra`. Without `ntasks`, the highest rank sets the count.

    `*` stands for all ranks not named before. %t is the rank and %o its offset among the line's ranks.
    """
    commands: dict[int, tuple[bytes, ...]] = {}
    size = 0
    text = unix_text(data, "the --multi-prog file").replace(b"\\\n", b"")
    for number, line in enumerate(text.split(b"\n"), 1):
        try:
            words = split_words(os.fsdecode(line))
            if not words:
                continue
            if len(words) == 1:
                raise UsageError("expected ranks and then a command")
            everyone = range(ntasks or max(commands, default=0) + 1) if words[0] == "*" else None
            for offset, rank in enumerate(everyone or parse_ranks(words[0])):
                if rank in commands and not everyone:
                    raise UsageError(f"task {rank} already has a command")
                if rank not in commands:
                    commands[rank] = (*(_fill(word, rank, offset) for word in words[1:]), *extra)
                    size += sum(len(word) + 1 for word in commands[rank])
                if size > limits.COMMAND_BYTES:
                    raise UsageError(f"the commands add up to over {limits.COMMAND_BYTES // limits.MIB} MiB")
            if everyone:
                break
        except UsageError as error:
            raise UsageError(f"line {number} of the --multi-prog file: {error}") from None
    tasks = range(ntasks or max(commands, default=0) + 1)
    if missing := [task for task in tasks if task not in commands]:
        raise UsageError(
            f"the --multi-prog file has no command for task {format_ranks(missing[:99])}; add a line"
        )
    return {task: commands[task] for task in tasks}


def _fill(word: str, rank: int, offset: int) -> bytes:
    return os.fsencode(re.sub("%[to]", lambda match: str(rank if match[0] == "%t" else offset), word))
