"""Where a job goes when there is a Slurm. Its commands are stand-ins that record their calls and fail."""

import os

import pytest

from stepwire.daemons.host.home import Home
from stepwire.daemons.slurm.records import record_submission
from stepwire.schemas.jobs import Job, Share
from stepwire.schemas.stored import StoredJob
from stepwire.srun import site as slurm_site
from stepwire.srun.backends import choice
from stepwire.srun.options.parse import backend_flag, parse_command_line, split_sbatch_arguments
from stepwire.srun.options.script import for_real_sbatch
from tests.support import need

HELP = """Usage: srun [OPTIONS(0)... [executable(0) [args(0)...]]]
  -Y, --yield=when            newer than our table
Options provided by plugins:
      --site-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH
                              the image to use, as with
                              --site-switch=on
      --site-switch           Takes nothing
      --site-level[=N]        takes a value only if attached
"""


@pytest.fixture
def site(fabric):
    folder = fabric.cwd / "slurm"
    folder.mkdir()
    (folder / "slurm.conf").touch()
    (folder / "help").write_text(HELP)
    for name in ("srun", "sbatch", "salloc", "sinfo", "squeue", "scancel", "scontrol", "sacct"):
        (folder / name).write_text(
            f'#!/bin/sh\necho "{name} $SLURM_CONF $*" >>{fabric.cwd}/calls\n'
            f'[ "$1" != --help ] || exec cat {folder}/help\necho "{name}: no controller" >&2; exit 1\n'
        )
        (folder / name).chmod(0o700)
    fabric.env |= {"PATH": f"{folder}:{fabric.env['PATH']}", "SLURM_CONF": f"{folder}/slurm.conf"}
    return fabric


@pytest.fixture
def inside_site(site, inside):
    return inside


def backend(fabric):
    return fabric.status()["backend"]


@pytest.mark.parametrize("command", ["srun", "sbatch", "salloc"])
def test_the_help_is_that_of_the_back_end(site, command):
    on_slurm, local = site.out(command, "--help"), site.out(command, "--backend", "local", "--help")
    assert "Back end: slurm" in on_slurm and "--set-env" in on_slurm and f"  stepwire {command} " in on_slurm
    assert not any(words in on_slurm for words in ("not enforced", "Refused", "not bound"))
    assert "Back end: local" in local and "not enforced" in local
    assert site.out(command, "--version").startswith("stepwire ")
    assert site.read("calls") == b""
    assert site.bash(f"{command} --help").stdout.decode() == HELP


def test_the_help_of_a_command_that_is_slurms_own_says_so(site):
    ours = site.out("squeue", "--help")
    assert ours.startswith("Back end: slurm") and "stepwire squeue --me" in ours and ours.endswith(HELP)
    assert site.bash("squeue --help").stdout.decode() == HELP


def test_salloc_sets_variables_on_slurm(site):
    (site.cwd / "slurm/salloc").write_text('#!/bin/sh\necho "$GREETING" "$@"\n')
    assert site.out("salloc", "--set-env", "GREETING=a,b", "-N1", "true") == "a,b -N1 true\n"


@pytest.mark.parametrize("owned", [False, True])
def test_completion_asks_slurm_nothing(site, owned):
    """Neither for the cluster's name, nor whose jobs an old state folder has, nor for their state."""
    home = Home(f"{site.home}/slurm")
    record_submission(
        home,
        StoredJob(
            job=Job(id=4711, name="train", user="ada", kind="sbatch", shares=(Share("n1", 1, 1),)), token=1
        ),
    )
    (site.cwd / "slurm/slurm.conf").write_text("ClusterName=peer\n" * owned)
    env = {"_STEPWIRE_COMPLETE": "bash_complete", "COMP_CWORD": "2"}
    for command in ("wait", "scancel", "sattach"):
        assert site.out(env=env | {"COMP_WORDS": f"stepwire {command} 4"}) == "plain,4711\n"
    assert site.out(env=env | {"COMP_WORDS": "stepwire sbatch --hang"}) == "plain,--hang-after\n"
    assert site.read("calls") == b""


def test_a_slurm_that_does_not_answer_is_an_error(site):
    for command in (["srun", "touch", "ran"], ["sbatch", "--wait", "--wrap", "touch ran"]):
        done = site.run(*command, check=False)
        assert done.returncode and b"no controller" in done.stderr
    assert not (site.cwd / "ran").exists() and b"sinfo" not in site.read("calls")
    os.remove(site.env["SLURM_CONF"])
    assert backend(site) == "slurm"


def test_only_up_or_a_flag_selects_the_local_fabric_and_that_is_said(site):
    site.run("tap", "--size", 1, "echo", "tapped")
    assert (backend(site), site.out("logs")) == ("slurm", "tapped\n")
    said = [site.run("srun", "--backend=local", "true").stderr]
    assert backend(site) == "slurm"
    site.run("up")
    said += [
        site.run(*words).stderr
        for words in (["srun", "true"], ["sbatch", "--wait", "-o", "out", "--wrap", "srun true"])
    ]
    assert all(text.count(b"\n") == 1 and b"not on Slurm" in text for text in said)
    assert site.read("out") == b""
    site.run("down")
    assert backend(site) == "slurm"


def test_inside_a_real_job_the_state_folder_has_no_say(inside_site, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(choice, "Home", None)
    assert choice.backend_name() == "slurm"


def test_a_real_command_in_a_local_job_finds_no_cluster_unless_it_is_asked_for(site):
    script = f"stepwire squeue --backend slurm; PATH={site.cwd}/slurm; scancel $SLURM_JOB_ID; true"
    site.run("sbatch", "--backend=local", "--export=NONE", "--wait", "--wrap", script)
    asked, strayed = (line.split()[1] for line in site.read("calls").decode().splitlines())
    assert asked == site.env["SLURM_CONF"]
    with open(strayed) as conf:
        assert "Stepwire" in (text := conf.read()) and "=" not in text


@pytest.mark.parametrize(
    ("lines", "trapped"),
    [
        ("export PATH=/usr/bin:/bin\nexec srun echo ran", True),
        ('PATH="$HOME/bin:/usr/bin"; "$(command -v srun)" echo ran', True),
        ("PATH=/usr/bin:/bin\nsrun echo ran", False),
        ("PATH=$HOME/bin:$PATH LD_LIBRARY_PATH=/opt/lib\nexec srun echo ran", False),
    ],
)
def test_a_local_job_finds_srun_after_a_new_path_with_a_trap_only_if_it_must(fabric, lines, trapped):
    (fabric.cwd / "job.sh").write_text(f"#!/bin/bash -eu\ntrap -p DEBUG >trap\n{lines}\n")
    fabric.run("sbatch", "--wait", "-oout", "job.sh")
    assert (fabric.read("out"), bool(fabric.read("trap"))) == (b"ran\n", trapped)


def test_a_script_may_set_pythons_variables(fabric):
    (fabric.cwd / "zmq.py").write_text("raise SystemExit(9)")
    script = "export PYTHONHOME=/nowhere PYTHONPATH=$PWD; srun echo ran; stepwire down"
    assert fabric.bash(script).stdout.startswith(b"ran\n")


@pytest.mark.parametrize("command", ["srun", "sbatch", "salloc"])
@pytest.mark.parametrize(
    "words",
    [
        "--site-image x",
        "--site-im -x",
        "--site-image=x",
        "-Y now",
        "--site-switch",
        "--site-level",
        "--other",
    ],
)
def test_a_sites_options_pass_with_their_values(inside_site, command, words):
    argv = [*words.split(), "--backend", "slurm", "-N2", "work", "-o", "its own"]
    options = parse_command_line(command, argv, {}, foreign=True)
    assert options.passthrough == (*words.encode().split(), b"-N2")
    assert options.argv == (b"work", b"-o", b"its own")
    assert (backend_flag(command, argv), split_sbatch_arguments(argv)) == ("slurm", (b"work", None))


def test_so_they_do_in_a_script_and_only_they_cost_a_call(inside_site):
    parse_command_line("sbatch", ["-N2", "--site-image=x", "job.sh"], {}, foreign=True)
    assert not inside_site.read("calls")
    script = b"#!/bin/sh\n#SBATCH --site-image -old --forward-ray\n"
    assert parse_command_line("sbatch", [], {}, script=script, foreign=True).output is None
    assert for_real_sbatch(script) == b"#!/bin/sh\n#SBATCH --site-image -old #STEPWIRE --forward-ray\n"
    assert inside_site.read("calls").count(b"\n") == 1


def test_an_srun_that_may_find_a_cluster_keeps_jobs_off_this_host(inside, monkeypatch, tmp_path):
    """A site can give its configuration through DNS, or a wrapper can. No real command is run."""
    need(os.path.exists("/usr/bin/srun"), "needs the slurm-wlm package")
    monkeypatch.setattr(slurm_site, "_SYSTEM_CONFIGS", ())
    monkeypatch.setattr(slurm_site, "_CREDENTIAL_SOCKETS", (str(tmp_path / "munge"),))
    assert choice.backend_name() == "local"
    (tmp_path / "munge").touch()
    assert choice.backend_name() == "slurm"
    assert not slurm_site._is_idle_package("/usr/bin/ldd")
