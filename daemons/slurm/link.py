"""What the nodes of a real Slurm's step are told. It travels in the environment, so no file can be late."""

import base64
import os
import sys

from msgspec import Struct

from stepwire.daemons.host.stand_in import first_environment
from stepwire.daemons.startup import added_paths
from stepwire.fabric.journal.disk import read_file
from stepwire.schemas import wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import Malformed
from stepwire.schemas.specs import Forwarding

# Slurm passes on SLURM_* variables whatever --export says.
LINK_VARIABLE = "SLURM_STEPWIRE_LINK"
RAY_SILENCED = b"STEPWIRE_RAY_SILENCED"
"""Set in a batch script whose RAY_LOG_TO_DRIVER=0 is ours and not the user's."""
SCRIPTS = os.path.dirname(os.path.abspath(__file__))
"""The folder of the shell scripts beside this file."""


class NodeLink(Struct, frozen=True, omit_defaults=True):
    launch: int
    contact: Contact
    """Over TCP, with a key that can only publish."""
    home: bytes
    collector_node: str = ""
    local_contact: Contact | None = None
    """For the publisher on that node."""
    forwarding: Forwarding = Forwarding()
    listens_everywhere: bool = False
    mirrored: bool = False
    """Slurm writes the tasks' output, so the publisher passes all of it on to Slurm as well."""
    holds_tasks: bool = False
    """The tasks may get more input than Slurm buffers: see unread_input.py."""
    kills_on_bad_exit: bool = False
    wait_seconds: int = 0
    tasks_may_leave_group: bool = False
    """The launcher does not find a step's processes by their process group."""


def to_text(value: object) -> str:
    return base64.b64encode(wire.encode(value)).decode()


def from_text(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError:
        raise Malformed("the settings for this node are damaged") from None


def node_python() -> str:
    return os.environ.get("STEPWIRE_NODE_PYTHON") or sys.executable


def python_libraries() -> bytes:
    """An LD_LIBRARY_PATH under which this Python starts."""
    return first_environment(os.getpid()).get(b"LD_LIBRARY_PATH", b"")


def shell_script(*paths: str) -> bytes:
    """Of ours, by their paths in `daemons`, without comments."""
    texts = [read_file(f"{SCRIPTS}/../{path}") or b"" for path in paths]
    if not all(texts):  # as while the package is being replaced
        raise ImportError(f"a script is missing from {SCRIPTS}")
    lines = (line.strip() for text in texts for line in text.splitlines())
    return b"\n".join(line for line in lines if line and not line.startswith(b"#"))


def bootstrap(module: str, *, otherwise: str = "sys.exit(3)") -> str:
    """Code for `python -E -c`. It finds our packages as this process does, and never the job's own files."""
    prepare = "try: from stepwire.daemons.startup import speed_up_imports as f; f()\nexcept Exception: pass"
    load = f"try: from {module} import main\nexcept Exception: {otherwise}"
    return f"import sys\nsys.path[:1] = {added_paths()!a}\n{prepare}\n{load}\nmain()"


def task_parent_code() -> str:
    """For `python -E -S -c CODE MODULE`. The folder of our package is searched for nothing else."""
    package = os.path.dirname(sys.modules["stepwire"].__path__[0])
    return (
        f"import sys\nsys.path[:1] = {added_paths()!a}\nsys.path.append({package!a})\nimport stepwire\n"
        "del sys.path[-1]\n__import__('stepwire.daemons.slurm.' + sys.argv.pop(1), fromlist=['main']).main()"
    )
