"""What each failure looks like to the user."""

import contextlib
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import zmq
from xxhash import xxh3_64_hexdigest as digest

from stepwire.fabric.journal.compressed import find_blocks
from stepwire.fabric.net import sockets
from stepwire.fabric.net.client import REPLY
from stepwire.schemas import limits, wire
from stepwire.schemas.errors import StepwireError, VersionError
from stepwire.schemas.ids import StepKey
from tests.faults.rig import Relay, SmallDisk, connected, contact_for, daemons, start_agent
from tests.faults.runner import KINDS, Runner, send
from tests.support import Fabric, alive, need, wait_until

AWAIT_GO = "until [ -e go ]; do sleep 0.05; done"


def numbers(count):
    return b"".join(b"%d\n" % number for number in range(1, count + 1))


def start_srun(fabric, *args):
    with open(fabric.cwd / "out", "wb") as out, open(fabric.cwd / "err", "wb") as err:
        return fabric.start("srun", *args, stdout=out, stderr=err)


@pytest.fixture
def on_small_disk(tmp_path):
    with contextlib.closing(SmallDisk(tmp_path / "home", 32)) as disk:
        need(disk.mounted, "mounting a tmpfs takes root")
        with contextlib.closing(Fabric(tmp_path, STEPWIRE_DISK_SHARE="100")) as fabric:
            fabric.run("up", "--nodes", 1)
            yield fabric, disk


@pytest.fixture
def far_node(fabric):
    """Node n1 behind a relay, and its agent's keeper."""
    fabric.run("up", "--nodes", 0, "--listen", "127.0.0.1")
    with contextlib.closing(Relay(contact_for(fabric, "node", "n1"))) as relay:
        keeper = start_agent(fabric, "n1", relay.contact)
        yield relay, keeper
        keeper.terminate()
        keeper.wait()


def test_no_byte_is_lost_or_doubled_under_random_faults(tmp_path):
    with contextlib.closing(SmallDisk(tmp_path / "trial", 1)) as disk:
        need(disk.mounted, "mounting a tmpfs takes root")
    runner = Runner(tmp_path, seed=0)
    runner.run(len(KINDS) + 5)
    assert runner.checked_bytes and len(runner.dealt) > len(KINDS) // 2


@pytest.mark.parametrize("role", ["controller", "agent"])
def test_a_killed_daemon_returns_by_itself_and_the_task_never_notices(fabric, role):
    fabric.run("up", "--nodes", 1)
    step = fabric.out("srun", "--detach", "sh", "-c", f"echo $$ >pid; seq 50000; {AWAIT_GO}; seq 50001 99999")
    fabric.await_text("pid")
    (victim,) = daemons(fabric, role)
    victim.kill()
    wait_until(lambda: set(daemons(fabric, role)) - {victim}, what=f"a new {role}")
    fabric.touch("go")
    assert fabric.run("sattach", step.strip()).returncode == 0
    assert fabric.run("logs", step.strip()).stdout == numbers(99999)
    fabric.run("verify", step.strip())


def test_a_flood_survives_killed_controllers_in_both_directions(fabric):
    fabric.run("up", "--nodes", 1)
    piece = 12 * limits.MIB
    data = random.Random(0).randbytes(8 * piece)
    srun = fabric.start("srun", "cat", stdin=subprocess.PIPE)
    with ThreadPoolExecutor(1) as pool:
        for start in range(0, len(data), piece):
            written = pool.submit(srun.stdin.write, data[start : start + piece])
            shown = srun.stdout.read(piece // 8)
            wait_until(lambda: daemons(fabric, "controller"))[0].kill()
            shown += srun.stdout.read(piece - len(shown))
            assert written.result(60) and digest(shown) == digest(data[start : start + piece])
    srun.stdin.close()
    assert srun.wait(60) == 0 and not srun.stdout.read()


def check_named_and_cut(fabric, srun, step):
    assert srun.wait(60) != 0
    assert b"lost node n1" in fabric.read("err")
    verdict = fabric.run("verify", step, check=False)
    assert verdict.returncode == 1 and b"task 0 stdout on n1: cut after byte 3" in verdict.stdout
    wait_until(lambda: not any(alive(int(pid)) for pid in fabric.read("pids").split()), what="the tasks' end")


def test_a_dead_stepd_is_named_and_leaves_no_process(fabric):
    script = "setsid env -i sleep 300 & echo $$ $! >>pids; echo up; wait"
    srun = start_srun(fabric, "-N2", "sh", "-c", script)
    fabric.await_text("out", b"up\nup\n")
    step = fabric.running_step()
    psutil.Process(*fabric.pids("stepd", "n1")).kill()
    check_named_and_cut(fabric, srun, step)


@pytest.fixture
def impatient(fabric):
    fabric.env["STEPWIRE_NODE_TIMEOUT"] = "3"


def kill_node(fabric, keeper):
    node = [psutil.Process(keeper.pid), *daemons(fabric, "agent"), *daemons(fabric, "stepd")]
    send(node, signal.SIGSTOP)  # or one would clean up after the other
    send(node, signal.SIGKILL)


def test_a_dead_node_is_named_and_its_task_ends(fabric, impatient, far_node):
    srun = start_srun(fabric, "sh", "-c", "echo $$ >pids; echo up; exec sleep 300")
    fabric.await_text("out")
    step = fabric.running_step()
    kill_node(fabric, far_node[1])
    check_named_and_cut(fabric, srun, step)
    assert b"no sign of life for 3 s" in fabric.read("err")
    assert not fabric.status()["nodes"][0]["up"]


def test_a_node_that_returns_without_its_tasks_is_given_up_at_once(fabric, far_node):
    srun = start_srun(fabric, "sh", "-c", "echo $$ >pids; echo up; exec sleep 300")
    fabric.await_text("out")
    step = fabric.running_step()
    kill_node(fabric, far_node[1])
    keeper = start_agent(fabric, "n1", contact_for(fabric, "node", "n1"))  # a new key has a new folder
    check_named_and_cut(fabric, srun, step)
    assert b"its agent is back without it" in fabric.read("err")
    keeper.terminate()
    keeper.wait()


def test_a_cancel_does_not_wait_for_a_node_that_is_away(fabric, far_node):
    srun = start_srun(fabric, "sh", "-c", "echo $$ >pids; echo up; exec sleep 300")
    fabric.await_text("out")
    step = fabric.running_step()
    far_node[0].cut()
    fabric.run("scancel", "--signal=KILL", step)
    srun.wait(60)
    far_node[0].mend()
    check_named_and_cut(fabric, srun, step)


@pytest.mark.parametrize("fault", ["cut", "black_hole"])
def test_a_link_that_is_down_for_a_while_is_announced_and_loses_nothing(fabric, far_node, fault):
    srun = start_srun(fabric, "sh", "-c", f"echo 1; {AWAIT_GO}; seq 2 900000")
    fabric.await_text("out")
    getattr(far_node[0], fault)()
    fabric.touch("go")
    time.sleep(12)  # the fault itself
    assert b"node n1 has left the fabric" in fabric.read("err")
    assert fabric.read("out") == b"1\n"
    far_node[0].mend()
    assert srun.wait(60) == 0 and fabric.read("out") == numbers(900000)
    assert fabric.read("err").splitlines()[1:] == [b"srun: step 1001.0: node n1 is back on the fabric"]


def test_a_logger_that_caught_up_unheard_frees_its_step_after_a_restart(fabric):
    fabric.run("up", "--nodes", 1, env={"STEPWIRE_STEP_QUOTA": "1M"})
    step = fabric.out(
        "srun", "--detach", "-o", "out", "sh", "-c", f"echo 1; {AWAIT_GO}; seq 2 900000"
    ).strip()
    fabric.await_text("out")
    (logger,), (controller,) = daemons(fabric, "logger"), daemons(fabric, "controller")
    logger.suspend()
    fabric.touch("go")
    wait_until(lambda: fabric.status()["steps"][0]["stalled"])
    time.sleep(1)  # for the batches that were on their way
    journaled = fabric.run("logs", step).stdout
    controller.suspend()
    logger.resume()
    wait_until(lambda: fabric.read("out") == journaled)
    time.sleep(0.2)  # for its last word to reach the controller that will never read it
    controller.kill()
    wait_until(lambda: len(fabric.read("out")) == len(numbers(900000)), 20)


def test_a_killed_step_leaves_its_forwarded_files_to_later_ones(fabric):
    script = """srun --forward-files a.log sh -c 'echo one >>a.log; sleep 300'
        srun --forward-files a.log sh -c 'echo two >>a.log'"""
    job = fabric.out("sbatch", "--parsable", "-o", "out", "--wrap", script).strip()
    fabric.await_text("out", b"a.log: one")
    psutil.Process(fabric.pids("stepd")[-1]).kill()
    wait_until(lambda: not fabric.out("squeue", "-h"))
    assert fabric.out("logs", f"{job}.1") == "n1:a.log: two\n"


def test_a_revoked_key_loses_its_open_connections_and_others_go_on(fabric, far_node):
    srun = start_srun(fabric, "sh", "-c", f"echo 1; {AWAIT_GO}; seq 2 900000")
    fabric.await_text("out")
    viewer, node = contact_for(fabric, "viewer", "gone"), contact_for(fabric, "node", "gone")
    links = [
        sockets.connect(kind, getattr(contact, name), contact, monitor=True)
        for kind, name, contact in [
            (zmq.SUB, "feed", viewer),
            (zmq.PUSH, "ingest", node),
            (zmq.DEALER, "control", viewer),
        ]
    ]
    try:
        links[0][0].subscribe(StepKey(1001, 0).topic)
        links[1][0].send(b"junk")
        links[2][0].send(b"junk")
        assert links[0][0].poll(60_000)
        wait_until(lambda: fabric.status()["dropped_messages"] == 2)
        for role in ("viewer", "node"):
            fabric.run("key", "revoke", role, "gone")
        for _, events in links:
            with pytest.raises(StepwireError, match="refused this key"):
                wait_until(lambda events=events: sockets.link_broke(events, "") and False, 10)
    finally:
        for link in links:
            sockets.close(*link)
    fabric.touch("go")
    assert srun.wait(60) == 0 and fabric.read("out") == numbers(900000)


def test_a_full_journal_disk_is_said_once_and_output_waits(on_small_disk):
    fabric, disk = on_small_disk
    srun = start_srun(fabric, "sh", "-c", f"echo 1; {AWAIT_GO}; seq 2 900000")
    fabric.await_text("out")
    disk.fill()
    fabric.touch("go")
    fabric.await_text("err", b"the journal cannot be written (No space left on device)")
    (controller,) = daemons(fabric, "controller")
    controller.kill()
    wait_until(lambda: fabric.status()["steps"][0]["stalled"], what="a new controller at the full disk")
    refused = fabric.run("srun", "true", check=False)
    assert refused.returncode and b"No space left" in refused.stderr and refused.stderr.count(b"\n") == 1
    disk.mend()
    assert srun.wait(60) == 0 and fabric.read("out") == numbers(900000)
    assert fabric.read("err").count(b"cannot be written") == 1


def test_a_step_can_be_cancelled_while_the_journal_disk_is_full(on_small_disk):
    fabric, disk = on_small_disk
    srun = start_srun(fabric, "sh", "-c", f"echo $$ >pid; echo up; {AWAIT_GO}; exec yes")
    fabric.await_text("out")
    disk.fill()
    fabric.touch("go")
    fabric.await_text("err", b"cannot be written")
    srun.terminate()
    assert srun.wait(60) != 0
    wait_until(lambda: not alive(int(fabric.read("pid"))) and not fabric.status()["steps"])
    disk.mend()
    wait_until(lambda: b"cut after byte" in fabric.run("verify", check=False).stdout, what="the job's record")


def first_segment(fabric):
    return min(fabric.home.glob("jobs/*/*/*.seg"))


def test_a_damaged_record_is_one_exact_gap(fabric):
    whole = fabric.run("srun", "seq", 900000).stdout
    segment = first_segment(fabric)
    wait_until(lambda: segment.stat().st_size < len(whole) / 2, what="its compression")
    data = bytearray(segment.read_bytes())
    block = max(find_blocks(data)[2:-2], key=lambda each: each.size)
    data[block.offset + block.size // 2] ^= 1
    segment.write_bytes(data)
    verdict, logs = fabric.run("verify", check=False), fabric.run("logs", check=False)
    assert verdict.returncode == 1
    size, _, _, _, offset = verdict.stdout.partition(b"gap of ")[2].partition(b":")[0].split()
    assert int(size) <= limits.FRAME_BYTES and b"gap of %b bytes" % size in logs.stderr
    rest = whole[: int(offset)] + whole[int(offset) + int(size) :]
    assert logs.stdout.replace(b"\n", b"") == rest.replace(b"\n", b"")


def test_a_journal_of_another_version_is_refused(fabric):
    fabric.run("srun", "echo", "hello")
    segment = first_segment(fabric)
    segment.write_bytes(segment.read_bytes().replace(b"stepwire-journal 1", b"stepwire-journal 9"))
    for command in ("logs", "verify", "sattach"):
        result = fabric.run(command, f"{segment.parent.parent.name}.0", check=False)
        assert result.returncode and not result.stdout
        assert b"journal format version 9" in result.stderr and result.stderr.count(b"\n") == 1


def test_a_peer_of_another_version_is_told_so(fabric):
    fabric.run("up", "--nodes", 0, "--listen", "127.0.0.1")
    with connected(zmq.DEALER, "control", contact_for(fabric, "viewer", "future")) as socket:
        socket.send(b"SW\x09whatever comes next")
        assert sockets.wait([(socket, sockets.POLLIN)], 60)
        with pytest.raises(VersionError, match=f"wire versions 9 and {wire.WIRE_VERSION} cannot talk"):
            REPLY.decode(socket.recv())
