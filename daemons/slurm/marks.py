"""What nodes put on Slurm's own path, so that srun can tell their messages from the tasks' output.

A packet is START, a kind, text without control characters, END and a newline. Slurm may cut it anywhere
and put labels in. After PLAIN and a newline, all of that stream is the task's own output.
"""

START, END, PLAIN = b"\x1e", b"\x1f", b"\x1c"


def hello_packet(why: str, identity: str) -> bytes:
    """`why` the node uses this path: unreachable, stalled, missing, pipes or killed."""
    return START + f"H{why} {identity}".encode() + END + b"\n"


def plain_marks(why: str, identity: str) -> tuple[bytes, bytes]:
    """What comes before a task's own output, on stdout and on stderr."""
    return hello_packet(why, identity) + PLAIN + b"\n", PLAIN + b"\n"
