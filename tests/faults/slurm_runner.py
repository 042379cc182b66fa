"""Random, overlapping faults against the jobs of a real Slurm: batch scripts, allocations and lone sruns.

No job may fail or wait, its own output has each line once, and viewers are told of all that they miss.
As root: python -m tests.faults.slurm_runner COUNT [SEED]
It uses the test cluster in SLURM_PEER_DIR, or else starts one.
"""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from stepwire.daemons.slurm.link import LINK_VARIABLE, NodeLink, from_text, to_text
from stepwire.schemas.wire import Codec
from tests.clusters.conftest import free_port_run
from tests.faults import stream
from tests.faults.rig import LoopDisk, Relay, SmallDisk, daemons
from tests.faults.runner import TASKS, Dealer, ResumingViewer, by_task, main, send
from tests.support import REPO, Fabric, clean_environment, wait_until

LONGEST_PAUSE_SECONDS = 5
_GAP = b"<gap>"
_SCRIPT_LINE = re.compile(rb"script (\d+)\n")
# A task prolog, by which each node gets the address of its relay for that of the collector.
_PROLOG = f"""#!/bin/sh
echo "${LINK_VARIABLE}" >"$0.$SLURM_JOB_ID.$SLURM_PROCID"
until [ -s "$0.$SLURM_JOB_ID.$SLURM_PROCID.relayed" ]; do sleep 0.05; done
echo "export {LINK_VARIABLE}=$(cat "$0.$SLURM_JOB_ID.$SLURM_PROCID.relayed")"
"""
_SCRIPT = """#!/bin/bash
(n=0; until [ -e {stop} ]; do echo script $((n++)); sleep 0.1; done; echo $n >{stop}.script) &
srun {step}
code=$?
wait
exit $code
"""


@contextlib.contextmanager
def own_cluster():
    if folder := os.environ.get("SLURM_PEER_DIR"):
        yield f"{folder}/slurm.conf"
        return
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        env = clean_environment() | {"SLURM_PEER_DIR": folder, "SLURM_PEER_PORT": str(free_port_run(5))}
        try:
            subprocess.run([REPO / "tests/peers/slurm-cluster", "up"], env=env, check=True)
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([REPO / "tests/peers/slurm-cluster", "down"], env=env, check=True)


def losses(shown, lines, what):
    """How many stretches of `lines` are missing with a gap in their place, and how many without.

    No line may come twice or out of order. What is left of a line beside a loss is not looked at.
    """
    numbers = {line: number for number, line in enumerate(lines)}
    found, expected, between = Counter(), 0, b""
    for piece in [*re.findall(b"%b|[^<\n]*\n|[^<\n]+" % _GAP, shown), None]:
        number = len(lines) if piece is None else numbers.get(piece)
        if number is None:
            between += piece
            continue
        assert number >= expected, f"{what}: line {number} came after line {expected - 1}"
        if number > expected:
            found[_GAP in between] += 1
        else:
            assert not between.replace(_GAP, b""), f"{what}: {between[:200]} came before line {number}"
        expected, between = number + 1, b""
    return found[True], found[False]


def shown_in(events, step, task):
    parts = []
    for event in events:
        if event["type"] == "gap" and event["step"] == step and event["task"] in (task, None):
            parts += [_GAP] * (event["stream"] != "stderr")
        elif event["type"] == "line" and (event["step"], event["task"]) == (step, task):
            parts += [event["text"].encode() + b"\n" * (not event["partial"])] * (event["stream"] == "stdout")
    return b"".join(parts)


class SlurmRunner(Dealer):
    kinds = (
        *(
            f"{action} {what}"
            for action in ("kill", "stop")
            for what in ("collector", "keeper", "script", "viewer", "stepd")
        ),
        *("cut link", "black_hole link", "forget link", "fill runtime"),
        *("fill home", "freeze home", "protect home", "delete home"),
    )
    faults_per_step = 42

    def __init__(self, folder, seed, slurm_conf=None):
        super().__init__(folder, seed)
        self.jobs, self.told = Counter(), Counter()
        self.longest_pause = self.longest_ending = 0
        self._slurm_conf = slurm_conf
        self._job_kinds = itertools.islice(itertools.cycle(("sbatch", "salloc", "srun")), seed % 3, None)

    def summary(self):
        return (
            f"jobs {dict(self.jobs)}; {self.checked_bytes:,} bytes; "
            f"longest pause {self.longest_pause:.1f} s, "
            f"longest ending {self.longest_ending:.1f} s; {dict(self.told)}"
        )

    def _set_up(self, stack):
        def own(thing):
            return stack.enter_context(contextlib.closing(thing))

        conf = self._slurm_conf or stack.enter_context(own_cluster())
        short = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # it holds sockets
        self._disks = {"home": own(LoopDisk(self._folder / "home", 64)), "runtime": own(SmallDisk(short, 96))}
        settings = {
            "STEPWIRE_TOTAL_QUOTA": "40M",
            "STEPWIRE_DISK_SHARE": "100",
            "STEPWIRE_LISTEN": "127.0.0.1",
        }
        self._fabric = own(Fabric(self._folder, SLURM_CONF=conf, STEPWIRE_RUNTIME_DIR=str(short), **settings))
        self._prolog = self._fabric.cwd / "prolog"
        self._prolog.write_text(_PROLOG)
        self._prolog.chmod(0o755)
        self._relays, self._job = [], None
        stack.callback(self._clear_away)
        stack.callback(self._mend, float("inf"))

    def _clear_away(self):
        if self._job:
            self._fabric.run(self._job, program="/usr/bin/scancel", check=False)
        while self._relays:
            self._relays.pop().close()

    def _run_step(self, count):
        fabric, kind, stop = self._fabric, next(self._job_kinds), f"stop-{self.dealt.total()}"
        # Half of the jobs meet no fault that may lose anything, so nothing can hide behind an excuse.
        self._lossy, self._before = self.jobs.total() % 2, self.dealt.copy()
        fabric.env["STEPWIRE_STEP_QUOTA"] = "1M" if self._lossy else "32M"
        self._kind, owner = kind, self._submit(kind, stop)
        self._relay_links()
        wait_until(
            lambda: all(by_task(_SCRIPT_LINE.sub(b"", fabric.read("own")))), what="every task's output"
        )
        self._viewer = ResumingViewer(fabric, "json", "logs", "-f", "--json", self._job)
        wait_until(self._viewer.path.read_bytes, what="the follower's first line")
        self._deal(count)
        fabric.touch(stop)  # the job ends amid the last faults
        stopped = time.monotonic()
        # A job waits for no failing disk, and only 3 s for the rest, so the journal may lack its last lines.
        self._lossy |= any(target in self._disks for *_, target in self._mends)
        lasting = (target for target, until in self._busy_until.items() if until > stopped + 2)
        self._lossy |= any(target is not self._viewer for target in lasting)
        while not self._has_ended(owner):
            assert time.monotonic() - stopped < 60, "the job does not end"
            self._pass_time(0.1)
        self.longest_ending = max(self.longest_ending, time.monotonic() - stopped)
        while self._mends:
            self._pass_time(0.1)
        assert "JobState=COMPLETED" in self._slurms_account() and not owner.wait(), fabric.read("complaints")
        self._check(kind, stop)
        wait_until(lambda: not daemons(fabric, "collector") + daemons(fabric, "keeper"), 20, "their end")
        assert not list(self._disks["runtime"].folder.glob("*/job-*")), "the job's runtime folder is left"
        self._clear_away()
        self.jobs[kind] += 1

    def _submit(self, kind, stop):
        fabric, nodes = self._fabric, f"-N{TASKS}"
        step = ["-l", nodes, f"--task-prolog={self._prolog}", sys.executable, stream.__file__, stop]
        (fabric.cwd / "job.sh").write_text(_SCRIPT.format(stop=stop, step=shlex.join(step)))
        with open(fabric.cwd / "own", "wb") as out, open(fabric.cwd / "complaints", "wb") as err:
            if kind == "sbatch":
                return fabric.start("sbatch", nodes, "-o", "own", "-e", "complaints", "job.sh")
            if kind == "srun":
                return fabric.start("srun", *step, stdout=out, stderr=err)
            words = (nodes, "stepwire", "srun", *step)
            return fabric.start(*words, program="/usr/bin/salloc", stdout=out, stderr=err)

    def _relay_links(self):
        for task in range(TASKS):
            pattern = f"prolog.*.{task}"
            (path,) = wait_until(
                lambda: [each for each in self._fabric.cwd.glob(pattern) if each.stat().st_size],  # noqa: B023
                what="a task's start",
            )
            link = Codec(NodeLink).decode(from_text(path.read_text()))
            self._relays.append(relay := Relay(link.contact))
            path.write_text(to_text(replace(link, contact=relay.contact, local_contact=None)))
            path.rename(f"{path}.relayed")
            self._job = path.name.split(".")[1]

    def _slurms_account(self):
        return self._fabric.out("show", "job", self._job, program="/usr/bin/scontrol")

    def _has_ended(self, owner):
        return owner.poll() is not None and not re.search(
            "JobState=(RUNN|COMPLETING)", self._slurms_account()
        )

    def _check(self, kind, stop):
        fabric, dealt = self._fabric, self.dealt - self._before
        written = {}
        for task in range(TASKS):
            count = int(fabric.read(f"{stop}.{task}"))
            written["0", task] = [stream.line(task, number) for number in range(count)]
            self.longest_pause = max(self.longest_pause, float(fabric.read(f"{stop}.{task}.pause")))
        assert self.longest_pause < LONGEST_PAUSE_SECONDS, f"a task waited for {self.longest_pause:.1f} s"
        if kind == "sbatch":
            written["batch", 0] = [b"script %d\n" % n for n in range(int(fabric.read(f"{stop}.script")))]
        self._check_own_output(written)
        self._viewer.process.wait(60)
        journal, verdict = (
            fabric.run(*words, self._job, check=False) for words in (["logs", "--json"], ["verify"])
        )
        said = (verdict.stdout + verdict.stderr + journal.stderr).decode() + self._viewer.complaints()
        assert not re.search("damaged|Traceback", said), said
        self._check_viewer("follower", self._viewer.path.read_bytes(), written, dealt)
        if dealt["delete home"] and not journal.stdout:
            assert journal.returncode and verdict.returncode, said
        else:
            whole = self._check_viewer("journal", journal.stdout, written, dealt)
            assert verdict.returncode == 1 or (whole and verdict.returncode == 0), said
        self.told["jobs not whole"] += bool(verdict.returncode)
        self.checked_bytes += sum(len(line) for lines in written.values() for line in lines)

    def _check_own_output(self, written):
        own = self._fabric.read("own")
        assert [each[0] for each in _SCRIPT_LINE.finditer(own)] == written.get(("batch", 0), [])
        for task, shown in enumerate(by_task(_SCRIPT_LINE.sub(b"", own))):
            # Slurm cuts long lines, and gives each piece a label and a newline.
            found = losses(shown.replace(b";", b";\n"), written["0", task], f"own output of task {task}")
            assert not any(found), f"task {task} lost lines"

    def _check_viewer(self, name, output, written, dealt):
        """Returns whether it has every line."""
        events, whole = [json.loads(line) for line in output.splitlines()], True
        assert not [each for each in events if each["type"] != "line" and "damage" in str(each)], name
        assert all(each["state"] == "COMPLETED" for each in events if each["type"] == "end"), events[-2:]
        for (step, task), lines in written.items():
            what = f"{name} of {self._job}.{step}, task {task}"
            marked, unmarked = losses(shown_in(events, step, task), lines, what)
            notices = [each for each in events if each["type"] == "notice" and each["step"] == step]
            assert not unmarked or any(each["kind"] in ("cut", "unfinished") for each in notices), (
                f"{what}: lines are lost unannounced. {notices} {self._viewer.complaints()}"
            )
            assert self._lossy or not marked + unmarked, f"{what}: lines are lost for no reason. {notices}"
            self.told[f"announced losses in the {name}"] += marked + unmarked
            whole = whole and not marked + unmarked
        return whole

    def _plan(self, action, what):
        rng = self._rng
        seconds = rng.uniform(4, 8) if rng.random() < 0.15 else rng.uniform(0.05, 1.5)
        if what == "link":
            relay = rng.choice(self._relays)
            if action == "forget":
                return relay, relay.forget, relay.mend, 0, 7
            return relay, getattr(relay, action), relay.mend, seconds, 0.5
        if what in self._disks:
            disk = self._disks[what]
            if what == "runtime" and self._kind == "sbatch" and not self._lossy:
                return None
            if action == "fill":
                return what, disk.fill, disk.mend, seconds, 0.5
            if action == "freeze":
                return what, disk.freeze, disk.thaw, seconds, 0.5
            if action == "protect":
                return what, partial(disk.remount, "ro"), partial(disk.remount, "rw"), seconds, 0.5
            delete = partial(shutil.rmtree, disk.folder / "slurm", ignore_errors=True)
            return (what, delete, lambda: None, 0, 0.5) if self._lossy else None
        if what == "viewer":
            target, processes = self._viewer, self._viewer.processes()
            if action == "kill":
                return target, target.kill, target.restart, seconds, 1
        elif found := daemons(self._fabric, what):
            processes = [target := rng.choice(found)]
        else:
            return None
        if (action, what) == ("kill", "stepd") and (
            not self._lossy or (self.dealt - self._before)["kill stepd"]
        ):
            return None
        rest = 2 if what == "stepd" else 0  # two stops in a row would be one that it cannot end by itself
        number = signal.SIGKILL if action == "kill" else signal.SIGSTOP
        return (
            target,
            partial(send, processes, number),
            partial(send, processes, signal.SIGCONT),
            seconds,
            rest,
        )


if __name__ == "__main__":
    main(SlurmRunner)
