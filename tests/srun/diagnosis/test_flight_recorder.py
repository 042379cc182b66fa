"""Dumps of PyTorch's Flight Recorder: real ones from Gloo, and copies with what NCCL has otherwise."""

import json
import os
import pickle
import sys
import time

import pytest

import stepwire
from tests.support import Fabric

pytestmark = pytest.mark.slow
PROGRAM = """
import datetime, os, sys, time, warnings
warnings.simplefilter("ignore")
import torch, torch.distributed as dist
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=4)
pairs = [dist.new_group(each) for each in ([0, 1], [2, 3])]
def dump():
    with open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + str(rank), "wb") as file:
        file.write(torch._C._distributed_c10d._dump_fr_trace())
def step(number):
    dist.broadcast(torch.ones(2), rank // 2 * 2, pairs[rank // 2])
    dist.all_reduce(torch.ones(4))
    print("step", number, flush=True)
for number in range(3):
    step(number)
for group in (None, pairs[rank // 2]):
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), group)
if rank == 2:
    time.sleep(5)
    dump()
    os._exit(1)
try:
    step(3)
finally:
    dump()
    import traceback; traceback.print_exc(); time.sleep(3); os._exit(1)
"""
SIGNALLED = "[rank2]:[E1 ] Received a dump signal due to a collective timeout from rank 0\n"
SECRET = "Zq81xLk20PwMn47Rt"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Rank 3 waits for rank 2 in their pair's group, and the others for both in the default one."""
    fabric = Fabric(tmp_path_factory.mktemp("flight"), HF_TOKEN=SECRET, GLOO_SOCKET_IFNAME="lo")
    (fabric.cwd / f"{SECRET}.py").write_text(PROGRAM)
    (fabric.cwd / "job.sh").write_text(
        f"#!/bin/sh\nTORCH_FR_DUMP_TEMP_FILE=$(pwd)/trace_ srun -O -n4 {sys.executable} $HF_TOKEN.py\n"
    )
    try:
        fabric.run("sbatch", "-W", "-O", "-n4", "-o", "out", "job.sh", check=False)
        yield fabric
    finally:
        fabric.close()


def test_real_dumps_name_the_rank_the_collective_and_its_line_after_the_job(run):
    verdict = json.loads(run.out("why", "--json"))["verdict"]
    assert (verdict["kind"], verdict["ranks"]) == ("hang", [2]), verdict
    assert verdict["cause"] == f"never entered broadcast 4 of group 2 at step ({SECRET}.py:12)"


def test_a_report_has_no_secret_from_a_dump(run):
    run.run("report", "-o", "page.html")
    page = run.read("page.html").decode()
    assert "never entered" in page and SECRET[:8] not in page


def timeout(rank, number):
    work = f"WorkNCCL(SeqNum={number}, OpType=ALLREDUCE, Timeout(ms)=600)"
    return (
        f"[rank{rank}]:[E1 ] [Rank {rank}] Watchdog caught collective operation timeout: {work} ran for 601\n"
    )


@pytest.fixture
def plain(run, tmp_path, monkeypatch):
    """The log of a job without Stepwire, and dumps at their default place, as NCCL would fill them in."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := tmp_path / "torch").mkdir()

    def why(change=lambda rank, dump: None, number=4, then=lambda folder: None):
        for rank in range(4):
            dump = pickle.loads(run.read(f"trace_{rank}"))
            dump["pg_config"] = {
                "0": {"ranks": "[0, 1, 2, 3]"},
                "1": {"ranks": "[0, 1]"},
                "2": {"ranks": "[2, 3]"},
            }
            for entry in dump["entries"]:
                is_open = entry is dump["entries"][-1] and rank != 2
                entry["profiling_name"] = entry["profiling_name"].replace("gloo", "nccl")
                entry["state"] = "started" if is_open else "completed"
            change(rank, dump)
            (folder / f"comm_lib_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))
        then(folder)
        (tmp_path / "log").write_text(timeout(0, number) + SIGNALLED)
        return stepwire.why(str(tmp_path / "log"))

    return why


def test_a_plain_log_gets_its_culprit_from_the_dumps(plain):
    verdict = plain()
    assert verdict.ranks == [2] and "never entered" in verdict.summary


def test_a_rank_whose_dump_is_missing_is_the_culprit(plain):
    verdict = plain(then=lambda folder: (folder / "comm_lib_trace_rank_2").unlink())
    assert verdict.ranks == [2] and "wrote no dump" in verdict.summary


def test_collectives_that_do_not_match_are_named_with_their_lines(plain, run):
    last = pickle.loads(run.read("trace_0"))["entries"][-1] | {
        "state": "started",
        "profiling_name": "nccl:all_reduce",
    }

    def change(rank, dump):
        dump["entries"][6:] = [last | {"input_sizes": [[5 if rank == 1 else 4]]}]

    verdict = plain(change)
    assert (verdict.ranks, verdict.fault) == ([1], "code")
    assert f"called all_reduce (size 5) at step ({SECRET}.py:13) as collective 4" in verdict.summary


def test_another_jobs_dumps_are_left_alone(plain):
    def make_old(folder):
        for each in folder.iterdir():
            os.utime(each, (time.time() - 3600,) * 2)

    def other_program(rank, dump):
        for entry in dump["entries"] * (rank == 2):
            entry["frames"][-1]["filename"] = "/other.py"

    for verdict in (plain(then=make_old), plain(number=900), plain(other_program)):
        assert verdict.ranks == [] and "Flight Recorder" not in "\n".join(verdict.lines)


@pytest.mark.parametrize("flaw", ["class", "memory", "cut", "shape"])
def test_a_dump_that_is_no_plain_data_is_not_read_and_blames_nobody(plain, tmp_path, flaw):
    def spoil(folder):
        path = folder / "comm_lib_trace_rank_2"
        flawed = {
            "class": b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran"),
            "memory": b"\x80\x02}r\xff\xff\xff\x7f.",
            "cut": path.read_bytes()[:500],
            "shape": pickle.dumps({"entries": [1]}),
        }
        path.write_bytes(flawed[flaw])

    verdict = plain(then=spoil)
    assert verdict.ranks == [] and "the Flight Recorder: " in "\n".join(verdict.lines)
    assert not (tmp_path / "ran").exists()
