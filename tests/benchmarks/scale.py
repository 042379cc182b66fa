"""Many nodes: real local ones, and then real publishers on TCP with CURVE, many to a process."""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
from array import array

import zmq
from msgspec.structs import replace

from stepwire.daemons.host import processes
from stepwire.daemons.host.home import Home
from stepwire.daemons.host.settings import local_contact
from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.fabric.net.client import Client, RemoteFiles, new_token
from stepwire.fabric.net.keys import CONTACT_FORMAT, KeyRing
from stepwire.fabric.net.uplink import Uplink
from stepwire.fabric.publisher import Publisher
from stepwire.fabric.subscriber import Delivery, Gap
from stepwire.schemas.contact import Identity
from stepwire.schemas.frames import Exit, Output, SourceJoined, TaskExited
from stepwire.schemas.messages import StartRun, StepStarted
from tests.benchmarks.harness import cpu_seconds, fabric, percentile, thread_cpu_seconds
from tests.support import peak_mib

_SPAWNING = multiprocessing.get_context("spawn")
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
    uplinks = {
        node: Uplink(contact, Publisher(step, node, time.monotonic()), time.monotonic())
        for node in range(nodes)
    }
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


def _frames(catalog, step, nodes, lines):
    """Follows the step and checks every byte. Yields the time, the node, and its first and last line."""
    expected, sizes = b"".join(LINE % line for line in range(lines)), [0] * nodes
    with catalog.watch_step(step, follow=True) as watch:
        for event in watch:
            now = time.monotonic()
            for item in event.items if isinstance(event, Delivery) else ():
                assert not isinstance(item, Gap), item
                if isinstance(item, Output):
                    node, end = item.stream // 2, item.offset + len(item.data)
                    assert item.offset == sizes[node] and item.data == expected[item.offset : end]
                    sizes[node] = end
                    yield now, node, item.offset // LINE_BYTES, end // LINE_BYTES - 1
    assert sizes == [len(expected)] * nodes


def _view_from_afar(contact, step, nodes, start, lines):
    """Returns the longest time that any line took, once all had connected."""
    frames = _frames(Catalog(RemoteFiles(Client(contact)), contact), step, nodes, lines)
    return max(
        now - _due(start, node, nodes, first)
        for now, node, first, _ in frames
        if first > WARM_UP * LINES_PER_SECOND
    )


@contextlib.contextmanager
def _crowd(nodes, seconds):
    """Yields the fabric, its contact without keys, and the arguments that describe the running step."""
    with fabric("--nodes", 0, "--listen", "127.0.0.1") as made:
        tcp = CONTACT_FORMAT.loads((made.home / "contact").read_bytes(), "contact")
        contact = replace(tcp, keys=KeyRing(Home(str(made.home)).keys).owner())
        with Client(contact) as client:
            step = client.call(StartRun(new_token(), "scale", "scale", nodes, 0), StepStarted).step
        work = step, nodes, time.monotonic() + 3, seconds * LINES_PER_SECOND
        sender = _SPAWNING.Process(target=_publish, args=[contact, *work])
        sender.start()
        yield made, tcp, work
        sender.join()
        assert sender.exitcode == 0


def remote_viewers(nodes, viewers):
    with _crowd(nodes, WARM_UP + STEADY) as (made, tcp, work), _SPAWNING.Pool(viewers) as pool:
        keys = KeyRing(Home(str(made.home)).keys).issue(Identity("viewer", "colleague"))
        controller = made.pids("controller")
        watching = pool.starmap_async(_view_from_afar, [(replace(tcp, keys=keys), *work)] * viewers, 1)
        time.sleep(max(0, work[2] + WARM_UP - time.monotonic()))
        loop = -thread_cpu_seconds(controller[0])
        time.sleep(STEADY)
        loop += thread_cpu_seconds(controller[0])
        behind = max(watching.get(120))
    name = f"{nodes} publishers, remote viewers: {viewers}"
    return {
        f"{name}: longest delay of a line, ms": 1000 * behind,
        f"{name}: collector's loop, % of a core": 100 * loop / STEADY,
    }


def publishers(nodes):
    with _crowd(nodes, WARM_UP + STEADY + RESTART) as (made, _, (step, _, start, lines)):
        home, controller = Home(str(made.home)), made.pids("controller")
        seen, recovered = array("d"), {}
        cpu_before = killed = None
        catalog = Catalog(LocalDisk(home.jobs), local_contact(home.runtime))
        for now, node, first, last in _frames(catalog, step, nodes, lines):
            if cpu_before is not None and not killed:
                seen.extend((now, node, first, last))
            elif killed and node not in recovered and _due(start, node, nodes, last) > killed:
                recovered[node] = now - killed
            if cpu_before is None and now > start + WARM_UP:
                cpu_before = cpu_seconds(controller)
            elif not killed and now > start + WARM_UP + STEADY:
                cpu, memory = cpu_seconds(controller) - cpu_before, peak_mib(controller[0])
                os.kill(controller[0], signal.SIGKILL)
                killed = now
        memory = max(memory, peak_mib(made.pids("controller")[0]))
    delays = [
        1000 * (now - _due(start, node, nodes, line))
        for now, node, first, last in zip(*[iter(seen)] * 4, strict=True)
        for line in range(int(first), int(last) + 1)
    ]
    name = f"{nodes} publishers"
    return {
        f"{name}: p50 ms": percentile(delays, 50),
        f"{name}: p99 ms": percentile(delays, 99),
        f"{name}: controller % of a core": 100 * cpu / STEADY,
        f"{name}: controller MiB": memory,
        f"{name}: s until all are live after a killed controller": max(recovered.values()),
    }


def measure():
    figures = local_nodes(6) | local_nodes(64) | publishers(100) | publishers(1000)
    return figures | remote_viewers(1000, 1) | remote_viewers(1000, 8)
