"""The time of each view of `stepwire logs`."""

from statistics import median

from tests.benchmarks.harness import fabric, seconds

MIB = 2**20
TASKS = 4
BY_FRAME = ([], ["-l"], ["--timestamps"], ["--tail", "10"], ["--since", "0s"], ["--grep", "needle"])
BY_LINE = (["--json"], ["--fold"], ["--grep", "loss"])


def write_step(fabric, mib):
    """Lines of 80 bytes."""
    script = f"yes 'loss {'x' * 74}' | head -c {mib * MIB // TASKS}"
    step = fabric.out("srun", "-Q", "--detach", "--overcommit", f"-n{TASKS}", "sh", "-c", script).strip()
    fabric.run("logs", "-f", "--stream", "stderr", step, timeout=600)
    return step


def measure():
    figures = {}
    with fabric(STEPWIRE_STEP_QUOTA=str(2048 * MIB)) as made:
        for mib, views in ((1, [["--tail", "10"]]), (32, BY_LINE), (1024, BY_FRAME)):
            step = write_step(made, mib)
            for view in views:
                name = " ".join(["logs", *view])
                figures[f"`{name}` on {mib} MiB: s"] = median(
                    seconds(made, "logs", *view, step) for _ in range(3)
                )
        figures[f"`verify` on {mib} MiB: s"] = seconds(made, "verify", step)
    return figures
