import subprocess

from tests.support import BIN, REPO, need


def test_cpythons_tests_on_four_nodes_with_two_viewers(fabric):
    has_suite = not subprocess.run(
        [BIN / "python", "-c", "import test.test_textwrap"], capture_output=True
    ).returncode
    need(has_suite, "needs Python's own test suite")
    lines = fabric.out(program=REPO / "examples/cpython_tests/run.sh").splitlines()
    assert sum(line[3:].startswith("OK") for line in lines) == 4
    assert lines[-2] == f"Both viewers saw the same {len(lines) - 2} lines." and len(lines) > 300


def test_broadcast_input(fabric):
    lines = sorted(fabric.out(program=REPO / "examples/broadcast_input/run.sh").splitlines())
    assert lines == [
        "n1: read 1000000 lines",
        "n2: left after line 1",
        "n3: read 1000000 lines",
        "n4: read 1000000 lines",
    ]
