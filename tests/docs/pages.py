"""Runs the commands of a page, and compares what they print with what the page shows.

    python -m tests.docs.pages [--record] PAGE...

Commands are the `$` lines of `console` blocks. Those of one page run in one shell, in a copy of
examples/tutorial, with the `stepwire` and the Slurm of the caller. `--record` rewrites the output in the
page. Where that ends in a line of `...`, it keeps its length.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
TUTORIAL = DOCS.parent / "examples/tutorial"
_BLOCK = re.compile(r"(?ms)^```console\n(.*?)^```$")
_COMMAND = re.compile(r"(?m)^\$ (.*\n)((?:(?!\$ ).*\n)*)")
_MARK = "\0\n"
_FIGURE = re.compile(r"(\d[\d.,:]*[smh]?)+( ?[KMG]?i?B\b)?")
_WAITING = re.compile(r"stepwire: (waiting for job|job \d+ is queued)")
_COMPLAINT = re.compile(r"(?m)^\S+: error: |^bash: ")


def commands_of(text):
    """Each with the output that is shown."""
    return [each.groups() for block in _BLOCK.findall(text) for each in _COMMAND.finditer(block)]


def _form(line):
    return " ".join(_FIGURE.sub("0", line).split())


def faults(shown, printed):
    """Figures vary, and so does evidence. The first line and whose fault it is must be as shown."""
    lines = [each for each in shown.splitlines() if not _WAITING.match(each)]
    forms = set(map(_form, printed.splitlines()))
    firm = lines[:1] + [each for each in lines if each.lstrip().startswith("fault:")]
    found = [f"lacks {each!r}" for each in firm if _form(each) not in forms]
    if _COMPLAINT.search(printed) and not _COMPLAINT.search(shown):
        found.append("complains")
    return found


def run(page):
    script = "".join(f"{command}printf '\\0\\n'\n" for command, _ in commands_of(page.read_text()))
    with tempfile.TemporaryDirectory(dir=Path.home(), ignore_cleanup_errors=True) as folder:
        shutil.copytree(TUTORIAL, folder, dirs_exist_ok=True)
        env = os.environ | {"STEPWIRE_HOME": f"{folder}/state", "COLUMNS": "100", "LINES": "24"}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        output = subprocess.run(["bash", "-c", script], cwd=folder, env=env, timeout=300, **options).stdout
    text = output.decode().replace(f"{folder}/state", "~/.local/state/stepwire").replace(folder, "~/tutorial")
    return text.split(_MARK)[:-1]


def check(page, outputs):
    return [
        f"{page.name}: `{command.strip()}` {fault}. It printed:\n{printed}"
        for (command, shown), printed in zip(commands_of(page.read_text()), outputs, strict=True)
        for fault in faults(shown, printed)
    ]


def check_one(page, printed):
    """For a page of one command, which a test has run in a setting of its own."""
    assert not (found := check(DOCS / page, [printed])), found


def record(page, outputs):
    left = iter(outputs)

    def renewed(command):
        lines, shown = next(left).splitlines(), command[2].splitlines()
        if shown[-1:] == ["..."] and len(lines) >= len(shown):
            lines = [*lines[: len(shown) - 1], "..."]
        return f"$ {command[1]}" + "".join(f"{line.rstrip()}\n" for line in lines)

    page.write_text(
        _BLOCK.sub(lambda block: f"```console\n{_COMMAND.sub(renewed, block[1])}```", page.read_text())
    )


if __name__ == "__main__":
    pages = [Path(each) for each in sys.argv[1:] if each != "--record"]
    with ThreadPoolExecutor(3) as pool:
        results = list(zip(pages, pool.map(run, pages), strict=True))
    for page, outputs in results if "--record" in sys.argv else ():
        record(page, outputs)
    sys.exit("\n".join(fault for page, outputs in results for fault in check(page, outputs)) or None)
