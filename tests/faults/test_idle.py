"""A step that has been silent for long hardly speaks to its hub. It must still be reachable."""

import signal
import time

import psutil

from stepwire.fabric.pin import Pin
from stepwire.fabric.publisher import Publisher
from stepwire.schemas import limits
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import Ack
from tests.faults.rig import daemons
from tests.support import wait_until

DOZING_AFTER_SECONDS = 4


def start_dozing(fabric):
    fabric.run("up", "--nodes", 1)
    srun = fabric.start("srun", "sh", "-c", "echo up; read word <gate; printf $word; exec sleep 300")
    assert srun.stdout.readline() == b"up\n"
    time.sleep(DOZING_AFTER_SECONDS)  # the silence itself
    return srun


def test_a_publisher_dozes_only_while_vouched_for_and_sure_of_its_link():
    def next_poll(may_doze, vouched):
        publisher = Publisher(StepKey(1, 0), 0, 0)
        publisher.may_doze = may_doze
        publisher.acknowledge(Ack(0, limits.MIB, 0.006, vouched=vouched))
        seconds = publisher.deadline(0)
        publisher.suspect_loss()
        assert publisher.outgoing(0)
        return seconds

    assert next_poll(True, True) == limits.DOZE_SECONDS
    assert next_poll(True, False) == next_poll(False, True) == limits.HEARTBEAT_SECONDS


def test_a_pin_is_repeated_seldom_once_it_has_stood_still():
    pin = Pin(0)
    pin.may_doze = True
    sent = [second for second in range(60) if pin.outgoing(second) is not None]
    assert sent == [2, 4, 6, 8, 10, 20, 30, 40, 50]
    pin.position = 1
    assert pin.outgoing(53) == 1 and pin.deadline() == 55
    pin.position = limits.MIB
    assert pin.outgoing(53.001) is None and pin.outgoing(53.1) == limits.MIB


def test_a_stopped_agent_does_not_cost_a_dozing_step_its_node(fabric):
    fabric.env["STEPWIRE_NODE_TIMEOUT"] = "3"
    fabric.run("gate", program="mkfifo")
    srun = start_dozing(fabric)
    agent = psutil.Process(*fabric.pids("agent"))
    agent.send_signal(signal.SIGSTOP)
    wait_until(lambda: not fabric.status()["nodes"][0]["up"])
    time.sleep(2)  # the fault itself, until past the timeout
    agent.send_signal(signal.SIGCONT)
    (fabric.cwd / "gate").write_text("unfinished\n")
    assert srun.stdout.read(10) == b"unfinished"
    assert b"lost" not in fabric.run("logs").stderr


def test_a_dozing_step_can_be_cancelled_after_a_restart_of_the_controller(fabric):
    fabric.run("gate", program="mkfifo")
    srun = start_dozing(fabric)
    (controller,) = daemons(fabric, "controller")
    controller.kill()
    wait_until(lambda: set(daemons(fabric, "controller")) - {controller})
    fabric.run("scancel", "--me")
    assert srun.wait(60) != 0
