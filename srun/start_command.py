"""Starts one of our commands, or else Slurm's own of that name.

Shims run the text of this file without importing it, so it works while the package is being replaced.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

_LAUNCHES = frozenset(("os.posix_spawn", "subprocess.Popen", "stepwire.detach"))
OWN_SWITCHES = ("--carry", "--forward-ray")
OWN_WITH_VALUE = (
    *("--label-format", "--forward-files", "--warn-silent", "--hang-after", "--on-hang", "--notify"),
    *("--on-failure", "--max-requeues", "--set-env", "--on-disconnect", "--backend"),
)
_LOCAL_BACKEND = "stepwire.srun.backends.local.backend"
_GIVEN = "SLURM_STEPWIRE_GIVEN"
_SYSTEM_CONFIGS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


def _is_for_slurm() -> bool:
    get = os.environ.get
    if _LOCAL_BACKEND in sys.modules or get("STEPWIRE_JOB_ID", "none") == get("SLURM_JOB_ID"):
        return False
    if get("STEPWIRE_BACKEND") or get("STEPWIRE_KEY"):
        return get("STEPWIRE_BACKEND") == "slurm"
    return bool(get("SLURM_JOB_ID") or get("SLURM_CONF")) or any(map(os.path.exists, _SYSTEM_CONFIGS))


def _callers_environment() -> "dict[bytes, bytes]":
    """See start_python.sh."""
    if _GIVEN not in os.environ:
        return dict(os.environb)
    with open(int(os.environ[_GIVEN].split()[0]), "rb") as pipe:
        entries = [entry.partition(b"=") for entry in pipe.read().split(b"\0")]
    return {name: text for name, _, text in entries if name}


def _is_program(word: str, environment: "dict[bytes, bytes]") -> bool:
    folders = [b""] if "/" in word else environment.get(b"PATH", b"/bin:/usr/bin").split(b":")
    paths = (os.path.join(folder, os.fsencode(word)) for folder in folders)
    return any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths)


def without_own_flags(argv: "list[str]", environment: "dict[bytes, bytes]") -> "list[str]":
    """Without the table of options, srun's command starts at the first word that names a program."""
    if not any(word.partition("=")[0] in OWN_SWITCHES + OWN_WITH_VALUE for word in argv):
        return argv
    kept, words = [], iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in OWN_WITH_VALUE:
            name, _, text = os.fsencode(value if equals else next(words, "")).partition(b"=")
            environment.update({name: text} if flag == "--set-env" else {})
        elif flag not in OWN_SWITCHES:
            kept += [word, *words] if word == "--" or _is_program(word, environment) else [word]
    return kept


def _become_slurms(name: str, argv: "list[str]", warning: str) -> None:
    for folder in os.get_exec_path():
        path = os.path.join(folder or ".", name)
        mark = os.path.join(os.path.dirname(os.path.realpath(path)), ".stepwire-commands")
        if os.path.isfile(path) and os.access(path, os.X_OK) and not os.path.exists(mark):
            if name != "srun" or "SLURM_JOB_ID" not in os.environ:  # a job's output stays as it would be
                os.write(2, warning.encode(errors="replace"))
            _catch_ignored_signals()
            _become(path, name, argv)


def _catch_ignored_signals() -> None:
    """Python ignores these two, and an exec would pass that on. One that is caught gets its default."""
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, lambda *_: None)


def _become(path: str, name: str, argv: "list[str]") -> None:
    environment = _callers_environment()
    if b"PATH" in environment:  # see `leave_node`
        folders = environment[b"PATH"].split(b":")
        kept = (each for each in folders if not (each.startswith(b"/proc/") and each.endswith(b"/commands")))
        environment[b"PATH"] = b":".join(kept)
    os.execve(path, [name, *(without_own_flags(argv, environment) if name == "srun" else argv)], environment)


_WORDS = sys.argv[1:]


def is_srun() -> bool:
    """For a job's copy of the commands, which guards srun against a file server that hangs."""
    _catch_ignored_signals()
    return _WORDS[:1] == ["srun"] or _WORDS[:2] == ["stepwire", "srun"]


def leave_to_slurm(srun: str) -> None:
    if srun and _is_for_slurm() and not any(word.startswith("--backend") for word in _WORDS):
        _become(srun, "srun", _WORDS[_WORDS.index("srun") + 1 :])


def end_guard() -> None:
    """Replaced where there is a guard: see daemons/host/hang_guard.py."""


def start(name: str, paths: "list[str]") -> None:
    """`paths` are where our packages are, beyond this Python's own folders."""
    sys.path[:1] = paths
    argv, launched = sys.argv[1:], False

    def note(event: str, _: object) -> None:
        nonlocal launched
        if event in _LAUNCHES:
            launched = True
            end_guard()

    sys.addaudithook(note)  # what may have been launched must not run twice
    try:
        from stepwire.srun.entry import main

        main(None if name == "stepwire" else name)
    except Exception as error:
        if name == "stepwire" and argv[:1] == ["srun"]:
            name = argv.pop(0)
        trouble = f"Stepwire cannot be started ({error})"
        if not launched and name != "stepwire" and _is_for_slurm():
            _become_slurms(name, argv, f"stepwire: warning: {trouble}: Slurm's own {name} runs\n")
        if not isinstance(error, ImportError):
            raise
        sys.exit(f"{name}: error: {trouble}: install it again")


def start_in_job() -> None:
    """For daemons/slurm/commands, whose first argument is the command's name."""
    sys.argv.pop(0)
    with open("/proc/self/comm", "w") as comm:  # `pkill python` does not mean us
        comm.write(sys.argv[0])
    start(sys.argv[0], os.environ["STEPWIRE_JOB_COMMANDS"].split(":")[3:])
