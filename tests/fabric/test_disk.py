"""Files that are replaced whole."""

import os
from concurrent.futures import ThreadPoolExecutor

from stepwire.fabric.journal.disk import read_file, replace_file


def test_threads_may_replace_one_file_at_once(tmp_path):
    path, contents = str(tmp_path / "file"), [bytes([number]) * 5000 for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: replace_file(path, content), contents))
    assert read_file(path) in contents
    assert os.listdir(tmp_path) == ["file"]
