"""Hostile names, and requests past a limit."""

import re
import resource

import pytest

from stepwire.fabric.net.client import Client
from stepwire.schemas import limits
from stepwire.schemas.errors import StepwireError
from stepwire.schemas.messages import AgentReport, Message
from stepwire.schemas.text import size_text
from tests.faults.rig import contact_for
from tests.support import REPO, wait_until

STEERING = "\x1b]0;title\x07\x1b[2J\r\x9b\u202e"
SHELL = "$(touch reached);`touch reached`"


def is_harmless(result):
    text = (result.stdout + result.stderr).decode()
    return "Traceback" not in text and all(line.isprintable() for line in text.split("\n"))


def test_a_job_name_steers_no_path_shell_or_terminal(fabric):
    (fabric.cwd / "logs").mkdir()
    names = ["..", f"../../{SHELL}{STEERING}"]
    for name in names:
        script = "stepwire srun sh -c 'echo up; exec sleep 300'"
        job = fabric.out("sbatch", "--parsable", "-J", name, "-o", "logs/%x/%x.out", "--wrap", script).strip()
    wait_until(lambda: len(fabric.status()["steps"]) == 4)
    for command in (
        ["squeue", "-o", "%j"],
        ["squeue", "-s"],
        ["status"],
        ["why", job],
        ["sacct", "-P"],
    ):
        assert is_harmless(fabric.run(*command, check=False)), command
    written = [path for path in fabric.cwd.parent.rglob("*") if path.name.endswith(".out")]
    assert [path.parent.parent for path in written] == [fabric.cwd / "logs"] * 2
    assert not list(fabric.cwd.parent.rglob("reached"))


def test_a_forwarded_file_name_steers_nothing(fabric):
    name = f"{SHELL}{STEERING}\n.log"
    task = ("sh", "-c", 'echo inside >"$0"', name)
    result = fabric.run("srun", "-l", "--forward-files", "*.log", *task)
    assert b"inside" in result.stdout and is_harmless(result)
    assert is_harmless(fabric.run("logs", "-l")) and is_harmless(fabric.run("why", check=False))
    assert [path.name for path in fabric.cwd.iterdir()] == [name]


def test_a_node_cannot_choose_a_hostile_name(fabric):
    fabric.run("up", "--nodes", 0, "--listen", "127.0.0.1")
    for name in ("../n1", SHELL, STEERING):
        with Client(contact_for(fabric, "node", name)) as client:
            with pytest.raises(StepwireError, match="is not a node name"):
                client.call(AgentReport(name, "host", 1, 1), Message, patience_seconds=20)
    with Client(contact_for(fabric, "node", "n1")) as client:
        client.send(AgentReport("n1", STEERING, 1, 1))
        wait_until(lambda: fabric.status()["nodes"])
    for command in (["status"], ["sinfo", "-N", "-o", "%N %n"], ["scontrol", "show", "node", "n1"]):
        assert is_harmless(fabric.run(*command, check=False)), command


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (256 * limits.MIB,) * 2)


def test_a_request_past_a_limit_gets_one_line_within_little_memory(fabric):
    fabric.run("up", "--nodes", 1)
    (fabric.cwd / "huge.sh").write_text("#!/bin/sh\n" + "#" * limits.SCRIPT_BYTES)
    for command, cause in [
        (["srun", "-w", "n[1-99999999999]", "true"], limits.HOSTS),
        (["srun", "-w", "n[1-9999]x[1-9999]y[1-9999]", "true"], limits.HOSTS),
        (["scontrol", "show", "hostnames", "n[1-99999999999]"], limits.HOSTS),
        (["srun", "-n", "99999999999", "true"], limits.TASKS),
        (["srun", "-J", "x" * 100_000, "true"], limits.NAME_CHARACTERS),
        (["sbatch", "--array", "0-3999999", "--wrap", "true"], limits.ARRAY_TASKS),
        (["sbatch", "--array", "99999999999", "--wrap", "true"], limits.ARRAY_INDEX),
        (["sbatch", "huge.sh"], "4 MiB"),
        (["sbatch", "/dev/zero"], "4 MiB"),
        (["up", "--nodes", "99999999"], limits.LOCAL_NODES),
    ]:
        result = fabric.run(*command, check=False, preexec_fn=cap_memory)
        said = result.stderr.decode()
        assert result.returncode and str(cause) in said and said.count("\n") == 1 and len(said) < 400, said


def test_the_table_of_limits_is_true():
    rows = re.findall(
        r"\| ([0-9][^|]*?) \|[^|]*\| `([A-Z_]+)` \|", (REPO / "docs/internals/guarantees.md").read_text()
    )
    assert len(rows) > 12
    for shown, name in rows:
        value = getattr(limits, name)
        assert shown == (size_text(value).replace(".0", "") if name.endswith("BYTES") else f"{value:,}")
