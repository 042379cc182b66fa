import os

import pytest

from tests.support import Fabric


@pytest.fixture
def fabric(tmp_path):
    """Fails the test if it leaves a process behind, or if a daemon has logged a crash."""
    fabric = Fabric(tmp_path)
    yield fabric
    fabric.close()


@pytest.fixture
def inside(fabric, monkeypatch):
    """The fabric, with this process in its environment and folder: for tests of the Python API."""
    for name in os.environ.keys() - fabric.env.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in fabric.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(fabric.cwd)
    return fabric
