import shutil
import subprocess
import time

import psutil
import pytest

from stepwire.daemons.node import stack_tools
from tests.support import need

PROGRAM = """#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>
void read_boundary(void) { puts("waiting"); fflush(stdout); for (;;) pause(); }
int main(void) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); read_boundary(); }
"""


@pytest.fixture
def waiting_program(tmp_path):
    need(shutil.which("gcc"), "needs gcc")
    (tmp_path / "heat.c").write_text(PROGRAM)
    subprocess.run(["gcc", "-g", "-o", "heat", "heat.c"], cwd=tmp_path, check=True)
    with subprocess.Popen([tmp_path / "heat"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process.pid
        process.kill()


@pytest.mark.parametrize("tool", ["eu-stack", "gdb"])
def test_either_tool_reads_a_native_stack_and_lets_go(tool, waiting_program, tmp_path, monkeypatch):
    need(shutil.which(tool), f"needs {tool}")
    (tmp_path / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert stack_tools.language(waiting_program) == "native"
    frames = stack_tools.native_stack(waiting_program, time.monotonic() + 60)
    own = [frame.replace(f"{tmp_path}/", "") for frame in frames if "heat.c" in frame]
    assert own == ["read_boundary (heat.c:4)", "main (heat.c:5)"]
    assert psutil.Process(waiting_program).status() in (psutil.STATUS_SLEEPING, psutil.STATUS_RUNNING)


def test_without_either_tool_the_way_out_is_named(waiting_program, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(stack_tools.NoStack, match="need eu-stack or gdb"):
        stack_tools.native_stack(waiting_program, time.monotonic() + 60)
