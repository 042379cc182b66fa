"""What the nodes of a real Slurm's step are told. It travels in the environment, so no file can be late."""

import binascii
import os
import sys

from msgspec import Struct

from stepwire.schemas import wire
from stepwire.schemas.contact import Contact
from stepwire.schemas.errors import Malformed
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import JoinStep
from stepwire.schemas.specs import Forwarding

# Slurm passes on SLURM_* variables whatever --export says.
LINK_VARIABLE = "SLURM_STEPWIRE_LINK"
TOKEN_VARIABLE = "SLURM_STEPWIRE_TOKEN"
JOB_NAME_VARIABLE = "SLURM_STEPWIRE_JOB_NAME"


class NodeLink(Struct, frozen=True, omit_defaults=True):
    contact: Contact
    home: bytes
    job_name: str
    forwarding: Forwarding = Forwarding()
    unbuffered: bool = False


def to_text(value: object) -> str:
    return binascii.b2a_base64(wire.encode(value), newline=False).decode()


def from_text(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text)
    except ValueError:
        raise Malformed("the settings for this node are damaged") from None


def node_python() -> str:
    return os.environ.get("STEPWIRE_NODE_PYTHON") or sys.executable


def bootstrap(module: str, *, run: bool = True) -> str:
    """Code for `python -E -c`. It finds our packages as this process does, and never the job's own files."""
    extra = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(":") if path]
    load = f"try: from {module} import main\nexcept ImportError: sys.exit(3)"
    quicken = "try: from stepwire.daemons.startup import quicken; quicken()\nexcept ImportError: pass"
    return f"import sys\nsys.path[:1] = {extra!a}\n{quicken}\n{load}" + ("\nmain()" if run else "")


def job_number() -> int:
    return int(os.environ.get("SLURM_JOB_ID") or os.environ["SPUR_JOB_ID"])


def join_request(step: int, source_count: int, task_count: int, job_name: str) -> JoinStep:
    """From the variables that Slurm gives a task."""
    key = StepKey(job_number(), step, int(os.environ.get("SLURM_RESTART_COUNT") or 0))
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return JoinStep(
        key, source_count, task_count, job_name, (int(array), int(index)) if array and index else None
    )
