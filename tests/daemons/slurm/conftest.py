import pytest

from tests.daemons.slurm.spools import Spool


@pytest.fixture
def spools(tmp_path, no_real_slurm):
    """Makes collectors' spools that share one state folder."""
    made = []

    def make(stored, **settings):
        made.append(Spool(tmp_path / f"spool{len(made)}", tmp_path / "home/slurm", stored, **settings))
        return made[-1]

    yield make
    for spool in made:
        spool.close()


@pytest.fixture
def no_real_slurm(tmp_path, monkeypatch):
    """An unconfigured squeue would search the network for a cluster."""
    folder = tmp_path / "no-slurm"
    folder.mkdir()
    (folder / "squeue").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(folder), prepend=":")
