"""Which tasks run NCCL's RAS, and what it says of the job.

A question can crash some releases of NCCL. So only a look of its own asks one: see `read/ras.py` of the
diagnosis for when.
"""

import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from ipaddress import ip_address

from msgspec import MsgspecError

from stepwire.daemons.host import processes
from stepwire.daemons.node.look import Look, Sensor, Subject
from stepwire.daemons.node.sensors.tools.descriptors import threads
from stepwire.daemons.node.sensors.tools.nccl_release import survives_questions
from stepwire.daemons.node.sensors.tools.ras_answers import standing_of
from stepwire.daemons.node.sensors.tools.ras_client import Endpoint, ask, endpoints, socket_inodes
from stepwire.schemas.ras import RAS, Ras, Standing

_DEFAULT_PORT = b"28028"
_INNER_PID = re.compile(rb"\nNSpid:.*?(\d+)\n")
_FROZEN_SECONDS = 2.0
_ASKING_SECONDS = 6.5
"""From the start of a probe. RAS waits 5 s for a rank that is silent, and the asker 8 s for us."""
_PROCESSES = 256
_ADDRESSES = 16


def _ras_listener(pid: int, listeners: Collection[Endpoint]) -> Endpoint | None:
    variables = processes.first_environment(pid)
    port = variables.get(b"NCCL_RAS_ADDR", _DEFAULT_PORT).rpartition(b":")[2]
    if variables.get(b"NCCL_RAS_ENABLE") == b"0" or variables.get(b"MASTER_PORT") == port:
        return None
    return next((each for each in listeners if b"%d" % each.port == port), None)


def _may_be_asked(pid: int) -> bool:
    return processes.first_environment(pid).get(b"STEPWIRE_ASK_RAS") == b"1" or survives_questions(pid)


def _newest_thread_seconds(pid: int) -> float:
    stats = (processes.read_proc(pid, f"task/{thread}/stat") for thread in threads(pid))
    ticks = max((int(stat.rpartition(b")")[2].split()[19]) for stat in stats if stat), default=0)
    return round(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 1)


def _inner_pid(pid: int) -> int:
    found = _INNER_PID.search(processes.read_proc(pid, "status"))
    return int(found[1]) if found else pid


def _names_a_host(address: str) -> bool:
    return not (ip_address(address).is_loopback or ip_address(address).is_unspecified)


def _standing(listener: Endpoint, pids: Collection[int], deadline: float) -> Standing | None:
    """Unequal counts are normal, unless they stay as they are."""
    standing = None
    with suppress(OSError, ValueError, MsgspecError):
        first = ask(listener, pids, deadline)
        standing = standing_of(first, 0)
        if first.is_whole and time.monotonic() + _FROZEN_SECONDS < deadline:
            time.sleep(_FROZEN_SECONDS)
            second = ask(listener, pids, deadline)
            standing = standing_of(second, _FROZEN_SECONDS if second == first else 0)
    return standing


class RasSensor(Sensor):
    """Only finds the listeners, and touches nothing."""

    format = RAS

    def read(self, look: Look) -> dict[Subject, Ras]:
        found = _survey(look)[0] if look.may_pause else {}
        for subject, reading in found.items():
            reading.is_fragile = not all(map(_may_be_asked, subject.pids[:_PROCESSES]))
        return found


class RasQuestion(Sensor):
    format = RAS
    may_hang = False  # it has a deadline of its own

    def read(self, look: Look) -> dict[Subject, Ras]:
        if look.ras_task is None:
            return {}
        found, listeners = _survey(look)
        for subject in [each for each in listeners if each.probe.task == look.ras_task][:1]:
            pids = [pid for task in look.tasks for pid in task.pids]
            found[subject].standing = _standing(listeners[subject], pids, look.began + _ASKING_SECONDS)
        return found


def _survey(look: Look) -> tuple[dict[Subject, Ras], dict[Subject, Endpoint]]:
    listening = {each.inode: each for each in endpoints() if each.listens}
    found, listeners = {}, {}
    for subject in (each for task in look.tasks for each in task.workers or [task]):
        pids = subject.pids[:_PROCESSES]
        own = {pid: [listening[each] for each in socket_inodes(pid) & listening.keys()] for pid in pids}
        serving = {pid: each for pid in pids if own[pid] and (each := _ras_listener(pid, own[pid]))}
        if serving or look.ras_task is not None:
            addresses = {each.address for pid in serving for each in own[pid] if _names_a_host(each.address)}
            newest = min(map(_newest_thread_seconds, serving), default=0)
            found[subject] = Ras(
                bool(serving), newest, [*map(_inner_pid, pids)], sorted(addresses)[:_ADDRESSES]
            )
        if serving:
            listeners[subject] = next(iter(serving.values()))
    return found, listeners
