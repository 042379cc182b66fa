"""The state of a git repository, without a write to it and without any program that it names."""

import os
import re
import subprocess
import time
from contextlib import suppress

from stepwire.daemons.host.mounts import is_on_file_server
from stepwire.daemons.recording.concealing import readable
from stepwire.daemons.recording.named_files import content_mark, is_program, read_start
from stepwire.schemas.runs import Checkout

_SECONDS = 10.0
_MOST_TRACKED, _MOST_TRACKED_ON_A_SERVER = 50_000, 5_000
_MOST_DIRTY = 200
_MOST_HASHED = 2_000
_HASHED_BYTES = 1 << 20
_PACKED_BYTES = 8 << 20
_SETTINGS = ("core.fsmonitor=", "core.preloadIndex=false", "core.hooksPath=/dev/null", "protocol.allow=never")
_VARIABLES = {b"GIT_OPTIONAL_LOCKS": b"0", b"GIT_NO_LAZY_FETCH": b"1", b"LC_ALL": b"C"}
_COMMIT = re.compile(rb"[0-9a-f]{40,64}")


class Unknown(Exception):
    """With the reason, as users are told it."""


def find_root(folder: bytes) -> bytes | None:
    while not os.path.lexists(folder + b"/.git"):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return folder


def _git_folder(root: bytes) -> bytes:
    """A work tree's or a submodule's .git is a file that names it."""
    link = read_start(root + b"/.git").removeprefix(b"gitdir:").strip()
    return os.path.join(root, link or b".git")


def read_head(root: bytes) -> Checkout:
    """From git's files, since many nodes have no git."""
    own = _git_folder(root)
    head, branch = read_start(own + b"/HEAD").strip(), b""
    if head.startswith(b"ref:"):
        branch, shared = head[4:].strip(), os.path.join(own, read_start(own + b"/commondir").strip())
        head = read_start(os.path.join(shared, branch)).strip()
        if not head:
            packed = read_start(os.path.join(shared, b"packed-refs"), _PACKED_BYTES)
            head = packed.partition(b" %b\n" % branch)[0][-65:].split(b"\n")[-1]
    commit = head.decode() if _COMMIT.fullmatch(head) else ""
    name = readable(branch.removeprefix(b"refs/heads/")) if commit else ""
    return Checkout(root=readable(root), commit=commit, branch=name)


class Git:
    """Plumbing only: `git status` refreshes the index, and runs filters such as that of LFS."""

    def __init__(self, root: bytes, environment: dict[bytes, bytes]) -> None:
        self._root = root
        self._environment = _VARIABLES | {
            name: environment[name] for name in (b"HOME", b"XDG_CONFIG_HOME") if name in environment
        }
        # The system's git first: one on the job's PATH may be a wrapper, or lack its libraries.
        self._environment[b"PATH"] = b"/usr/bin:/bin:" + environment.get(b"PATH", b"/usr/local/bin")
        self._settings = list(_SETTINGS)
        self._deadline = float("inf")
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def stop(self) -> None:
        """From any thread."""
        self._stopped = True
        if self._process:
            self._process.kill()

    def look(self) -> tuple[str, dict[str, str]]:
        """The commit, and a mark for each file that differs from it. Raises Unknown."""
        self._deadline = time.monotonic() + _SECONDS
        tracked = int.from_bytes(read_start(_git_folder(self._root) + b"/index", 12)[8:], "big")
        on_server = is_on_file_server(os.fsdecode(self._root))
        if tracked > (most := _MOST_TRACKED_ON_A_SERVER if on_server else _MOST_TRACKED):
            raise Unknown(f"the repository has over {most:,} files")
        # Even plumbing filters a file that is as new as the index.
        for key in self._run("config", "-z", "--name-only", "--list").split(b"\0"):
            if match := re.fullmatch(r"(filter\..+)\.(?:clean|process)", os.fsdecode(key)):
                self._settings += [f"{match[0]}=", f"{match[1]}.required=false"]
        commit = self._run("rev-parse", "--verify", "HEAD").strip().decode()
        words = self._run("diff-index", "-z", "--ignore-submodules=dirty", commit, "--").split(b"\0")
        entries = {path: line.split() for line, path in zip(words[::2], words[1::2], strict=False)}
        others = self._run("ls-files", "-z", "--others", "--exclude-standard", "--directory").split(b"\0")
        paths = [*self._changed(entries), *filter(is_program, others)]
        if len(paths) > _MOST_DIRTY:
            raise Unknown(f"over {_MOST_DIRTY} files differ from the commit")
        return commit, {readable(path): content_mark(os.path.join(self._root, path)) for path in paths}

    def _changed(self, entries: dict[bytes, list[bytes]]) -> list[bytes]:
        """An index that is not refreshed also lists the files that were only touched or copied."""
        if len(entries) > _MOST_HASHED:
            raise Unknown("the index is out of date, which `git status` mends")
        suspects, same = [], set()
        for path, (old_mode, mode, *_) in entries.items():
            with suppress(OSError):
                if old_mode[1:] == mode and mode.startswith(b"100"):
                    if os.path.getsize(os.path.join(self._root, path)) <= _HASHED_BYTES:
                        suspects.append(path)
        if suspects:
            digests = self._run("hash-object", "--no-filters", "--", *map(os.fsdecode, suspects)).split()
            same = {
                path for path, digest in zip(suspects, digests, strict=False) if digest == entries[path][2]
            }
        return [path for path in entries if path not in same]

    def _run(self, *words: str) -> bytes:
        settings = [word for setting in self._settings for word in ("-c", setting)]
        try:
            self._process = process = subprocess.Popen(
                ["git", "-C", os.fsdecode(self._root), *settings, *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._environment,
            )
        except OSError:
            raise Unknown("its node has no git") from None
        with process:
            try:
                output = process.communicate(
                    timeout=0 if self._stopped else self._deadline - time.monotonic()
                )
            except subprocess.TimeoutExpired:
                process.kill()
                raise Unknown(f"git took over {_SECONDS:.0f} s") from None
        if process.returncode:
            raise Unknown("" if self._stopped else f"`git {words[0]}` failed")
        return output[0]
