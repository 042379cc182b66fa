"""A step that has been silent for long must still be reachable."""

import signal
import time

import psutil

from stepwire.fabric.pin import Pin
from stepwire.schemas import limits
from tests.faults.rig import daemons
from tests.support import wait_until

SILENCE_SECONDS = 4


def start_silent_step(fabric):
    fabric.run("up", "--nodes", 1)
    srun = fabric.start("srun", "sh", "-c", "echo up; read word <gate; printf $word; exec sleep 300")
    assert srun.stdout.readline() == b"up\n"
    time.sleep(SILENCE_SECONDS)  # the silence itself
    return srun


def test_a_pin_is_repeated_at_each_heartbeat_and_sooner_in_a_flood():
    pin = Pin(0)
    assert [second for second in range(8) if pin.outgoing(second) is not None] == [2, 4, 6]
    pin.position = 1
    assert pin.outgoing(53) == 1 and pin.deadline() == 55
    pin.position = limits.MIB
    assert pin.outgoing(53.001) is None and pin.outgoing(53.1) == limits.MIB


def test_a_stopped_agent_does_not_cost_a_silent_step_its_node(fabric):
    fabric.env["STEPWIRE_NODE_TIMEOUT"] = "3"
    fabric.run("gate", program="mkfifo")
    srun = start_silent_step(fabric)
    agent = psutil.Process(*fabric.pids("agent"))
    agent.send_signal(signal.SIGSTOP)
    wait_until(lambda: not fabric.status()["nodes"][0]["up"])
    time.sleep(2)  # the fault itself, until past the timeout
    agent.send_signal(signal.SIGCONT)
    (fabric.cwd / "gate").write_text("unfinished\n")
    assert srun.stdout.read(10) == b"unfinished"
    assert b"lost" not in fabric.run("logs").stderr


def test_a_silent_step_can_be_cancelled_after_a_restart_of_the_controller(fabric):
    fabric.run("gate", program="mkfifo")
    srun = start_silent_step(fabric)
    (controller,) = daemons(fabric, "controller")
    controller.kill()
    wait_until(lambda: set(daemons(fabric, "controller")) - {controller})
    fabric.run("scancel", "--me")
    assert srun.wait(60) != 0
