"""Many nodes: real local ones, and then real publishers on TCP with CURVE, many to a process."""

import gc
import multiprocessing
import os
import signal
import statistics
import time
from array import array

import zmq
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home
from stepwire.daemons.host.settings import local_contact
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.net.client import Client, new_token
from stepwire.fabric.net.keys import CONTACT_FORMAT, KeyRing
from stepwire.fabric.net.uplink import Uplink
from stepwire.fabric.subscriber import Delivery, Gap
from stepwire.schemas.frames import Exit, Output, SourceJoined, TaskExited
from stepwire.schemas.messages import StartRun, StepStarted
from tests.benchmarks.harness import cpu_seconds, fabric, percentile
from tests.support import peak_mib

LINES_PER_SECOND = 100
WARM_UP, STEADY, RESTART = 4, 10, 10
LINE = b"%012d loss=0.123456 lr=1.00e-04 grad_norm=1.2345\n"
LINE_BYTES = len(LINE % 0)


def local_nodes(count):
    with fabric("--nodes", count, "--cpus", 16) as made:
        start = time.perf_counter()
        out = made.run("srun", "-l", f"-N{count}", "--ntasks-per-node=16", "seq", "1000").stdout
        taken = time.perf_counter() - start
        assert len(set(out.splitlines())) == out.count(b"\n") == count * 16 * 1000
        name = f"{count} local nodes, {count * 16} tasks of 1,000 lines"
        return {f"{name}: s": taken, f"{name}: controller MiB": peak_mib(made.pids("controller")[0])}


def _due(start, node, nodes, line):
    """When a node's task writes a line. The nodes are spread over the interval."""
    return start + (line + node / nodes) / LINES_PER_SECOND


def _publish(contact, step, nodes, start, lines):
    """Like a stepd, each node takes whatever its task has written whenever it has room."""
    processes.raise_file_limit()
    # Or ZeroMQ's thread would take the core at each send, which no real node's does to another node.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    zmq.Context.instance().set(zmq.MAX_SOCKETS, 4 * nodes + 16)
    uplinks = {node: Uplink(contact, step, node, time.monotonic()) for node in range(nodes)}
    written, wake = [0] * nodes, [0.0] * nodes
    for node, uplink in uplinks.items():
        uplink.publisher.add(SourceJoined(f"node{node}", [node], time.time_ns()))
    text = b"".join(LINE % line for line in range(lines))
    gc.freeze()
    while uplinks:
        now = time.monotonic()
        for node in [node for node in uplinks if wake[node] <= now]:
            uplink = uplinks[node]
            publisher, now = uplink.publisher, time.monotonic()
            if publisher.unanswered_seconds(now) or publisher.blocked or written[node] == lines:
                uplink.receive()
            due = min(lines, int((now - _due(start, node, nodes, 0)) * LINES_PER_SECOND + 1))
            due = min(due, written[node] + publisher.room(now) // LINE_BYTES)
            if due > written[node]:
                publisher.write(node * 2, text[written[node] * LINE_BYTES : due * LINE_BYTES], time.time_ns())
                written[node] = due
                if due == lines:
                    publisher.end_stream(node * 2)
                    publisher.add(TaskExited(node, Exit(), time.time_ns()))
                    publisher.finish()
            uplink.flush(now)
            next_line = _due(start, node, nodes, written[node])
            wake[node] = min(
                now + 0.1, max(next_line, now if publisher.room(now) else publisher.deadline(now))
            )
            if publisher.settled:
                uplinks.pop(node).close()
        time.sleep(0.002)


def publishers(nodes):
    lines = (WARM_UP + STEADY + RESTART) * LINES_PER_SECOND
    with fabric("--nodes", 0, "--listen", "127.0.0.1") as made:
        home = Home(str(made.home))
        tcp = CONTACT_FORMAT.loads((made.home / "contact").read_bytes(), "contact")
        contact = replace(tcp, keys=KeyRing(home.keys).owner())
        with Client(contact) as client:
            step = client.call(StartRun(new_token(), "scale", "scale", nodes, 0), StepStarted).step
        controller, start = made.pids("controller"), time.monotonic() + 2
        sender = multiprocessing.get_context("spawn").Process(
            target=_publish, args=[contact, step, nodes, start, lines]
        )
        sender.start()
        expected = b"".join(LINE % line for line in range(lines))
        sizes, seen = [0] * nodes, array("d")
        cpu_before = killed = None
        recovered = {}
        with Catalog(LocalDisk(home.jobs), local_contact(home.runtime)).watch_step(
            step, follow=True
        ) as watch:
            for event in watch:
                now = time.monotonic()
                for item in event.items if isinstance(event, Delivery) else ():
                    assert not isinstance(item, Gap), item
                    if isinstance(item, Output):
                        node, end = item.stream // 2, item.offset + len(item.data)
                        assert item.offset == sizes[node] and item.data == expected[item.offset : end]
                        sizes[node] = end
                        if cpu_before is not None and not killed:
                            seen.extend((now, node, item.offset, end))
                        elif (
                            killed
                            and node not in recovered
                            and _due(start, node, nodes, end // LINE_BYTES - 1) > killed
                        ):
                            recovered[node] = now - killed
                if cpu_before is None and now > start + WARM_UP:
                    cpu_before = cpu_seconds(controller)
                elif not killed and now > start + WARM_UP + STEADY:
                    cpu, memory = cpu_seconds(controller) - cpu_before, peak_mib(controller[0])
                    os.kill(controller[0], signal.SIGKILL)
                    killed = now
        sender.join()
        assert sizes == [len(expected)] * nodes and sender.exitcode == 0
        memory = max(memory, peak_mib(made.pids("controller")[0]))
    delays = [
        1000 * (now - _due(start, node, nodes, line))
        for now, node, first, end in zip(*[iter(seen)] * 4, strict=True)
        for line in range(int(first) // LINE_BYTES, int(end) // LINE_BYTES)
    ]
    name = f"{nodes} publishers"
    return {
        f"{name}: p50 ms": percentile(delays, 50),
        f"{name}: p99 ms (goal under 100)": percentile(delays, 99),
        f"{name}: controller % of a core": 100 * cpu / STEADY,
        f"{name}: controller MiB (goal under 512)": memory,
        f"{name}: s until all are live after a killed controller": max(recovered.values()),
    }


def measure():
    crowds = [publishers(1000) for _ in range(3)]
    medians = {name: statistics.median(each[name] for each in crowds) for name in crowds[0]}
    return local_nodes(6) | local_nodes(64) | publishers(100) | medians
