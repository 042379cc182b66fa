import threading

from stepwire.daemons.store import trash
from stepwire.schemas import limits

WAIT_SECONDS = 60


def files_under(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_slow_disk_holds_up_nobody_until_the_trash_is_full(tmp_path, monkeypatch):
    remove, may_go_on = trash._remove, threading.Event()

    def slowly(path):
        assert threading.current_thread() is threading.main_thread() or may_go_on.wait(WAIT_SECONDS)
        remove(path)

    monkeypatch.setattr(trash, "_remove", slowly)
    bin = trash.Trash(str(tmp_path))
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "segment").touch()
        bin.take(name, limits.TRASH_BYTES // 2)
        assert not (tmp_path / name).exists()
    assert len(files_under(tmp_path)) == 2
    may_go_on.set()
    bin.close()
    assert not files_under(tmp_path)


def test_what_a_killed_hub_left_is_removed(tmp_path):
    (tmp_path / ".removed" / "folder").mkdir(parents=True)
    (tmp_path / ".removed" / "folder" / "segment").touch()
    (tmp_path / ".removed" / "segment").touch()
    trash.Trash(str(tmp_path)).close()
    assert not files_under(tmp_path)
