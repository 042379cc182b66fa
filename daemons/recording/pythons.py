"""Which Python a step runs, and its packages. All is read from names of files: no Python is started."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from stepwire.daemons.host import processes
from stepwire.daemons.node.look import only_carries_output
from stepwire.daemons.recording.concealing import readable
from stepwire.daemons.recording.named_files import read_start
from stepwire.schemas.ids import BATCH, StepKey
from stepwire.schemas.runs import Invocation, Python

_PYTHON = re.compile(rb"(?:.*/)?python([0-9]\.[0-9]+)?[0-9tdm]?(?: \(deleted\))?")
_CHANGES_PYTHON = re.compile(
    rb"activate|\bmodule\b|\bml\b|PATH=|\bsource\b|(?m:^\s*\. )|\b(?:uv|pixi|poetry) "
)
_ACTIVATES = re.compile(rb"(?m)^[ \t]*(?:source|\.) +\"?([\w./~$-]*bin)/activate\b")
_SHELLS = {b"bash", b"sh", b"zsh"}
_SHELL_BYTES = 64 * 1024
_MOST_WRAPPERS = 5
_WRAPPERS = {b"env", b"nice", b"time", b"numactl", b"taskset", b"stdbuf", b"timeout", b"nsys", b"mpirun"}
_PACKAGE = re.compile(rb"([^-]+)-([^-]+?)(?:-py[0-9.]+)?\.(?:dist|egg)-info")
_CONDA_PACKAGE = re.compile(rb"(.+)-([^-]+)-[^-]+\.json")
_OF_THE_CLUSTER = (b"STEPWIRE_HOME", b"SLURM_CONF", b"SLURM_CLUSTER_NAME")
_MOST_PACKAGES = 2000
_MOST_PATH_ENTRIES = 64


class Process(NamedTuple):
    started: int
    pid: int
    environment: dict[bytes, bytes]


def running_pythons() -> list[Process]:
    """This user's on this host, the oldest first. Reading a link in /proc does not touch its file."""
    found = []
    for pid in processes.all_pids():
        with suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.getuid():
                if _PYTHON.fullmatch(os.readlink(b"/proc/%d/exe" % pid)) and not _is_ours(pid):
                    found.append(
                        Process(processes.start_time(pid) or 0, pid, processes.first_environment(pid))
                    )
    return sorted(found)


def _is_ours(pid: int) -> bool:
    """Before they take their titles, ours are known by their -E."""
    words = processes.read_proc(pid, "cmdline").split(b"\0")
    return len(words) < 2 or words[1] == b"-E" or only_carries_output(pid)


def runs_in(process: Process, key: StepKey, given: Mapping[bytes, bytes]) -> bool:
    """`given` is the step's environment. Two clusters on one host may give out the same ids."""
    own = process.environment
    step = None if key.step == BATCH else b"%d" % key.step
    if (own.get(b"SLURM_JOB_ID"), own.get(b"SLURM_STEP_ID")) != (b"%d" % key.job, step):
        return False
    return all(own[name] == given[name] for name in _OF_THE_CLUSTER if name in own and name in given)


def python_of(process: Process) -> Python | None:
    """As that process sees its files, which in a container are not this host's."""
    base = b"/proc/%d" % process.pid
    with suppress(OSError):
        executable, folder = os.readlink(base + b"/exe"), os.readlink(base + b"/cwd")
        is_contained = os.readlink(base + b"/ns/mnt") != os.readlink(b"/proc/self/ns/mnt")
        files = _Files(base + b"/root" if is_contained else b"", process.environment, folder)
        called = processes.read_proc(process.pid, "cmdline").partition(b"\0")[0]
        path = files.find(called) if _PYTHON.fullmatch(called) else None
        python = files.describe(path or executable, executable, seen=True)
        if not is_contained or os.path.exists(files.root):  # or it has ended half-way
            return python
    return None


def python_named_by(invocation: Invocation, script: bytes) -> Python | None:
    """For a step that is over before it is seen, or runs on other hosts. None where that would be a guess."""
    if any(flag.startswith(b"--container") for flag in invocation.options):
        return None
    environment = dict(invocation.environment)
    files = _Files(b"", environment, invocation.cwd)
    words = _command_of(script, environment) if script else list(invocation.argv[:16])
    for _ in range(_MOST_WRAPPERS):
        program = os.path.basename(words[0]) if words else b""
        if program in _SHELLS and len(words) > 1:
            text = (
                b"".join(words[2:3]) if words[1] == b"-c" else read_start(files.whole(words[1]), _SHELL_BYTES)
            )
            words = _command_of(text, environment)
        elif program in _WRAPPERS:
            is_plain = not any(word.startswith((b"PATH=", b"-i")) for word in words)
            words = [word for word in words if is_plain and (_PYTHON.fullmatch(word) or word in _SHELLS)]
        elif not (words and (path := files.find(words[0]))):
            break
        elif read_start(path, 2) == b"#!":
            words = _command_of(read_start(path, _SHELL_BYTES), environment)
        else:
            return (
                files.describe(path, os.path.realpath(path), seen=False) if _PYTHON.fullmatch(path) else None
            )
    return None


def _command_of(script: bytes, environment: dict[bytes, bytes]) -> list[bytes]:
    """The Python that a script runs. A virtual environment that it names goes onto the PATH."""
    if script.startswith(b"#!") and b"python" in (first := script.partition(b"\n")[0]):
        return first[2:].split()
    script = re.sub(rb"(?m)^\s*#.*", b"", script)
    if activation := _ACTIVATES.search(script):
        folder = re.sub(rb"^(?:~|\$HOME)(?=/)", lambda _: environment.get(b"HOME", b""), activation[1])
        environment[b"PATH"], script = folder, script[activation.end() :]
    called = re.search(rb"(?m)(?:^|[;&])[ \t]*(?:exec +)?([\w./-]*(?:python[0-9.]*|torchrun))\s", script)
    return [called[1]] if called and not _CHANGES_PYTHON.search(script) else []


class _Files:
    def __init__(self, root: bytes, environment: Mapping[bytes, bytes], folder: bytes) -> None:
        self.root, self._environment, self._folder = root, environment, folder

    def whole(self, path: bytes) -> bytes:
        return os.path.join(self._folder, path)

    def find(self, name: bytes) -> bytes | None:
        folders = [b""] if b"/" in name else self._environment.get(b"PATH", b"").split(b":")
        paths = (os.path.normpath(os.path.join(self._folder, folder, name)) for folder in folders)
        return next((path for path in paths if os.path.lexists(self.root + path)), None)

    def describe(self, path: bytes, executable: bytes, *, seen: bool) -> Python:
        prefix, base = (os.path.dirname(os.path.dirname(each)) for each in (path, executable))
        venv = read_start(self.root + prefix + b"/pyvenv.cfg")
        named = _PYTHON.fullmatch(executable)
        stated = re.search(rb"(?m)^version(?:_info)? *= *(([0-9]+\.[0-9]+)(?:\.[0-9]+)?)", venv)
        short = (named and named[1]) or (stated[2] if stated else b"")
        header = read_start(b"%b%b/include/python%b/patchlevel.h" % (self.root, base, short))
        exact = re.search(rb'define PY_VERSION\s+"([^"]+)"', header) or stated
        prefixes = [prefix] if venv else []
        if not venv or re.search(rb"include-system-site-packages *= *true", venv):
            user = (
                self._environment.get(b"PYTHONUSERBASE") or self._environment.get(b"HOME", b"") + b"/.local"
            )
            prefixes += [user] * (not self._environment.get(b"PYTHONNOUSERSITE")) + [base + b"/local", base]
        packages: dict[str, str] = {}
        for name, version in self._packages(prefixes, short, b"" if venv else base):
            if len(packages) < _MOST_PACKAGES:
                packages.setdefault(re.sub(r"[_.]+", "-", readable(name).lower()), readable(version))
        version = exact[1] if exact else short
        return Python(path=readable(path), version=readable(version), packages=packages, seen=seen)

    def _packages(self, prefixes: list[bytes], short: bytes, conda: bytes) -> Iterator[tuple[bytes, bytes]]:
        """In the order of `sys.path`, and then what conda has installed beside them."""
        folders = self._environment.get(b"PYTHONPATH", b"").split(b":")[:_MOST_PATH_ENTRIES]
        folders = [each for each in folders if each and not each.endswith(b"/worker_site")]
        for prefix in prefixes:
            folders += [b"%b/lib%b/python%b/site-packages" % (prefix, bits, short) for bits in (b"64", b"")]
            folders += [b"%b/lib/python%b/dist-packages" % (prefix, each) for each in (short, b"3")]
        places = [(each, _PACKAGE) for each in folders] + [(conda + b"/conda-meta", _CONDA_PACKAGE)] * bool(
            conda
        )
        for folder, pattern in places:
            with suppress(OSError):
                names = sorted(os.listdir(self.root + self.whole(folder)))
                yield from ((match[1], match[2]) for match in map(pattern.fullmatch, names) if match)
