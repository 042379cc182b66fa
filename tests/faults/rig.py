"""Links, disks and clocks that a test can break. All of them are the test's own."""

import contextlib
import os
import select
import socket
import struct
import subprocess
import threading

import psutil
from msgspec.structs import replace

from stepwire.fabric.net import sockets
from stepwire.fabric.net.keys import CONTACT_FORMAT, KeyRing, key_text
from stepwire.schemas.contact import Identity
from tests.support import wait_until

_SITECUSTOMIZE = """
import mmap, struct, time
with open(__file__ + ".offset", "rb") as file:
    offset = mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)
real_ns = time.time_ns
time.time_ns = lambda: real_ns() + struct.unpack_from("q", offset)[0] * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


def contact_for(fabric, role, name):
    """A new key to a fabric that listens on TCP."""
    contact = CONTACT_FORMAT.loads((fabric.home / "contact").read_bytes(), "contact")
    return replace(contact, keys=KeyRing(str(fabric.home / "keys")).issue(Identity(role, name)))


@contextlib.contextmanager
def connected(kind, endpoint, contact):
    with sockets.connect(kind, getattr(contact, endpoint), contact)[0] as raw:
        yield raw


def key_file(fabric, name, contact):
    path = fabric.cwd / f"{name}.key"
    path.write_text(key_text(contact))
    return str(path)


def start_agent(fabric, node, contact):
    """Returns the agent's keeper, once the node is up."""
    keeper = fabric.start("agent", "--key", key_file(fabric, node, contact), "--node", node, "--cpus", 2)
    wait_until(lambda: fabric.pids("agent", node), what=f"the agent of {node}")
    return keeper


def daemons(fabric, role):
    """This fabric's daemons of one role, found without asking its controller."""
    found = []
    for process in fabric.processes():
        with contextlib.suppress(psutil.Error):
            if process.name().startswith(f"stepwire-{role}"[:15]):
                found.append(process)
    return found


class Relay:
    """Stands between one client and the three ports of a fabric on the loopback interface."""

    def __init__(self, contact):
        self._ports = {}
        self._peers = {}
        self._forgotten = set()
        self._refusing = self._closed = False
        self._lock = threading.RLock()
        self._flowing = threading.Event()
        self._flowing.set()
        endpoints = {}
        for name in ("control", "ingest", "feed"):
            listener = socket.create_server(("127.0.0.1", 0))
            self._ports[listener] = int(getattr(contact, name).rpartition(":")[2])
            endpoints[name] = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        self.contact = replace(contact, **endpoints)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def cut(self):
        """Breaks every connection, with whatever was under way, and takes no new one."""
        with self._lock:
            self._refusing = True
            for end in self._peers:
                _hang_up(end)

    def black_hole(self):
        """Nothing passes, and nobody is told."""
        self._flowing.clear()

    def forget(self):
        """As a firewall that loses its table: today's connections stay silent for good, new ones work."""
        with self._lock:
            self._forgotten = set(self._peers)

    def mend(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self._closed = True
        self.cut()
        self._flowing.set()
        self._thread.join()
        for listener in self._ports:
            listener.close()

    def _serve(self):
        while not self._closed:
            for listener in select.select(list(self._ports), [], [], 0.1)[0]:
                self._flowing.wait()
                self._join(listener.accept()[0], self._ports[listener])

    def _join(self, near, port):
        with self._lock:
            try:
                if self._refusing:
                    raise ConnectionRefusedError
                far = socket.create_connection(("127.0.0.1", port))
            except OSError:
                near.close()
                return
            self._peers |= {near: far, far: near}
            for end in (near, far):
                threading.Thread(target=self._pump, args=[end, self._peers[end]], daemon=True).start()

    def _pump(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self._flowing.wait()
                if source not in self._forgotten:
                    target.sendall(data)
        self._flowing.wait()
        with self._lock:
            if source not in self._forgotten:
                _hang_up(target)
            del self._peers[source]
            if target not in self._peers:
                source.close()
                target.close()


def _hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


class SmallDisk:
    """A tmpfs on a folder of the test's own. Mounting it takes root."""

    def __init__(self, folder, mebibytes):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        mount = ["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m,mode=700", "stepwire-test", folder]
        self.mounted = subprocess.run(mount, capture_output=True).returncode == 0

    def fill(self):
        assert self.mounted
        with open(self.folder / "ballast", "ab") as file:
            size, step = 0, 1 << 24
            while step >= 4096:
                try:
                    os.posix_fallocate(file.fileno(), size, step)
                    size += step
                except OSError:
                    step //= 2

    def mend(self):
        (self.folder / "ballast").unlink()

    def close(self):
        if self.mounted:
            subprocess.run(["umount", "--lazy", self.folder], check=True)


class LoopDisk(SmallDisk):
    """An ext4 in a file of the test's own. Unlike a tmpfs, it can be frozen."""

    def __init__(self, folder, mebibytes):
        self.folder, image = folder, folder.with_suffix(".image")
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", image, f"{mebibytes}m"], capture_output=True)
        mount = ["mount", "-o", "loop,noatime", image, folder]
        self.mounted = subprocess.run(mount, capture_output=True).returncode == 0

    def freeze(self):
        assert self.mounted  # or this would freeze the disk around it
        subprocess.run(["fsfreeze", "--freeze", self.folder], check=True)

    def thaw(self):
        subprocess.run(["fsfreeze", "--unfreeze", self.folder], check=True)

    def remount(self, mode):
        """It is refused while a file is open for writing."""
        command = ["mount", "-o", f"remount,{mode}", self.folder]
        wait_until(lambda: not subprocess.run(command, capture_output=True).returncode, 10, "a remount")


class WallClock:
    """Moves the time of day for the Python processes that have `env`, and for no others."""

    def __init__(self, folder):
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
        self._offset = folder / "sitecustomize.py.offset"
        self._offset.write_bytes(bytes(8))
        self.env = {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}

    def jump(self, seconds):
        with open(self._offset, "r+b") as file:
            file.write(struct.pack("q", seconds))
