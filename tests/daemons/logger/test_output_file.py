"""Two loggers on one file, after SIGKILL has cut a write at a page's end."""

import os

import pytest

from stepwire.daemons.logger import files
from stepwire.daemons.logger.files import OutputFile

OURS = b"".join(b"ours %d\n" % number for number in range(2000))
THEIRS = b"theirs 1\ntheirs 2\n"


def appending(path, data=b""):
    file = OutputFile(bytes(path), truncate=False, keep_open=False)
    file.pending += data
    return file


@pytest.mark.parametrize("before", [b"", THEIRS], ids=["at once", "behind another write"])
def test_a_cut_line_is_finished_before_another_logger_appends(tmp_path, monkeypatch, before):
    path = tmp_path / "out"
    path.write_bytes((before + OURS)[:8192])
    assert not path.read_bytes().endswith(b"\n")

    monkeypatch.setattr(files, "_RESTART_SECONDS", 60)

    def resume(seconds):
        monkeypatch.setattr(files.time, "sleep", lambda seconds: pytest.fail("it waited for itself"))
        restarted = appending(path)
        restarted.pending += restarted.missing_part(OURS, 0)
        restarted.flush()

    monkeypatch.setattr(files.time, "sleep", resume)
    appending(path, THEIRS).flush()
    assert path.read_bytes() == before + OURS + THEIRS


def test_a_line_that_nobody_finishes_is_waited_for_only_so_long(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_RESTART_SECONDS", 0)
    path = tmp_path / "out"
    path.write_bytes(b"x" * 4096)
    appending(path, THEIRS).flush()
    assert path.read_bytes() == b"x" * 4096 + THEIRS


def test_an_old_file_that_ends_in_mid_line_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(files.time, "sleep", lambda seconds: pytest.fail("it waited"))
    path = tmp_path / "out"
    path.write_bytes(b"x" * 4096)
    os.utime(path, (0, 0))
    appending(path, THEIRS).flush()
    assert path.read_bytes().endswith(THEIRS)


def test_a_logger_never_waits_for_its_own_open_line(tmp_path, monkeypatch):
    monkeypatch.setattr(files.time, "sleep", lambda seconds: pytest.fail("it waited"))
    file = appending(tmp_path / "out")
    for _ in range(3):
        file.pending += b"x" * 4096
        file.flush()
    assert file.size() == 3 * 4096


def test_another_loggers_equal_line_is_not_taken_for_our_own(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"b" * 4090 + b"\ndone\n")
    assert appending(path).missing_part(b"done\nmine\n", 0) == b"done\nmine\n"
