"""Makes a task's Pythons run worker_site/sitecustomize.py. A task's parent imports this, so it is small.

That keeps their prints to the job's output live, and makes a launcher's workers known. The way in is
PYTHONPATH, which does no harm in a container that lacks the folder.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import os

_LAUNCHERS = (b"torchrun", b"torch.distributed.run", b"torch.distributed.launch", b"accelerate launch")
_CONTAINER_RUNTIMES = (b"apptainer", b"singularity", b"enroot", b"podman", b"shifter", b"ch-run")
"""In their containers, no path through another process's /proc leads anywhere."""
_SCRIPT_BYTES = 1 << 17
_SCRIPTS = 16
_READ_SECONDS = 1.0
_PYTHONS = (b"python", b"torchrun")
_SCRIPT_SUFFIXES = (b".sh", b".bash", b".sbatch", b".slurm")
_SEPARATORS = bytes.maketrans(b";&|()", b"     ")
_SITE = os.fsencode(os.path.join(os.path.dirname(os.path.abspath(__file__)), "worker_site"))
_PATH = b"PYTHONPATH"
_OUTPUT = b"STEPWIRE_LIVE_OUTPUT"
_SOCKET = b"STEPWIRE_WORKER_SOCKET"
_STANDS_FOR = b"STEPWIRE_PYTHONPATH"
"""What our entry stands for once a script has added others: nothing, an empty entry, or either.

`src:$PYTHONPATH` would have had an empty entry, which means the current folder, if we had set none.
"""
_VALUE = rb"""["']?\$(?:PYTHONPATH\b|\{PYTHONPATH(?::?-)?\})["']?"""
_EXTENDS = rb":%b(?!/)|%b:" % (_VALUE, _VALUE)
_EXTENDS_IF_SET = rb"\$\{PYTHONPATH:?\+(?::%b|%b:|:)\}(?:%b)?" % (_VALUE, _VALUE, _VALUE)
_READS = rb"\$\{?[#!]?PYTHONPATH\b|(?:-v|printenv|grep) +\W?PYTHONPATH"
_HAS_DEFAULT = rb"\$\{PYTHONPATH:?[-=][^}]|-[znv] +\W*PYTHONPATH"

_unanswered: "set[bytes]" = set()
"""Paths that one task has waited for in vain, so that the node's others need not."""


def worker_address(publisher: int) -> str:
    """Of an abstract socket. Both ends check who is at the other."""
    return f"stepwire-workers-{publisher}"


def _read_if_script(path: bytes, sourced: bool) -> bytes:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                first = file.readline(256)
                if sourced or path.endswith(b".sh") or (first.startswith(b"#!") and b"sh" in first):
                    return first + file.read(_SCRIPT_BYTES)
    except (OSError, ValueError):
        pass
    return b""


def _shell_script(path: bytes, sourced: bool = False) -> bytes:
    """Raises TimeoutError. The file may be on a mount that hangs, and the task may never need it."""
    if path in _unanswered:
        raise TimeoutError
    texts, done = [b""], _thread.allocate_lock()

    def read() -> None:
        texts.append(_read_if_script(path, sourced))
        done.release()

    done.acquire()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # the thread must take none
    try:
        _thread.start_new_thread(read, ())
    except RuntimeError:  # the user's limit of processes
        read()
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    if not done.acquire(timeout=_READ_SECONDS):
        _unanswered.add(path)
        raise TimeoutError
    return texts[-1]


def _may_be_scripts(argv: "list[bytes]") -> "list[bytes]":
    """A wrapper's arguments may be, whatever their names. Those of a Python are mostly data."""
    if argv and os.path.basename(argv[0]).startswith(_PYTHONS):
        return [*argv[: b"/" in argv[0]], *(word for word in argv[1:4] if word.endswith(_SCRIPT_SUFFIXES))]
    return [word for word in argv[:4] if not word.startswith(b"-")]


def _with_scripts_it_names(text: bytes, environment: "dict[bytes, bytes]", cwd: bytes) -> bytes:
    """As far as their names are written out, or begin with a variable that is set already."""
    texts, seen = [text], set[bytes]()
    for each in texts:
        code = b"\n".join(line for line in each.split(b"\n") if not line.lstrip().startswith(b"#"))
        words = code.translate(_SEPARATORS, b"\"'{}").split()
        for before, word in zip([b"", *words], words, strict=False):
            sourced = before in (b"source", b".")
            if (sourced or word.endswith(_SCRIPT_SUFFIXES)) and word not in seen and len(seen) < _SCRIPTS:
                seen.add(word)
                first, slash, rest = word.partition(b"/")
                if first.startswith((b"$", b"~")):
                    first = environment.get(first[1:] or b"HOME", b".")
                texts.append(_shell_script(os.path.join(cwd, first + slash + rest), sourced))
    return b"\n".join(texts)


def _entry_stands_for(text: bytes, launches: bool) -> bytes | None:
    """None if the script would act on our entry, as in `${PYTHONPATH:-src}` or `cd $PYTHONPATH`."""
    if _PATH not in text:
        return b"either"
    import re

    text = re.sub(rb"(?m)^[ \t]*#.*", b"", text)
    text, careful = re.subn(_EXTENDS_IF_SET, b"", text)
    text, plain = re.subn(_EXTENDS, b"", text)
    if re.search(_HAS_DEFAULT if launches else _READS, text):
        return None
    return b"empty" if plain else b"nothing" if careful else b"either"


def _is_site(entry: bytes) -> bool:
    return entry == _SITE or (entry.startswith(b"/proc/") and entry.endswith(b"/worker_site"))


def unhook_pythons(environment: "dict[bytes, bytes]") -> None:
    """For what a job starts in turn: a step, or another job."""
    for name in (_OUTPUT, _SOCKET):
        environment.pop(name, None)
    entries, stands_for = environment.get(_PATH, b"").split(b":"), environment.get(_STANDS_FOR)
    site = next(filter(_is_site, entries), None)
    if entries == [site]:
        del environment[_PATH]
    elif site and stands_for == b"either":
        return  # only the sitecustomize can serve both
    elif site:
        kept = (entry for entry in entries if entry != site or stands_for == b"empty")
        environment[_PATH] = b":".join(b"" if entry == site else entry for entry in kept)
    environment.pop(_STANDS_FOR, None)


def hook_pythons(
    argv: "list[bytes]",
    environment: "dict[bytes, bytes]",
    outputs: "tuple[int, ...]",
    *,
    cwd: bytes = b"",
    publisher: int = 0,
    copied_site: bytes = b"",
) -> bool:
    """`outputs` are the task's stdout and stderr. Returns whether `publisher` is to expect workers.

    `copied_site` is what site_copy.py has made.
    """
    unhook_pythons(environment)
    try:
        text = b"\n".join(
            [b" ".join(argv), *(_shell_script(os.path.join(cwd, word)) for word in _may_be_scripts(argv))]
        )
        whole_text = _with_scripts_it_names(text, environment, cwd)
    except TimeoutError:  # that script might act on our entry
        return False
    contained = any(runtime in text for runtime in _CONTAINER_RUNTIMES)
    site = _SITE if contained else copied_site or _SITE
    if _PATH in environment:  # one that was left in stands for another process's copy
        entries = environment[_PATH].split(b":")
        environment[_PATH] = b":".join(site if _is_site(entry) else entry for entry in entries)
    launches = bool(publisher) and environment.get(b"STEPWIRE_WORKERS") != b"0"
    launches = launches and any(launcher in text for launcher in _LAUNCHERS)
    live = b"PYTHONUNBUFFERED" not in environment and not all(map(os.isatty, outputs))
    if not (live or launches) or b":" in site:
        return False
    if not (stands_for := _entry_stands_for(whole_text, launches)):
        return False
    if site not in (path := environment.get(_PATH, b"")).split(b":"):
        environment[_PATH] = site + b":" + path if path else site
        environment[_STANDS_FOR] = b"nothing" if path else stands_for
    if live:
        files = map(os.fstat, outputs)
        environment[_OUTPUT] = b",".join(b"%d.%d" % (file.st_dev, file.st_ino) for file in files)
    if launches:
        environment[_SOCKET] = worker_address(publisher).encode()
    return launches
