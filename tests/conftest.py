import os

import pytest

from tests.support import REPO, Fabric

_SLOW_FOLDERS = ("clusters", "e2e", "faults", "twins")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        folder = item.path.relative_to(REPO / "tests").parts[0]
        if folder not in _SLOW_FOLDERS and "fabric" not in item.fixturenames:
            if not item.get_closest_marker("slow"):
                item.add_marker("quick")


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
