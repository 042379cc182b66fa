"""Following a script's output file, into which steps write too."""

import contextlib
import gc
import os
import random
import subprocess
import sys

import pytest

from stepwire.daemons.node.echo import (
    DIRECT,
    ECHO_VARIABLE,
    PIPED,
    RECORD,
    RING_RECORDS,
    Echo,
    echo_variables,
    records_folder,
    reopen_for_reading,
)
from stepwire.daemons.node.script_output import ScriptOutput
from stepwire.srun.shims import install_shims, keeping_commands
from tests.faults.rig import SmallDisk
from tests.support import clean_environment, need


@pytest.fixture(autouse=True)
def _close_what_followers_leave(tmp_path):
    """A follower keeps its descriptors until its process ends, and here hundreds share one."""
    before = set(os.listdir("/proc/self/fd"))
    yield
    gc.collect()
    for fd in set(os.listdir("/proc/self/fd")) - before:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith((str(tmp_path), "anon_inode:inotify")):
                os.close(int(fd))


class Job:
    """Stands in for the publisher as well."""

    def __init__(self, folder):
        self.path, self.folder = folder / "out", str(folder / "echo")
        self.path.write_bytes(b"an earlier attempt\n")
        self.fd = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        self.environ = {ECHO_VARIABLE: self.folder}
        echo_variables(self.folder, [self.fd])
        self.files = {0: reopen_for_reading(self.fd), 1: reopen_for_reading(self.fd)}
        self.output = ScriptOutput(self.files, self.folder)
        self.published, self.notices, self.now = b"", [], 0

    def room(self, now):
        return 1000

    def write(self, stream, data, time_ns):
        assert stream == 0
        self.published += data

    def add(self, notice):
        self.notices.append(notice.text)

    def end_stream(self, stream):
        pass

    def step(self):
        return Echo.for_descriptor(self.fd, self.environ)

    def print(self, data, echo=None):
        if echo:
            echo.note([data[:3], memoryview(data)[3:]])
        os.write(self.fd, data)

    def pump(self, seconds=0):
        self.now += seconds
        for _ in range(3):
            self.output.pump(self, None, self.now)
        return self.published

    def finish(self):
        self.output.finish()
        while not self.output.finished:
            self.pump()
        return self.published

    def shell(self, script):
        step = "import os; from stepwire.daemons.node.echo import Echo; import time\n"
        step += "echo = Echo.for_descriptor(1, os.environ); echo and echo.note([b'step\\n']); print('step')"
        env = os.environ | self.environ | {"PYTHON": sys.executable, "STEP": step}
        script = f'step() {{ "$PYTHON" -c "$STEP"; }}; {script}'
        subprocess.run(["bash", "-c", script], env=env, stdout=self.fd, cwd=self.path.parent, check=True)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize(
    "script, own",
    [
        ("echo step; printf 'a: '; step; echo step", b"step\na: step\n"),
        ("step | tee log | cat; echo end", b"end\n"),
        ("exec > >(tee log); echo start; step; exec >&-; wait $!", b"start\n"),
        ("step | tee -a out >/dev/null", b""),
        ('echo "$(step)"', b"step\n"),
        ("step | tee log >/dev/null; echo step", b"step\n"),
        ("step | grep -q step; echo step", b"step\n"),
        ("echo one; mv out moved; step; echo two", b"one\ntwo\n"),
    ],
)
def test_only_the_scripts_own_bytes_are_published(job, script, own):
    job.shell(script)
    assert job.finish() == own


@pytest.fixture
def small_runtime(tmp_path):
    disk = SmallDisk(tmp_path / "echo", 4)
    need(disk.mounted, "needs root to mount a small disk")
    yield disk
    disk.close()


def test_a_full_runtime_folder_repeats_nothing_even_for_a_successor(small_runtime, job):
    step = job.step()
    small_runtime.fill()
    for number in range(100):
        job.print(b"step %d\n" % number, step)
        job.print(b"own\n")
        job.pump()
    job.output = ScriptOutput(job.files, job.folder, {0: len(job.published)})
    assert job.finish() == b"own\n" * 100 and not job.notices


def test_a_step_that_starts_with_a_full_runtime_folder_is_announced(small_runtime, job):
    small_runtime.fill()
    job.print(b"step\n", job.step())
    assert job.finish() == b"step\n"
    assert len(job.notices) == 1 and "twice" in job.notices[0]


def test_a_chunk_that_comes_in_pieces_is_waited_for_but_not_for_ever(job):
    step, chunk = job.step(), b"a long line of a step\n" * 9
    step.note([chunk])
    for piece in (b"own\n" + chunk[:5], chunk[5:100], chunk[100:]):
        job.print(piece)
        assert job.pump() == b"own\n"
    step.note([chunk])
    job.print(chunk[:100])
    assert job.pump() == b"own\n"
    assert job.pump(2) == b"own\n" + chunk[:100]


@pytest.mark.parametrize("seed", range(10))
def test_a_steps_stderr_may_cut_through_what_tee_writes(job, seed):
    chance, own = random.Random(seed), b""
    tee, direct = Echo(records_folder(job.folder, job.path.stat()), PIPED, job.files[0][0]), job.step()
    for number in range(30):
        chunk = b"out %d\n" % number * chance.choice([1, 50])
        tee.note([chunk])
        while chunk:
            cut = chance.choice([2, 100])
            job.print(chunk[:cut])
            chunk = chunk[cut:]
            if chance.random() < 0.5:
                job.print(b"err\n", direct)
            if chance.random() < 0.3:
                job.pump()
        job.print(b"own\n")
        own += b"own\n"
    assert job.finish() == own


def test_chunks_that_never_come_expire_and_do_not_hide_later_ones(job):
    step = job.step()
    for number in range(100):
        step.note([b"lost %d\n" % number])
    job.print(b"step\n", step)
    step.note([b"late\n"])
    job.pump()
    job.pump(60)
    job.print(b"late\n")
    assert job.finish() == b"late\n"


def test_truncation_is_followed_and_announced(job):
    job.print(b"before\n")
    job.pump()
    job.path.write_bytes(b"a line that is longer than all that was there\n")
    job.print(b"step\n", job.step())
    assert job.finish() == b"before\na line that is longer than all that was there\n"
    assert ["truncated" in text for text in job.notices] == [True]


@pytest.mark.parametrize("seed", range(10))
def test_a_successor_goes_on_exactly(job, seed):
    chance, steps, own = random.Random(seed), [job.step(), job.step()], b""
    for number in range(400):
        echo = chance.choice([None, *steps])
        line = b"%d %d\n" % (echo is None, number // 50) * chance.choice([1, 1, 300])
        job.print(line, echo)
        own += b"" if echo else line
        if chance.random() < 0.3:
            job.pump()
        if chance.random() < 0.1:
            job.published = job.published[: max(0, len(job.published) - chance.choice([0, 7, 5000]))]
            job.output = ScriptOutput(job.files, job.folder, {0: len(job.published)})
    assert (job.finish(), job.notices) == (own, [])


def test_records_are_bounded_and_removed_when_their_writer_is_gone(job, tmp_path):
    job.shell("step")
    job.pump()
    assert not list(tmp_path.glob(f"echo/*/*{DIRECT}"))
    step = job.step()
    for number in range(RING_RECORDS + 1000):
        job.print(b"%d\n" % number, step)
        if number % 1000 == 0:
            job.pump()
    assert job.finish() == b""
    (records,) = tmp_path.glob(f"echo/*/*{DIRECT}")
    assert records.stat().st_size == RING_RECORDS * RECORD.size


def test_what_is_no_regular_file_cannot_be_followed():
    with open(os.devnull, "w") as null:
        assert reopen_for_reading(null.fileno()) is None


def bash(tmp_path, script, *flags, hooked=True, **variables):
    folder = tmp_path / "our $ 'commands}"
    folder.mkdir(exist_ok=True)
    (folder / "ours").write_text('#!/bin/sh\necho "ours $$"\n')
    (folder / "ours").chmod(0o700)
    (tmp_path / "job.sh").write_text(script)
    env = clean_environment() | variables
    env |= keeping_commands(str(folder), env) if hooked else {}
    done = subprocess.run(["bash", *flags, "job.sh"], env=env, cwd=tmp_path, capture_output=True, text=True)
    return done.returncode, done.stdout, sorted(done.stderr.splitlines())  # a pipeline traces in any order


@pytest.mark.parametrize("flags", [[], ["-l"], ["-euf"]])
def test_our_commands_outlast_a_profile_and_a_new_path(tmp_path, flags):
    code, out, _ = bash(tmp_path, "PATH=/nowhere\nours & wait; echo ours $!; echo $PATH", *flags)
    first, second, path = out.splitlines()[-3:]
    assert (code, first, path) == (0, second, "/nowhere")


@pytest.mark.parametrize("flags", [[], ["-eux"]])
def test_a_script_does_not_notice_how(tmp_path, flags):
    (tmp_path / "own.sh").write_text("greeting=hello\n")
    script = """set -eux; : last; echo $_; false | true; echo ${PIPESTATUS[*]}; false || echo $?
        [[ ab =~ a(b) ]]; PATH=/bin; echo ${BASH_REMATCH[1]} ${greeting-} ${BASH_ENV-} $- ${!_s*}; exit 3"""
    assert bash(tmp_path, script, *flags) == bash(tmp_path, script, *flags, hooked=False)
    hooked, plain = (bash(tmp_path, script, hooked=each, BASH_ENV="$PWD/own.sh") for each in (True, False))
    assert hooked == plain and "hello" in hooked[1]


def test_shims_ignore_a_scripts_python_settings(tmp_path):
    (tmp_path / "click.py").write_text("raise SystemExit(9)")
    folder = install_shims(str(tmp_path / "bin"), ["stepwire"])
    env = clean_environment() | {"PYTHONHOME": "/nowhere", "PYTHONPATH": str(tmp_path)}
    assert b"Usage" in subprocess.run([f"{folder}/stepwire", "--help"], env=env, capture_output=True).stdout
