"""What is read of a run: secrets, repositories and Pythons."""

import os
import subprocess
import sys

import pytest

from stepwire.daemons.host.secrets import fingerprints, with_marks
from stepwire.daemons.recording import pythons, repository
from stepwire.daemons.recording.concealing import Concealer
from stepwire.daemons.recording.repository import Git, Unknown, find_root, read_head
from stepwire.daemons.recording.variables import telling_variables
from stepwire.schemas.runs import MARK, Invocation


def recorded(environment):
    marked = with_marks(Invocation(environment=environment)).environment
    return telling_variables(marked, Concealer([fingerprints(environment)]))


@pytest.mark.parametrize(
    "name, value",
    [
        ("HF_TOKEN", "{}"),
        ("DB_PASS", "{}"),
        ("MY_SECRET_THING", "{}"),
        ("KEY_OPENAI", "{}"),
        ("SEARCH_API_KEYS", "{},second"),
        ("https_proxy", "http://ada:{}@proxy:3128"),
        ("EXTRA", "--lr 1 --api-key {}"),
        ("ODD_NAME", "{}0123456789abcdef0123"),
    ],
)
def test_a_secret_variable_leaves_only_a_mark(name, value):
    first, again, second = (
        recorded({name.encode(): value.format(each).encode()})[name]
        for each in ("tiger1lily", "tiger1lily", "tiger2lily")
    )
    assert first == again != second and "tiger" not in first and len(MARK.findall(first)) == 1


def test_marks_are_the_same_however_often_they_are_made():
    """On Slurm srun makes them, and on local nodes the recorder."""
    given = {b"HF_TOKEN": b"tiger1lily-and-more", b"URL": b"x://a:tiger1lily-and-more@b", b"DB_PASS": b"abc"}
    assert recorded(given) == recorded(with_marks(Invocation(environment=given)).environment)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (
            b"curl https://ping.example.org/5f3c9a1e-7b2d-4c8e-9a6f-0d1e2f3a4b5c/fail",
            "curl https://ping.example.org/#/fail",
        ),
        (b"wget 'https://example.org/data.tar?s=x7Qp&e=9' -q", "wget 'https://example.org/data.tar?#' -q"),
        (b"login 5f3c9a1e-7b2d-4c8e-9a6f-0d1e2f3a4b5c", "login #"),
        (b"https://example.org/whl/cu124", "https://example.org/whl/cu124"),
    ],
)
def test_addresses_and_ids_that_give_access_are_concealed(text, kept):
    assert MARK.sub("#", Concealer([])(text)) == kept


def test_a_scripts_secret_is_concealed_where_it_comes_again_and_past_the_limit():
    conceal = Concealer([], b"DB_PASSWORD=tiger1lily\n")
    assert MARK.sub("#", conceal(b"fit tiger1lily '*'")) == "fit # '*'"
    assert "tig" not in conceal(b"12345 tiger1lily", 9)
    assert conceal(b"a" * 20, 9) != conceal(b"a" * 21, 9)
    assert MARK.fullmatch(conceal.option(b"--registry-password", b"swordfish"))


def test_sessions_and_devices_are_left_out():
    session = b"SSH_TTY TMUX_PANE SLURM_JOB_ID MASTER_PORT TMPDIR _ModuleTable001_ STEPWIRE_HOME".split()
    given = dict.fromkeys([*session, b"SLURM_NTASKS", b"MAX_TOKENS"], b"4") | {
        b"CUDA_VISIBLE_DEVICES": b"0,1"
    }
    assert recorded(given).keys() == {"SLURM_NTASKS", "MAX_TOKENS", "CUDA_VISIBLE_DEVICES"}
    assert recorded(given) == recorded(given | {b"CUDA_VISIBLE_DEVICES": b"6,7"})
    assert recorded(given) != recorded(given | {b"CUDA_VISIBLE_DEVICES": b"6"})


def git(folder, *words):
    command = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.org", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def repo(tmp_path):
    (folder := tmp_path / "repo").mkdir()
    git(folder, "init", "-q", "-b", "main")
    for name in ("touched.py", "edited.py", "gone.py", "staged.py", "racy.py"):
        (folder / name).write_text("1")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "x")
    return folder


def test_git_is_asked_without_a_write_and_without_the_repositorys_programs(repo):
    (repo / "staged.py").write_text("2")
    git(repo, "add", "staged.py")
    os.utime(repo / "touched.py", (1, 1))
    (repo / "edited.py").write_text("2")
    (repo / "gone.py").unlink()
    for name in ("new.py", "slurm-1.out"):
        (repo / name).write_text("1")
    os.mkfifo(repo / "pipe.py")
    (repo / ".git/info/attributes").write_text("* filter=lfs\n")
    for key in ("core.fsmonitor", "filter.lfs.clean"):
        git(repo, "config", key, f"touch {repo}/ran; cat")
    git(repo, "config", "filter.lfs.required", "true")
    os.utime(repo / ".git/index", (2, 2))  # so that git distrusts each entry

    def files():
        return {path: path.stat().st_mtime_ns for path in repo.rglob("*")}

    before = files()
    commit, dirty = Git(bytes(repo), {}).look()
    assert files() == before and commit == git(repo, "rev-parse", "HEAD")
    assert dirty.keys() == {"edited.py", "gone.py", "staged.py", "new.py"} and dirty["gone.py"] == ""


def test_the_commit_is_read_without_git(repo, tmp_path):
    git(repo, "worktree", "add", "-q", "-b", "side", tmp_path / "tree")
    git(tmp_path / "tree", "commit", "-qm", "y", "--allow-empty")
    for step in (["status"], ["pack-refs", "--all"], ["checkout", "--detach"]):
        for folder in (repo, tmp_path / "tree"):
            git(folder, *step)
            head = read_head(find_root(bytes(folder / "deep/inside")))
            assert (head.commit, head.branch) == (
                git(folder, "rev-parse", "HEAD"),
                git(folder, "branch", "--show-current"),
            )


def test_a_huge_or_hanging_repository_is_given_up(repo, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Unknown, match="over 4 files"):
        patch.setattr(repository, "_MOST_TRACKED", 4)
        Git(bytes(repo), {}).look()
    (repo / ".git/config").unlink()
    os.mkfifo(repo / ".git/config")
    monkeypatch.setattr(repository, "_SECONDS", 0.2)
    with pytest.raises(Unknown, match="git took over"):
        Git(bytes(repo), {}).look()


@pytest.mark.parametrize(
    "command, is_found",
    [
        ("v/bin/python fit.py", True),
        ("env A=1 v/bin/python3 fit.py", True),
        ("bash venv.sh", True),
        ("./venv.sh", True),
        ("v/bin/torchrun fit.py", True),
        ("bash conda.sh", False),
        ("hostname", False),
    ],
)
def test_a_command_leads_to_its_python(tmp_path, command, is_found):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "v"], check=True)
    (next(tmp_path.glob("v/lib/*/site-packages")) / "Flash_Attn-2.5.8.dist-info").mkdir()
    (tmp_path / "venv.sh").write_text("#!/bin/bash\nsource v/bin/activate\npython fit.py\n")
    (tmp_path / "conda.sh").write_text("conda activate x\npython3 fit.py\n")
    (tmp_path / "v/bin/torchrun").write_text(f"#!{tmp_path}/v/bin/python\n")
    words, environment = tuple(command.encode().split()), {b"PATH": b"/usr/bin:/bin"}
    found = pythons.python_named_by(Invocation(argv=words, environment=environment, cwd=bytes(tmp_path)), b"")
    expected = sys.version.split()[0], {"flash-attn": "2.5.8"}
    assert (found and (found.version, found.packages)) == (expected if is_found else None)
