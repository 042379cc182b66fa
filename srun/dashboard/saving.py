"""Writing all that a pane can show to a file, as plain text."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from stepwire.schemas.text import size_text
from stepwire.srun.dashboard.escapes import plain
from stepwire.srun.dashboard.journal import FIRST
from stepwire.srun.dashboard.pane import LineFilter
from stepwire.srun.dashboard.steps import PaneScope, Steps


def save(
    steps: Steps, scope: PaneScope, line_filter: LineFilter, say: Callable[[str], None]
) -> Iterator[None]:
    name = re.sub(r"[^A-Za-z0-9._]+", "-", f"stepwire {steps.job.id} {steps.name(scope)}")[:120]
    try:
        with _new_file(name) as file:
            for line_run in steps.line_runs(
                scope, FIRST, backwards=False, stderr_only=line_filter.stderr_only
            ):
                if line_run.data is not None and (numbers := line_filter.lines(line_run)):
                    text = plain(line_run.data)
                    if line_filter.filter:
                        lines = text.split("\n")
                        text = "\n".join(lines[number] for number in numbers)
                    label = steps.label(scope, line_run.step, line_run.stream, line_run.worker)
                    label = (f"{label}: " if label else "") + ("stepwire: " if line_run.remark else "")
                    text = label + (text.replace("\n", "\n" + label) if label else text) + "\n"
                    file.write(text.encode(errors="surrogateescape"))
                yield
            size = file.tell()
        say(f"saved {size_text(size)} to {file.name}")
    except OSError as error:
        say(f"cannot save to {name}.log: {error.strerror}; `stepwire logs` can write elsewhere")


def _new_file(name: str) -> BinaryIO:
    """In the working folder, and never in place of another."""
    copies = itertools.count(2)
    path = f"{name}.log"
    while True:
        try:
            return open(path, "xb")
        except FileExistsError:
            path = f"{name}-{next(copies)}.log"
