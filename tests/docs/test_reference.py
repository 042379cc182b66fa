"""The reference says what the code does."""

import json
import re
from fnmatch import fnmatchcase
from typing import Literal, get_args, get_origin

import pytest
from msgspec import UNSET
from msgspec.structs import fields

from stepwire.srun.command_help import SUMMARIES
from stepwire.srun.variables import VARIABLES
from tests.docs import generate, json_shapes
from tests.docs.generate import is_object, is_union
from tests.support import REPO, Fabric

INTERNAL = """STEPWIRE_JOB_* STEPWIRE_BASH_ENV STEPWIRE_COMMANDS STEPWIRE_CONTROLLER_ADDRESS
STEPWIRE_INVITATION STEPWIRE_LIVE_OUTPUT STEPWIRE_PYTHONPATH STEPWIRE_RAY_SILENCED
STEPWIRE_SLURM_CONF STEPWIRE_STEPD STEPWIRE_WORKER_SOCKET""".split()
"""Besides those that begin with SLURM_STEPWIRE_."""

SCRIPT = r"""#!/bin/bash
srun -n2 --warn-silent 0.2 bash -c 'printf "epoch 1 step 1/9 loss=0.5\nepoch 1 step 2/9 loss=nan\n\377\n"
    [ "$SLURM_RESTART_COUNT" = 1 ] || sleep 600; exit $SLURM_PROCID'
"""


@pytest.mark.parametrize("name", ["commands.md", "variables.md", "json.md"])
def test_the_page_is_current(name):
    is_current = (generate.FOLDER / name).read_text() == generate.pages()[name]
    assert is_current, "run `python -m tests.docs.generate`"


def test_each_variable_of_the_source_is_described_or_internal():
    found = set()
    for folder in ("daemons", "fabric", "schemas", "srun", "stepwire"):
        for path in (REPO / folder).glob("*.py" if folder == "stepwire" else "**/*"):
            if path.is_file() and path.suffix != ".pyc" and path != REPO / "srun/variables.py":
                found.update(re.findall(r"\bSTEPWIRE_[A-Z][A-Z0-9_]*", path.read_text(errors="replace")))
    known = [*INTERNAL, *(name for group in VARIABLES.values() for name, _, _ in group)]
    unknown = {name for name in found if not any(fnmatchcase(name, each) for each in known)}
    assert not unknown, "add them to srun/variables.py, or to INTERNAL"
    assert not [each for each in known if not any(fnmatchcase(name, each) for name in found)], "they are gone"


def test_each_command_with_json_has_its_shape():
    commands = {name: generate.click_command(name) for name in SUMMARIES}
    with_json = {name for name, each in commands.items() if any("--json" in one.opts for one in each.params)}
    assert with_json == set(json_shapes.OUTPUTS)


def misfits(value, kind, where, seen):
    """Adds the keys that it meets to `seen`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_union(kind):
        objects = [each for each in arguments if is_object(each) and isinstance(value, dict)]
        nearest = min(objects or arguments, key=lambda each: len(misfits(value, each, where, set())))
        return misfits(value, nearest, where, seen)
    if is_object(kind) and isinstance(value, dict):
        keys = {field.encode_name: field for field in fields(kind)}
        seen.update((kind, key) for key in value)
        found = [f"{where} lacks {key}" for key in keys.keys() - value if keys[key].default is not UNSET]
        for key, each in value.items():
            expected = keys[key].type if key in keys else json_shapes.OTHER_KEYS.get(kind, "no such key")
            found += misfits(each, expected, f"{where}.{key}", seen)
        return found
    if (origin in (list, tuple) and isinstance(value, list)) or (origin is dict and isinstance(value, dict)):
        items, expected = (value.values(), arguments[1]) if origin is dict else (value, arguments[0])
        return [each for item in items for each in misfits(item, expected, f"{where}[]", seen)]
    fits = value in arguments if origin is Literal else kind in (type(value), type(value) is int and float)
    return [] if fits else [f"{where} is {value!r}; the page has: {kind}"]


def test_a_wrong_shape_is_noticed():
    step = {"id": "1.0", "name": "a", "state": "FAILED", "task_count": 1}
    assert misfits([step], list[json_shapes.Step | None], "", set()) == []
    for wrong in (step | {"more": 1}, step | {"task_count": "1"}, step | {"task_count": True}, {"id": "1"}):
        assert misfits([wrong], list[json_shapes.Step | None], "", set())


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """Real output of each command, about a job that runs, is requeued and fails; an array; and a file."""
    fabric, outputs = Fabric(tmp_path_factory.mktemp("json"), STEPWIRE_STEP_QUOTA="1M"), []

    def ask(command, *words):
        done = fabric.run(command, "--json", *words, check=False)
        assert done.stdout, done.stderr
        texts = [done.stdout] if command == "metrics" else done.stdout.splitlines()
        outputs.extend((command, json.loads(text)) for text in texts)

    try:
        (fabric.cwd / "job.sh").write_text(SCRIPT)
        job = fabric.out("sbatch", "--parsable", "-n2", "--notify", "cat >>hook", "job.sh").strip()
        ask("wait", job, "--grep", "nan", "--for", "line")
        ask("status")
        ask("why", job)
        ask("wait", job, "--for", "hang", "--hang-after", "1")
        fabric.run("scontrol", "requeue", job)
        ask("wait", job, "--for", "end")
        outputs.extend(("wait", json.loads(line)) for line in fabric.await_text("hook").split(b"\n")[:-1])
        array = fabric.out(
            "sbatch", "--parsable", "--array=0-1", "--wrap", "exit $SLURM_ARRAY_TASK_ID"
        ).strip()
        ask("wait", array, "--for", "end")
        fabric.run("srun", "-J", "flood", "-o", "none", "head", "-c", "4M", "/dev/urandom")
        ask("logs", "flood", "--grep", "no such line")
        ask("logs", job, "--attempt", "all")
        for command in ("why", "metrics", "usage"):
            ask(command, job)
        for command in ("why", "logs", "metrics"):
            ask(command, f"slurm-{job}.out")
        ask("diff", job, "flood")
        ask("jobs")
        ask("doctor", "--no-job")
    finally:
        fabric.close()
    return outputs


def test_real_output_has_the_shape_of_the_page(printed):
    seen = set()
    wrong = {
        each for name, value in printed for each in misfits(value, json_shapes.OUTPUTS[name][1], name, seen)
    }
    assert not wrong, "change tests/docs/json_shapes.py"
    assert {name for name, _ in printed} == set(json_shapes.OUTPUTS)
    bases = json_shapes.Diagnosis, json_shapes.Record, json_shapes.StreamRecord
    written = [
        each
        for each in vars(json_shapes).values()
        if is_object(each) and each.__module__ == json_shapes.__name__ and each not in bases
    ]
    unseen = {(each, field.encode_name) for each in written for field in fields(each)} - seen
    assert not unseen, "no output had these keys"
