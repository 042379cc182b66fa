"""A job's Pythons print live, and notice nothing else."""

import ast
import os
import subprocess
import sys
import threading

import pytest

from stepwire.daemons.node import python_hook, worker_site
from stepwire.daemons.node.python_hook import hook_pythons, unhook_pythons

LOOK = """import os, sys
print(sys.path, os.environ.get("PYTHONPATH"))
print(getattr(sys.modules.get("sitecustomize"), "__file__", None))"""
UNFLUSHED = "import os; print('live'); os._exit(0)"


def task(folder, script, hooked=True, **variables):
    """What the shell script writes to the job's output."""
    argv = [b"/bin/bash", b"-c", script.encode()]
    given = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin", "CODE": UNFLUSHED, **variables}
    environment = {name.encode(): text.encode() for name, text in given.items()}
    with open(folder / "out", "wb") as out:
        if hooked:
            hook_pythons(argv, environment, (out.fileno(),))
        subprocess.run(argv, env=environment, cwd=folder, stdout=out, stderr=out)
    return (folder / "out").read_text()


@pytest.mark.parametrize(
    ("script", "seen"),
    [
        ('python -c "$CODE"', "live\n"),
        ('PYTHONPATH=src:$PYTHONPATH python -c "$CODE"', "live\n"),
        ("""python -c 'import os; os.system("python -c \\"$CODE\\"")'""", "live\n"),
        ('python -c "$CODE" | cat', ""),
        ('python -c "$CODE" >file; cat file', ""),
        ('python -c "$CODE" >&-', ""),
    ],
)
def test_only_the_jobs_own_output_is_live(tmp_path, script, seen):
    assert task(tmp_path, script) == seen


def test_an_empty_pythonunbuffered_opts_out(tmp_path):
    assert task(tmp_path, 'python -c "$CODE"; printenv PYTHONPATH', PYTHONUNBUFFERED="") == ""


@pytest.mark.parametrize("given", [{}, {"PYTHONPATH": "site"}])
@pytest.mark.parametrize(
    "line",
    [
        "true",
        "export PYTHONPATH=src",
        "export PYTHONPATH=src:$PYTHONPATH",
        'export PYTHONPATH="${PYTHONPATH:-}:src"',
        "export PYTHONPATH=src${PYTHONPATH:+:$PYTHONPATH}",
        'export PYTHONPATH="${PYTHONPATH:+${PYTHONPATH}:}src"',
        "export PYTHONPATH=${PYTHONPATH:-src}",
        '[ -z "$PYTHONPATH" ] && export PYTHONPATH=src',
        "echo $PYTHONPATH/train.py",
    ],
)
def test_a_python_finds_itself_as_without_us(tmp_path, line, given):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('the own one runs')")
    ours, plain = (task(tmp_path, f'{line}; python -c "$CODE"', each, CODE=LOOK, **given) for each in (1, 0))
    assert ours == plain and "site-packages" in plain


@pytest.mark.parametrize("line", [". ./settings", 'source "${HOME}/settings"', "true;bash outer.sh"])
def test_a_default_in_another_script_holds(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings").write_text("echo ${PYTHONPATH:-src}")
    (tmp_path / "outer.sh").write_text(". ~/settings")
    assert task(tmp_path, line, HOME=str(tmp_path)) == "src\n"


def test_a_sourced_file_that_extends_the_path_still_finds_the_current_folder(tmp_path):
    (tmp_path / "settings").write_text("export PYTHONPATH=src:$PYTHONPATH")
    (tmp_path / "model.py").write_text("print('found')")
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/train.py").write_text("import model")
    assert task(tmp_path, ". ./settings; python tools/train.py") == "found\n"


@pytest.mark.parametrize("given", [{}, {b"PYTHONPATH": b"a::b"}])
def test_what_a_job_starts_gets_the_users_own_variables(tmp_path, given):
    environment = dict(given)
    with open(tmp_path / "out", "wb") as out:
        hook_pythons([b"torchrun"], environment, (out.fileno(),), publisher=1)
    assert environment != given
    unhook_pythons(environment)
    assert environment == given


def test_an_old_python_can_read_the_sitecustomize():
    with open(f"{worker_site.__path__[0]}/sitecustomize.py") as file:
        tree = ast.parse(file.read(), feature_version=(3, 4))
    assert not any(isinstance(node, ast.FunctionDef) and node.returns for node in ast.walk(tree))


@pytest.fixture
def hanging(monkeypatch):
    """The paths under /hanging that were touched."""
    thawed, touched, isfile = threading.Event(), [], os.path.isfile

    def is_file(path):
        if os.fsencode(path).startswith(b"/hanging/"):
            touched.append(path)
            thawed.wait(60)
        return isfile(path)

    monkeypatch.setattr(os.path, "isfile", is_file)
    monkeypatch.setattr(python_hook, "_READ_SECONDS", 0.2)
    monkeypatch.setattr(python_hook, "_unanswered", set())
    yield touched
    thawed.set()


@pytest.mark.parametrize(
    "script", ["true || . /hanging/settings; printenv PYTHONPATH", "printenv 'PYTHON'PATH; : /hanging/a.sh"]
)
def test_a_mount_that_hangs_holds_no_task_up(tmp_path, hanging, script):
    assert task(tmp_path, script) == task(tmp_path, script) == "" and len(hanging) == 1


@pytest.mark.parametrize(
    "argv", [[b"python3", b"fit.py", b"/hanging/data"], [b"sh", b"-c", b"true\n # . /hanging/old.sh"]]
)
def test_data_and_comments_are_not_touched(tmp_path, hanging, argv):
    with open(tmp_path / "out", "wb") as out:
        hook_pythons(argv, environment := {}, (out.fileno(),))
    assert b"PYTHONPATH" in environment and not hanging
