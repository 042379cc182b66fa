"""NCCL's RAS, played by tests/peers/nccl-ras on a port of the test's own."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from msgspec.structs import replace

from stepwire.daemons.node.probe import Prober
from stepwire.daemons.node.sensors import nccl_ras
from stepwire.schemas.ras import RAS, Lag, Process, Ras, Standing
from stepwire.schemas.status import TaskProbe
from stepwire.srun.diagnosis.gather.ras import add_ras
from stepwire.srun.diagnosis.read import ras as rules
from tests.srun.diagnosis.probed import case_of, verdict_on_case, verdict_on_probes
from tests.support import Fabric, wait_until

pytestmark = pytest.mark.slow
PEER = str(Path(__file__).parents[2] / "peers/nccl-ras")
AHEAD, BEHIND = {"AllReduce": 8}, {"AllReduce": 7}
ONE_BEHIND = [("spin", {"w": AHEAD}), ("spin", {"w": AHEAD}), ("sleep", {"w": BEHIND})]


@pytest.fixture
def address():
    """Kept bound, so that nothing else gets the port."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind(("127.0.0.1", 0))
        yield f"localhost:{reserved.getsockname()[1]}"


@pytest.fixture
def start(tmp_path, address, monkeypatch):
    monkeypatch.setattr(nccl_ras, "_FROZEN_SECONDS", 0.01)
    monkeypatch.setattr(rules, "_SETTLED_SECONDS", 0)

    def run(version, ranks, job="job", **variables):
        (tmp_path / job).mkdir()
        started = []
        for rank, (manner, counts) in enumerate(ranks):
            env = {"RAS_FOLDER": str(tmp_path / job), "NCCL_RAS_ADDR": address, "SLURM_PROCID": str(rank)}
            env |= variables
            command = [sys.executable, "-S", PEER, version, manner, json.dumps(counts)]
            started.append(stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE)))
            stack.callback(started[-1].kill)
        assert all(each.stdout.readline() for each in started)
        return {rank: each.pid for rank, each in enumerate(started)}

    with ExitStack() as stack:
        yield run


def without_stacks(roots, seconds=60):
    prober = Prober()
    case = case_of(prober.probe(roots, stacks=False, may_pause=True), seconds=seconds)
    add_ras(case, lambda task: prober.probe(roots, stacks=True, ras_task=task))
    return verdict_on_case(case)


@pytest.mark.parametrize(
    ("version", "call"), [("2.24.3", "collective"), ("2.27.7", "AllReduce"), ("2.30.7", "AllReduce")]
)
def test_the_rank_that_is_behind_is_named_without_stacks(start, version, call):
    verdict = without_stacks(start(version, ONE_BEHIND))
    assert verdict.summary == f"rank 2 on n1 has not launched {call} 8, in which 2 other ranks wait"


GROUPS = [
    *[("spin", {"tp0": AHEAD, f"dp{n}": AHEAD}) for n in range(3)],
    *[("spin", {"tp1": BEHIND if n == 1 else AHEAD, f"dp{n}": BEHIND}) for n in range(3)],
]
SWAPPED = [*ONE_BEHIND[:2], ("spin", {"w": BEHIND | {"Broadcast": 1}})]
CROSSED = [("spin", {"a": AHEAD, "b": BEHIND}), ("spin", {"a": BEHIND, "b": AHEAD})]


@pytest.mark.parametrize("version", ["2.27.7", "2.28.9"])
@pytest.mark.parametrize(
    ("ranks", "guilty", "words"),
    [
        (GROUPS, [4], "has not launched AllReduce 8"),
        (SWAPPED, [2], "launched Broadcast in place of AllReduce 8"),
        (CROSSED, [], "counts of collectives differ"),
        (ONE_BEHIND[:2], [], "no rank has launched fewer"),
        ([*ONE_BEHIND[:2], ("spin", {"w": None})], [2], "does not answer NCCL's RAS"),
    ],
    ids=["groups", "swapped", "crossed", "even", "silent"],
)
def test_a_rank_that_waits_in_any_communicator_is_a_victim(start, version, ranks, guilty, words):
    verdict = without_stacks(start(version, ranks))
    assert verdict.ranks == guilty and words in "\n".join(verdict.lines)


def test_counts_that_move_blame_nobody(start, tmp_path):
    moving = [(manner, {"w": counts["w"] | {"per question": 1}}) for manner, counts in ONE_BEHIND]
    verdict = without_stacks(start("2.30.7", moving))
    assert (tmp_path / "job/asked").read_text().count("STATUS") == 2
    assert verdict.ranks == [] and "RAS" not in "\n".join(verdict.lines)


def test_another_job_on_the_same_port_is_sent_nothing(start, tmp_path):
    start("2.30.7", [("sleep", {"w": BEHIND}), ("sleep", {"w": AHEAD})], job="other")
    roots = start("2.30.7", ONE_BEHIND)
    for _ in range(4):
        assert wait_until(lambda: without_stacks(roots).ranks) == [2]
    assert not (tmp_path / "other/asked").exists()


def test_nothing_is_asked_where_a_question_may_crash_the_job(start, tmp_path, monkeypatch):
    roots = start("2.27.7", ONE_BEHIND)
    without_stacks(roots, seconds=1)
    with monkeypatch.context() as setting_up:
        setting_up.setattr(rules, "_SETTLED_SECONDS", 3600)
        without_stacks(roots)
    Prober().probe(roots, stacks=False)
    os.kill(roots[1], signal.SIGSTOP)
    assert without_stacks(roots).ranks == [1]
    assert not (tmp_path / "job/asked").exists()


@pytest.mark.parametrize(
    ("library", "header", "allowed", "is_asked"),
    [
        ("libnccl.so.2.27.3", None, "", False),
        ("libnccl.so.2.27.3", None, "1", True),
        ("libnccl.so.2.30.7", None, "", True),
        ("libnccl.so.2", 28, "", False),
        ("libnccl.so.2", 29, "", True),
        ("libnccl.so.2", None, "", False),
        ("libcuda.so.1", None, "", False),
    ],
)
def test_a_release_that_may_crash_is_asked_only_if_the_job_allows_it(
    start, tmp_path, library, header, allowed, is_asked
):
    for name in ("lib", "include"):
        (tmp_path / name).mkdir()
    subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", tmp_path / "lib" / library], check=True)
    if header:
        (tmp_path / "include/nccl.h").write_text(f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {header}\n")
    roots = start("2.30.7", ONE_BEHIND, LD_PRELOAD=tmp_path / "lib" / library, STEPWIRE_ASK_RAS=allowed)
    without_stacks(roots)
    assert (tmp_path / "job/asked").exists() == is_asked


def test_a_pid_that_two_nodes_have_is_told_apart_by_the_address():
    standing = Standing([Lag(Process("10.0.0.2", 7), "AllReduce", 1, 1)], 1, False, [], 2)
    readings = [Ras(True, 9, [7], ["10.0.0.1"], standing), Ras(True, 9, [7], ["10.0.0.2"])]
    probes = [
        RAS.added_to(TaskProbe(task=n, pid=7, activity="sleeping"), each) for n, each in enumerate(readings)
    ]
    assert verdict_on_probes(probes, ["n1", "n2"]).nodes == ["n2"]
    probes[1] = RAS.added_to(probes[1], replace(readings[1], addresses=["10.0.0.3"]))
    assert verdict_on_probes(probes, ["n1", "n2"]).ranks == []


def test_why_names_the_line_and_keeps_the_verdict_after_a_cancellation(tmp_path, address):
    fabric = Fabric(tmp_path, RAS_FOLDER=str(tmp_path), NCCL_RAS_ADDR=address)
    task = f"""if [ $SLURM_PROCID = 1 ]; then set sleep 7; else set spin 8; fi
        exec {sys.executable} {PEER} 2.30.7 $1 '{{"w": {{"AllReduce": '$2'}}}}'"""
    told = "NCCL's RAS: rank 1 has not launched AllReduce 8, in which 2 other ranks wait"
    try:
        step = fabric.out("srun", "--detach", "-O", "-n3", "sh", "-c", task).strip()
        wait_until(lambda: "no output" in fabric.out("why", "--no-stacks", step))
        assert not (tmp_path / "asked").exists()
        wait_until(lambda: told in fabric.out("why", step))
        fabric.run("scancel", step)
        said = wait_until(lambda: "CANCELLED" in (text := fabric.out("why", step)) and text)
        assert told in said and "rank 1 on" in said and "hangs in load_batch (nccl-ras:" in said
    finally:
        fabric.close()
