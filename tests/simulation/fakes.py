"""A clock, a link and a disk that misbehave as a seed tells them to."""

import errno
import heapq
import itertools


class Crash(BaseException):
    """The collector's process dies here."""


class Clock:
    def __init__(self):
        self.now = 0.0
        self.wall_offset = 1e9
        self._events = []
        self._order = itertools.count()

    @property
    def wall_ns(self):
        return int((self.now + self.wall_offset) * 1e9)

    def after(self, seconds, action, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, args))

    def advance(self):
        self.now, _, action, args = heapq.heappop(self._events)
        action(*args)


class Link:
    """Drops, delays, doubles and reorders until `calm_at`. A partition drops everything."""

    def __init__(self, clock, rng, calm_at):
        self._clock, self._random, self._calm_at = clock, rng.random, calm_at
        self._loss, self._doubling, self._lateness = (rng.choice((0, 0.03, 0.2)) for _ in range(3))
        self._cut_until = 0

    def cut(self, seconds):
        self._cut_until = self._clock.now + seconds

    def send(self, deliver, *args):
        clock, random = self._clock, self._random
        if clock.now < self._cut_until:
            return
        if clock.now >= self._calm_at:
            clock.after(0.001, deliver, *args)
        elif random() >= self._loss:
            clock.after(random() if random() < self._lateness else 0.001, deliver, *args)
            if random() < self._doubling:
                clock.after(random(), deliver, *args)


class MemoryDisk:
    def __init__(self):
        self.files = {}

    def names(self, folder):
        return [path[len(folder) + 1 :] for path in self.files if path.startswith(folder + "/")]

    def read(self, path, offset, size):
        return bytes(self.files.get(path, b"")[offset : offset + size])

    def size(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return len(self.files[path])

    def append(self, path, parts):
        self.files.setdefault(path, bytearray()).extend(b"".join(parts))

    def truncate(self, path, size):
        del self.files[path][size:]

    def rename(self, path, new_path):
        self.files[new_path] = self.files.pop(path)

    def remove(self, path):
        self.files.pop(path, None)

    def close(self, path):
        pass


class FaultyDisk(MemoryDisk):
    """Any change can be the last before a crash. `meanwhile` runs while a write is half done."""

    def __init__(self, rng, meanwhile):
        super().__init__()
        self.crash_rate = 0
        self.free_bytes = float("inf")
        self._rng, self._meanwhile = rng, meanwhile

    def append(self, path, parts):
        data, luck = b"".join(parts), self._rng.random()
        file = self.files.setdefault(path, bytearray())
        if len(data) > self.free_bytes:
            file += data[: self.free_bytes]
            self._meanwhile()
            raise OSError(errno.ENOSPC, "No space left on device")
        self.free_bytes -= len(data)
        if luck < self.crash_rate:
            file += data[: self._rng.choice((0, len(data), self._rng.randrange(len(data))))]
            raise Crash
        if luck > 0.95:
            half = self._rng.randrange(len(data))
            file += data[:half]
            self._meanwhile()
            data = data[half:]
        file += data

    def truncate(self, path, size):
        self._change(super().truncate, path, size)

    def rename(self, path, new_path):
        self._change(super().rename, path, new_path)

    def remove(self, path):
        self._change(super().remove, path)

    def _change(self, change, *args):
        luck = self._rng.random()
        if luck >= self.crash_rate * 2:
            change(*args)
        if luck < self.crash_rate * 4:
            raise Crash


class SlowFiles:
    """A reader's view of a disk: `meanwhile` may run before any look."""

    def __init__(self, disk, meanwhile):
        self._disk, self._meanwhile = disk, meanwhile

    def names(self, folder):
        self._meanwhile()
        return self._disk.names(folder)

    def read(self, path, offset, size):
        self._meanwhile()
        return self._disk.read(path, offset, size)
