"""Random, overlapping faults against real processes, while three nodes write checksummed streams.

One node is local and two are behind relays. The owning srun, three viewers and a logger must each
end up with every byte once. As root: python -m tests.faults.runner COUNT [SEED]
"""

import contextlib
import heapq
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

from tests.faults import stream
from tests.faults.rig import Relay, SmallDisk, WallClock, contact_for, daemons, key_file, start_agent
from tests.support import Fabric, wait_until

TASKS = 3
_REST_SECONDS = 2.0
"""Between two faults of one link, or together they would be a dead node."""
KINDS = (
    *(
        f"{action} {what}"
        for action in ("kill", "stop")
        for what in ("controller", "agent", "logger", "viewer")
    ),
    *("stop stepd", "cut link", "black_hole link", "forget link", "jump clock", "fill home", "fill output"),
)


def send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def by_task(labelled):
    """Without line ends, since a line that a fault has held up for long is continued under a new label."""
    parts = [[] for _ in range(TASKS)]
    for line in labelled.split(b"\n"):
        label, found, text = line.partition(b": ")
        if found:
            parts[int(label)].append(text)
        else:
            assert len(line) < 2, f"a line without a label: {line[:80]}"
    return [b"".join(each) for each in parts]


class Viewer:
    def __init__(self, fabric, name, *args, env=None):
        self.name, self._fabric, self._args, self._env = name, fabric, args, env
        self.path = fabric.cwd / f"{name}.out"
        self.path.write_bytes(b"")
        self.fragments = []
        """What it had shown each time that it was killed."""
        self.start()

    def start(self, *more):
        with open(self.path, "ab") as out, open(self.path.with_suffix(".err"), "ab") as err:
            self.process = self._fabric.start(*self._args, *more, stdout=out, stderr=err, env=self._env)

    def processes(self):
        found = []
        for process in self._fabric.processes():
            with contextlib.suppress(OSError):
                if os.path.samefile(f"/proc/{process.pid}/fd/1", self.path):
                    found.append(process)
        return found

    def kill(self):
        assert self.process.poll() is None, (
            f"{self.name} left with {self.process.poll()}: {self.complaints()}"
        )
        self.process.kill()
        self.process.wait()
        wait_until(lambda: not self.processes(), what=f"the end of {self.name}")

    def restart(self):
        self.fragments.append(self.shown())
        self.path.write_bytes(b"")
        self.start()

    def shown(self):
        return by_task(self.path.read_bytes())

    def complaints(self):
        return self.path.with_suffix(".err").read_text()[-2000:]

    def check(self, written):
        assert self.process.wait(120) == 0, f"{self.name} failed: {self.complaints()}"
        for task, whole in enumerate(data.replace(b"\n", b"") for data in written):
            assert self.is_all(self.shown()[task], whole), f"{self.name} differs for task {task}"
            assert all(each[task] in whole for each in self.fragments), (
                f"{self.name} differed for task {task}"
            )

    def is_all(self, shown, whole):
        return shown == whole


class LateViewer(Viewer):
    def is_all(self, shown, whole):
        return whole.endswith(shown) and shown.count(b";") >= min(1000, whole.count(b";"))


class ResumingViewer(Viewer):
    def restart(self):
        whole = self.path.read_bytes().split(b"\n")[:-1]
        self.path.write_bytes(b"".join(line + b"\n" for line in whole))
        self.start(*(["--cursor", json.loads(whole[-1])["cursor"]] if whole else []))

    def shown(self):
        events = [json.loads(line) for line in self.path.read_bytes().splitlines()]
        lines = [event for event in events if event["type"] == "line"]
        return ["".join(each["text"] for each in lines if each["task"] == n).encode() for n in range(TASKS)]


class Dealer:
    """Deals the faults that a subclass plans, to the steps that it runs."""

    kinds = ()
    faults_per_step = 100

    def __init__(self, folder, seed):
        self.dealt = Counter()
        self.checked_bytes = 0
        self._folder = folder
        self._rng = random.Random(seed)
        self._mends = []
        self._busy_until = {}
        self._kinds = []
        self._misses = 0

    def run(self, count):
        with contextlib.ExitStack() as stack:
            self._set_up(stack)
            while (left := count - self.dealt.total()) > 0:
                self._run_step(min(left, self.faults_per_step))

    def summary(self):
        return f"{self.checked_bytes:,} bytes reached each reader once and in order"

    def _deal(self, count):
        goal = self.dealt.total() + count
        while self.dealt.total() < goal:
            self._strike()
            self._pass_time(self._rng.uniform(0, 0.6))

    def _pass_time(self, seconds):
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            time.sleep(min(0.02, end - now))
            self._mend(time.monotonic())

    def _mend(self, now):
        while self._mends and self._mends[0][0] <= now:
            heapq.heappop(self._mends)[2]()

    def _strike(self):
        """Deals from a shuffled deck, so that a short run has every kind too."""
        if not self._kinds or self._misses > 2:  # what is left may have no target in this job
            self._kinds = self._rng.sample(self.kinds, len(self.kinds))
        self._misses += 1
        now, spare = time.monotonic(), self._rng.sample(self.kinds, len(self.kinds))
        for kind in self._kinds * 2 + (spare if len(self._kinds) < 4 else []):
            if fault := self._plan(*kind.split(" ", 1)):
                target, strike, mend, seconds, rest = fault
                if now > self._busy_until.get(target, 0) and all(each[3] != target for each in self._mends):
                    strike()
                    self._busy_until[target] = now + seconds + rest
                    heapq.heappush(self._mends, (now + seconds, self.dealt.total(), mend, target))
                    self._kinds = [each for each in self._kinds if each != kind]
                    self.dealt[kind] += 1
                    self._misses = 0
                    return


class Runner(Dealer):
    kinds = KINDS

    def _set_up(self, stack):
        def own(thing):
            return stack.enter_context(contextlib.closing(thing))

        self._disks = {name: own(SmallDisk(self._folder / name, 64)) for name in ("home", "output")}
        self._clock = WallClock(self._folder / "clock")
        relays = stack.enter_context(contextlib.ExitStack())
        self._fabric = fabric = own(
            Fabric(self._folder, STEPWIRE_KEEP_STEPS="2", STEPWIRE_DISK_SHARE="100", **self._clock.env)
        )
        fabric.run("up", "--nodes", 1, "--listen", "127.0.0.1")
        self._relays = {}
        for role, name in (("node", "n2"), ("node", "n3"), ("viewer", "far")):
            self._relays[name] = relay = Relay(contact_for(fabric, role, name))
            relays.callback(relay.close)
            if role == "node":
                start_agent(fabric, name, relay.contact)
        stack.callback(fabric.run, "down", check=False)  # while the remote agents can still hear it
        stack.callback(self._mend, float("inf"))

    def _run_step(self, count):
        fabric, stop = self._fabric, f"stop-{self.dealt.total()}"
        owner = Viewer(fabric, "srun", "srun", "-l", f"-N{TASKS}", sys.executable, stream.__file__, stop)
        wait_until(lambda: all(owner.shown()), what="output of every task")
        step, files = fabric.running_step(), self._disks["output"].folder
        fabric.run("forward", step, "-o", f"{files}/%t")
        far = {"STEPWIRE_KEY": key_file(fabric, "far", self._relays["far"].contact)}
        self._viewers = [
            owner,
            LateViewer(fabric, "sattach", "sattach", "-l", step),
            Viewer(fabric, "remote", "logs", "-f", "--label-format", "{task}: ", step, env=far),
            ResumingViewer(fabric, "json", "logs", "-f", "--json", step),
        ]
        self._deal(count)
        fabric.touch(stop)  # the step ends amid the last faults
        while self._mends:
            self._pass_time(0.1)
        assert owner.process.wait(120) == 0, owner.complaints()
        written = [stream.lines(task, 0, int(fabric.read(f"{stop}.{task}"))) for task in range(TASKS)]
        for viewer in self._viewers:
            viewer.check(written)
        wait_until(lambda: not fabric.pids("logger"), what="the logger to finish")
        assert [(files / str(task)).read_bytes() for task in range(TASKS)] == written, "the files differ"
        fabric.run("verify", step)
        self.checked_bytes += sum(map(len, written))

    def _plan(self, action, what):
        """The target, how to break and to mend it, for how long, and how long to leave it alone after."""
        rng = self._rng
        seconds = rng.uniform(0.05, 1.5)
        if what == "link":
            relay = rng.choice(list(self._relays.values()))
            if action == "forget":
                return relay, relay.forget, relay.mend, 0, 5 + _REST_SECONDS
            seconds = rng.uniform(3, 6) if rng.random() < 0.05 else seconds
            return relay, getattr(relay, action), relay.mend, seconds, _REST_SECONDS
        if action == "fill":
            return what, self._disks[what].fill, self._disks[what].mend, seconds, 0.5
        if action == "jump":
            return what, partial(self._clock.jump, rng.randint(-(10**7), 10**7)), lambda: None, 0, 0
        if what == "viewer":
            target = rng.choice(self._viewers[action == "kill" :])
            if action == "kill":
                return target, target.kill, target.restart, seconds, 1
            processes = target.processes()
        elif found := daemons(self._fabric, what):
            target = rng.choice(found)
            processes = [target]
        else:
            return None
        number = signal.SIGKILL if action == "kill" else signal.SIGSTOP
        return target, partial(send, processes, number), partial(send, processes, signal.SIGCONT), seconds, 0


def main(kind):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        runner = kind(Path(scratch), int(sys.argv[2]) if len(sys.argv) > 2 else 0)
        runner.run(int(sys.argv[1]))
    for fault, times in sorted(runner.dealt.items()):
        print(f"{times:5} {fault}")
    print(f"{runner.dealt.total()} faults in {time.monotonic() - started:.0f} s; {runner.summary()}")


if __name__ == "__main__":
    main(Runner)
