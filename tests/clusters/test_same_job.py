"""A job under Stepwire is the job that plain Slurm would run. The cases run as root: some need a disk."""

import shutil
import sys

import pytest

from tests.support import REPO, Fabric

CASES = REPO / "tests/cases"
on_cgroups = pytest.mark.xdist_group("slurm")
on_linuxproc = pytest.mark.xdist_group("linuxproc")
pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def agree(tmp_path):
    fabric = Fabric(tmp_path, STEPWIRE_LISTEN="127.0.0.1", STEPWIRE_BACKEND="slurm", HOME=str(tmp_path))

    def agree(conf, cases, *flags, plain=False):
        fabric.env["SLURM_CONF"] = conf
        prefix = "PATH=/usr/bin:/bin" if plain else 'eval "$(stepwire env)"'
        conform = [sys.executable, REPO / "tests/peers/conform", "--timeout=100", *flags, cases]
        done = fabric.run(
            "-c", f'{prefix}; exec "$@"', "-", *conform, program="bash", check=False, timeout=380
        )
        assert done.returncode == 0, done.stdout.decode()

    yield agree
    fabric.close()


@on_cgroups
@pytest.mark.parametrize("plain", [True, False], ids=["slurm", "stepwire"])
def test_both_give_the_recorded_results(agree, slurm_conf, plain):
    agree(slurm_conf, CASES / "compared.toml", "-j10" if plain else "-j5", plain=plain)


@on_linuxproc
def test_signals_and_endings_are_slurms_under_linuxproc(agree, linuxproc_conf, tmp_path):
    cases = shutil.copy(CASES / "compared.toml", tmp_path)
    agree(linuxproc_conf, cases, "-k^(signal|ending)-", "-j8", "--record", plain=True)
    agree(linuxproc_conf, cases, "-k^(signal|ending)-", "-j4")
    agree(linuxproc_conf, CASES / "harmless.toml", "-k^same-", "-j4")


@on_cgroups
def test_no_fault_of_ours_harms_a_job(agree, slurm_conf):
    agree(slurm_conf, CASES / "harmless.toml", "-j6")


@on_cgroups
def test_scripts_from_the_field(agree, slurm_conf):
    agree(slurm_conf, CASES / "field.toml", "-k^(script|twice|slurmonly)-", "-j4")
