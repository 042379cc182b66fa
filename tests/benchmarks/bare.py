"""Stand-ins for a launcher of four tasks, each doing only a part that Stepwire cannot leave out.

usage: bare.py pipes|disk|relay TASK
"""

import fcntl
import os
import subprocess
import sys
import tempfile
import threading
import time

TASKS = 4
MIB = 1 << 20


def start(task):
    process = subprocess.Popen([task], stdout=subprocess.PIPE)
    fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, MIB)
    return process


def pipes(task):
    """Gives each task a pipe, and passes on what it holds every 20 ms."""
    running = [start(task) for _ in range(TASKS)]
    while running:
        time.sleep(0.02)
        for process in list(running):
            if not os.write(1, os.read(process.stdout.fileno(), MIB)):
                running.remove(process)


def disk(task):
    """A thread for each task copies its output to stdout, and to files of 16 MiB, each synced when full."""
    folder = tempfile.mkdtemp(dir=".")

    def copy(process):
        data = True
        while data:
            fd, size = tempfile.mkstemp(dir=folder)[0], 0
            while size < 16 * MIB and (data := os.read(process.stdout.fileno(), MIB // 2)):
                size += os.write(fd, data)
                os.write(1, data)
            threading.Thread(target=os.fsync, args=[fd]).start()

    threads = [threading.Thread(target=copy, args=[start(task)]) for _ in range(TASKS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def relay(task):
    """Three Python processes joined by ZeroMQ, the middle one writing a file. No protocol."""
    import zmq

    def socket(kind, name, bind):
        made = zmq.Context.instance().socket(kind)
        (made.bind if bind else made.connect)(f"ipc://{folder}/{name}")
        return made

    def node():
        onward, process = socket(zmq.PUSH, "hub", False), start(task)
        while data := os.read(process.stdout.fileno(), MIB):
            onward.send(data)
        onward.send(b"")
        onward.close()

    def pass_on(source, *sinks):
        for _ in range(TASKS):
            while data := source.recv():
                for sink in sinks:
                    sink(data)
        source.close()

    def hub():
        onward = socket(zmq.PUSH, "viewer", False)
        with open(f"{folder}/journal", "wb", buffering=0) as file:
            pass_on(socket(zmq.PULL, "hub", True), file.write, onward.send)
        for _ in range(TASKS):
            onward.send(b"")
        onward.close()

    with tempfile.TemporaryDirectory() as folder:
        for role in [hub, *[node] * TASKS]:
            if not os.fork():
                role()
                zmq.Context.instance().term()
                os._exit(0)
        pass_on(socket(zmq.PULL, "viewer", True), lambda data: os.write(1, data))


if __name__ == "__main__":
    {"pipes": pipes, "disk": disk, "relay": relay}[sys.argv[1]](sys.argv[2])
