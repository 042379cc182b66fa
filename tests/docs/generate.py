"""Writes docs/reference/ from the code: python -m tests.docs.generate"""

import ast
import inspect
import re
from itertools import pairwise
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import click
from msgspec import UNSET, Struct
from msgspec.structs import fields

from stepwire.srun.command_help import EXAMPLES, GROUPS, SUMMARIES
from stepwire.srun.command_names import SLURM_COMMANDS
from stepwire.srun.commands.cli import cli
from stepwire.srun.commands.slurm_names import sacct, scancel, scontrol, sinfo, squeue
from stepwire.srun.options.help import USAGE, local_lists
from stepwire.srun.options.table import ALL, options_of
from stepwire.srun.variables import VARIABLES
from tests.docs.json_shapes import DESCRIBED_BY, OUTPUTS
from tests.support import REPO

FOLDER = REPO / "docs/reference"
_MARK = "<!-- Made by `python -m tests.docs.generate`. Change the code, not this page. -->"
_LISTINGS = {each.__name__.rpartition(".")[2]: each for each in (sacct, scancel, scontrol, sinfo, squeue)}
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def _text(plain):
    """Help is plain text, but for what it has in backticks."""
    parts = " ".join(plain.split()).split("`")
    parts[::2] = [re.sub(r"[*<\[]|(?<!\w)_", r"\\\g<0>", part) for part in parts[::2]]
    return "`".join(parts)


def _table(header, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    rows = list(rows)
    used = [index for index in range(len(header)) if any(row[index] for row in rows)]
    lines = [line(row[index] for index in used) for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(used) + "|", *lines[1:]]) if rows else ""


def _code(text, language="text"):
    return f"```{language}\n{text}\n```"


def _ticked(words):
    return ", ".join(f"`{word}`" for word in words)


def _page(title, *blocks):
    return "\n\n".join(filter(None, [f"# {title}", _MARK, *blocks])) + "\n"


def _paragraphs(help):
    for paragraph in inspect.cleandoc(help).split("\n\n"):
        yield _code(paragraph[2:]) if paragraph.startswith("\b\n") else _text(paragraph)


def click_command(name):
    command = cli
    for word in name.split():
        command = command.get_command(click.Context(command), word)
    return command


def _click_blocks(name):
    command = click_command(name)
    context = click.Context(command)
    yield _code(" ".join(["stepwire", name, *command.collect_usage_pieces(context)]))
    yield from _paragraphs(command.help)
    yield _table(
        ("Option", "Meaning", "Variable"),
        (
            (_click_spelling(each), _click_meaning(each), _ticked([each.envvar] if each.envvar else []))
            for each in command.params
            if isinstance(each, click.Option) and not each.hidden
        ),
    )


def _click_spelling(option):
    """Without click's own help record, which differs between its releases."""
    choices = "|".join(getattr(option.type, "choices", ()))
    kinds = {"integer range": "N", "integer": "N", "float range": "NUMBER", "float": "NUMBER"}
    value = "" if option.is_flag else option.metavar or choices or kinds.get(option.type.name, "TEXT")
    return f"`{' '.join(filter(None, [', '.join(option.opts + option.secondary_opts), value]))}`"


def _click_meaning(option):
    default = f"Default: {option.default}." if option.show_default else ""
    return _text(" ".join([option.help or "", default, "Required." * option.required]))


def _flag_table(flags, command=None):
    def variables(flag):
        return _ticked(input_variables(flag, command)) if command else ""

    def spelling(flag):
        names = sorted(flag.names, key=lambda name: len(name) > 1)
        return f"`{', '.join('-' * min(2, len(name)) + name for name in names)}{flag.placeholder}`"

    rows = ((spelling(flag), _text(flag.help), variables(flag)) for flag in flags)
    return _table(("Option", "Meaning", "Variable"), rows)


def input_variables(option, command):
    """Ours reach the steps of a batch job, too."""
    readers = {"SBATCH": "sbatch", "SALLOC": "salloc", "STEPWIRE": command}
    return [name for name in option.variables if readers.get(name.partition("_")[0], "srun") == command]


def _launcher_blocks(name):
    usage, _, about = USAGE[name].partition("\n\n")
    options = options_of(name)
    yield from (_code(f"stepwire {usage}"), about, "Stepwire's own options, on either back end:")
    yield _flag_table((each for each in options if each.own), name)
    yield f"On Slurm, every other option is that of your site's `{name}`. The local back end has these:"
    yield _flag_table(
        (each for each in options if not each.own and each.treatment in ("act", "export")), name
    )
    for title, flags in local_lists(name).items():
        yield f"{title}: {_ticked(flags)}."


def _listing_blocks(name):
    line = _LISTINGS[name].COMMAND_LINE
    yield _code("\n".join(f"stepwire {usage.strip()}" for usage in line.usage.splitlines()))
    yield f"{SUMMARIES[name]} On Slurm this runs Slurm's own `{name}`. The local back end has these options:"
    yield _flag_table(line.flags)
    yield from map(_text, line.footer.split("\n\n"))


def _command_blocks(name, level="###"):
    yield f"{level} {name}"
    is_click = name not in SLURM_COMMANDS or name == "sattach"
    yield from (_click_blocks if is_click else _launcher_blocks if name in ALL else _listing_blocks)(name)
    yield _code("\n".join(EXAMPLES[name]), "sh")
    for word in getattr(click_command(name), "commands", ()):
        yield from _command_blocks(f"{name} {word}", "####")


def commands_page():
    overview = _table(
        ("To", "Use"),
        ((title, ", ".join(f"[`{name}`](#{name})" for name in group)) for title, group in GROUPS.items()),
    )
    blocks = []
    for title, group in GROUPS.items():
        blocks += [f"## {title}", *(block for name in group for block in _command_blocks(name))]
    return _page(
        "Commands",
        "Each takes `--help`, and `stepwire --version` prints the version. The back end is `slurm` where "
        "there is a Slurm, and otherwise `local`, with nodes of Stepwire's own. "
        "See also [variables](variables.md) and [JSON](json.md).",
        overview,
        *blocks,
    )


def variables_page():
    blocks = []
    for title, variables in VARIABLES.items():
        rows = ((f"`{name}`", default, meaning) for name, default, meaning in variables)
        blocks += [f"## {title}", _table(("Variable", "Default", "Meaning"), rows)]
    return _page(
        "Variables",
        "None has to be set. An option wins over its variable. [Commands](commands.md) has the options, and "
        "the variables of Slurm's that stand for them. Any other `STEPWIRE_*` variable in a job "
        "is Stepwire's own, and may change.",
        *blocks,
    )


def is_union(kind):
    return get_origin(kind) in (Union, UnionType)


def is_object(kind):
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Struct)


def _type_text(kind, objects):
    """Adds the kinds of object that it meets."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_object(kind):
        assert objects.setdefault(kind.__name__, kind) is kind, f"two objects are called {kind.__name__}"
        return f"[{kind.__name__}](#{kind.__name__.lower()})"
    if is_union(kind):
        return " or ".join(_type_text(each, objects) for each in arguments)
    if origin is Literal:
        return " or ".join(f'`"{each}"`' for each in arguments)
    if origin in (list, tuple):
        return f"list of {_type_text(arguments[0], objects)}"
    if origin is dict:
        return f"object with values of {_type_text(arguments[1], objects)}"
    return _SCALARS[kind]


def _key_notes(shape):
    """The string below a field."""
    notes = {}
    for each in DESCRIBED_BY.get(shape, shape).__mro__[::-1]:
        if is_object(each) and each is not Struct:
            (definition,) = ast.parse(inspect.getsource(each)).body
            for field, below in pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    notes[field.target.id] = below.value.value
    return notes


def _object_blocks(shape, objects):
    notes = _key_notes(shape)
    yield f"### {shape.__name__}"
    yield _text(shape.__doc__ or "")
    yield _table(
        ("Key", "Type", "Meaning"),
        [
            (
                f"`{field.encode_name}`",
                _type_text(field.type, objects) + "; may be absent" * (field.default is UNSET),
                _text(notes.get(field.name, "")),
            )
            for field in sorted(fields(shape), key=lambda field: field.name != "type")
        ],
    )


def json_page():
    objects, blocks, described = {}, [], 0
    for command, (form, kind) in OUTPUTS.items():
        blocks += [f"## `{command} --json`", f"{form}: {_type_text(kind, objects)}."]
        while described < len(objects):
            blocks += _object_blocks([*objects.values()][described], objects)
            described += 1
    return _page(
        "JSON",
        "What each command prints with `--json`, and what a `--notify` command gets: the [Event](#event). "
        "A key is always there, unless it says that it may be absent. A later release may add keys.",
        *blocks,
    )


def pages():
    return {"commands.md": commands_page(), "variables.md": variables_page(), "json.md": json_page()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in pages().items():
        (FOLDER / name).write_text(text)
