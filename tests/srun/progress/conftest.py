import pytest

from stepwire.srun.progress.runs import read_runs
from stepwire.srun.reading.targets import resolve


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The run of a file with the given lines or bytes."""
    monkeypatch.setenv("STEPWIRE_HOME", str(tmp_path / "home"))

    def read(content, name="run.out"):
        data = content if isinstance(content, bytes) else "".join(f"{each}\n" for each in content).encode()
        (tmp_path / name).write_bytes(data)
        (run,) = read_runs(resolve(str(tmp_path / name), None))
        return run

    return read
