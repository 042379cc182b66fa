import os

from stepwire.daemons.node.files.followed_file import FollowedFile, open_regular


def test_a_rewrite_in_the_clock_tick_of_our_own_first_read_is_no_touch(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"same\n")
    os.utime(path, ns=(1, 2))
    file = FollowedFile(bytes(path), "log", open_regular(bytes(path)), None)
    file.leave_out(path.stat())
    read_ns = path.stat().st_atime_ns
    path.write_bytes(b"same\n")
    os.utime(path, ns=(read_ns, max(read_ns, 3)))
    file.look(0, last=True)
    assert file.read(100)[0] == b"same\n"
    file.close()


def test_a_rewrite_with_the_same_bytes_is_read_if_it_was_seen_half_done(tmp_path):
    path = tmp_path / "x.log"
    path.write_bytes(b"same\n")
    file = FollowedFile(bytes(path), "x.log", open_regular(bytes(path)), None)
    file.leave_out(path.stat())
    path.write_bytes(b"")
    file.look(0)
    path.write_bytes(b"same\n")
    file.look(1)
    assert file.unread and file.read(100)[0] == b"same\n"
    file.close()
