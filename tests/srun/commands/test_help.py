import shlex
import subprocess
import sys
from importlib import import_module

import click
import pytest

from stepwire.srun.command_help import EXAMPLES, SUMMARIES
from stepwire.srun.command_names import SLURM_COMMANDS
from stepwire.srun.commands.cli import cli
from stepwire.srun.dispatch import dispatch
from stepwire.srun.options.parse import parse_command_line
from stepwire.srun.options.table import ALL
from tests.support import REPO


def test_the_overview_has_every_command_and_loads_none():
    program = """import sys
from stepwire.srun.dispatch import dispatch
dispatch(None, ["--help"])
print([name for name in sys.modules if name.startswith(("zmq", "rich", "stepwire.srun.backends"))])"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert lines[-1] == "[]"
    modules = (REPO / "srun/commands").glob("*.py")
    own = {path.stem for path in modules if f"\ndef {path.stem}(" in path.read_text()} - {"cli"}
    assert own | {"up", "down", *SLURM_COMMANDS} == set(SUMMARIES)
    assert all(any(line.split(None, 1) == [*entry] for line in lines) for entry in SUMMARIES.items())


@pytest.mark.parametrize("name", [*SUMMARIES, "key viewer", "key node", "key list", "key revoke"])
def test_each_help_ends_with_examples_that_the_command_takes(name, capfd, monkeypatch):
    monkeypatch.setenv("STEPWIRE_BACKEND", "local")
    words = [*name.split(), "--help"]
    assert (dispatch(name, words[1:]) if name in SLURM_COMMANDS else dispatch(None, words)) == 0
    assert capfd.readouterr().out.rstrip().endswith(EXAMPLES[name][-1])
    for example in EXAMPLES[name]:
        called = example.partition(f"stepwire {name}")[2].partition(")")[0].partition("|")[0]
        argv = shlex.split(called)
        if name in ALL:
            parse_command_line(name, argv, {})
        elif name in SLURM_COMMANDS and name != "sattach":
            import_module(f"stepwire.srun.commands.slurm_names.{name}").COMMAND_LINE.parse(argv)
        else:
            command = cli
            for word in name.split():
                command = command.get_command(click.Context(command), word)
            command.make_context(name, argv)
