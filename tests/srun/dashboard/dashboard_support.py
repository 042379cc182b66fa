"""Journals made without agents, and the dashboard under Textual's pilot and in a real terminal."""

import asyncio
import fcntl
import os
import select
import struct
import termios
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pyte

from stepwire.daemons.store.catalog import Catalog
from stepwire.fabric.collector import Collector
from stepwire.fabric.journal.disk import LocalDisk, replace_file
from stepwire.fabric.publisher import Publisher
from stepwire.schemas.frames import SourceJoined
from stepwire.schemas.ids import StepKey
from stepwire.schemas.jobs import Job
from stepwire.schemas.steps import Placement, StepInfo
from stepwire.schemas.stored import JOB_FORMAT, StoredJob
from stepwire.srun.dashboard.app import Dashboard


class Stage:
    """Step 1.0, with one task on each node, written by the real publisher and collector."""

    def __init__(self, folder, nodes, **sizes):
        job = Job(id=1, name="[b]staged", user="u", kind="srun", state="RUNNING", started_ns=time.time_ns())
        replace_file(f"{folder}/1/job", JOB_FORMAT.dumps(StoredJob(job=job)))
        self.backend = SimpleNamespace(catalog=lambda: Catalog(LocalDisk(str(folder))))
        self.collector = Collector(LocalDisk(str(folder)), Mock(), **sizes)
        key = StepKey(1, 0)
        info = StepInfo(key=key, name="staged", task_count=nodes, started_ns=time.time_ns())
        self.step = self.collector.open(info, [Placement(f"n{task + 1}", (task,)) for task in range(nodes)])
        self._publishers = [Publisher(key, task, 0) for task in range(nodes)]
        for task in range(nodes):
            self.add(task, SourceJoined(f"n{task + 1}", [task], time.time_ns()))

    def add(self, task, *frames):
        for frame in frames:
            self._publishers[task].add(frame)
        for message in self._publishers[task].outgoing(0):
            self.collector.receive(message, time.time_ns())

    def write(self, task, data, channel=0, rank=None):
        self._publishers[task].write(task * 2 + channel, data, time.time_ns(), rank=rank)
        self.add(task)


class Seat:
    def __init__(self, pilot):
        self.pilot = pilot

    @property
    def text(self):
        return "\n".join(row.text for row in self.pilot.app.canvas.sheet.rows)

    @property
    def _body(self):
        """Without the findings, which quote a task's last line once it has been silent for a while."""
        return "\n".join(row for row in self.text.split("\n") if not row.startswith(" ◆"))

    async def see(self, *texts, without=(), after=""):
        await self.pilot.press(*after.split())
        deadline = time.monotonic() + 60
        while not all(text in self.text for text in texts) or any(text in self._body for text in without):
            assert time.monotonic() < deadline and self.pilot.app.is_running, (
                f"{texts} {without}\n{self.text}"
            )
            await asyncio.sleep(0.02)

    async def click(self, text):
        y, row = next((y, row) for y, row in enumerate(self.text.split("\n")) if text in row)
        await self.pilot.click(offset=(row.index(text), y))


@asynccontextmanager
async def seated(backend, *target, size=(120, 30)):
    async with Dashboard(backend, *target).run_test(size=size) as pilot:
        yield Seat(pilot)


class Terminal:
    def __init__(self, fabric, *args, size=(80, 24), command="dashboard"):
        self.screen = pyte.Screen(*size)
        self.received = b""
        self._stream = pyte.ByteStream(self.screen)
        self._fd, child = os.openpty()
        self.resize(*size)
        env = {"TERM": "xterm-256color", "COLUMNS": "", "LINES": ""}
        self.process = fabric.start(command, *args, stdin=child, stdout=child, stderr=child, env=env)
        os.close(child)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._fd, keys)

    def read(self, seconds):
        """What has arrived; None once the dashboard has closed the terminal."""
        try:
            return os.read(self._fd, 1 << 20) if select.select([self._fd], [], [], seconds)[0] else b""
        except OSError:
            return None

    def see(self, *texts):
        deadline = time.monotonic() + 60
        while not all(text in "\n".join(self.screen.display) for text in texts):
            data = self.read(0.1)
            assert data is not None and time.monotonic() < deadline, "\n".join(self.screen.display)
            self.received += data
            self._stream.feed(data)

    def close(self):
        """Waits for the dashboard to end, and returns its exit code."""
        deadline = time.monotonic() + 60
        while self.read(0.1) is not None:
            assert time.monotonic() < deadline
        os.close(self._fd)
        return self.process.wait(60)
