import pytest

from tests.support import Fabric, wait_until


@pytest.fixture(scope="module")
def _module_fabric(tmp_path_factory):
    fabric = Fabric(tmp_path_factory.mktemp("cluster"))
    fabric.run("up", "--nodes", 2, "--cpus", 8)
    yield fabric
    fabric.close()


@pytest.fixture
def cluster(_module_fabric, tmp_path):
    """Two nodes of 8 CPUs that a module's tests share. Each gets its own folder."""
    fabric = _module_fabric
    fabric.cwd = tmp_path
    yield fabric
    fabric.run("scancel", "--me", "--signal=KILL")
    wait_until(lambda: not fabric.out("squeue", "-h"), what="an empty queue")
