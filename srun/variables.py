"""Every variable that users set or read, with its default and its meaning. The manual's page is made of this.

Those that only our own processes exchange are listed in tests/docs/test_reference.py.
"""

from stepwire.schemas import limits

Variable = tuple[str, str, str]
"""The name, the default, and the meaning."""


def _like(flag: str, more: str = "") -> Variable:
    return f"STEPWIRE_{flag[2:].upper().replace('-', '_')}", "", f"As `{flag}`{more}"


# fmt: off
VARIABLES: dict[str, tuple[Variable, ...]] = {
    "Where things are": (
        ("STEPWIRE_HOME", "`~/.local/state/stepwire`",
         "The state folder, with jobs and journals. On Slurm the nodes must see it. "
         "The default follows `XDG_STATE_HOME`"),
        ("STEPWIRE_RUNTIME_DIR", "`/tmp`",
         "Holds `stepwire-UID/`, with sockets, locks and output on its way. It must be local, and short"),
        ("STEPWIRE_BACKEND", "`slurm` where there is one", "`local` or `slurm`, as `--backend`"),
        ("STEPWIRE_CLUSTER", "this cluster",
         "Whose journals a viewer reads, if one home serves several clusters. Empty for the first of them"),
        ("STEPWIRE_NODE_PYTHON", "Stepwire's own",
         "A Python that has Stepwire, for Slurm's nodes that do not see this installation"),
    ),
    "The network": (
        ("STEPWIRE_LISTEN", "", "The interface or address on which a collector or a fabric listens"),
        ("STEPWIRE_PORTS", "Slurm's `SrunPortRange`, or any",
         "The range for its three TCP ports, such as `40000-40099`"),
    ),
    "How much is kept": (
        ("STEPWIRE_STEP_QUOTA", f"`{limits.STEP_QUOTA_BYTES >> 30}G`",
         "The journal of one step, as it is stored. At least `1M`"),
        ("STEPWIRE_TOTAL_QUOTA", f"`{limits.TOTAL_QUOTA_BYTES >> 30}G`",
         "All journals, if the disk has the room. The oldest finished steps go first"),
        ("STEPWIRE_KEEP_STEPS", f"`{limits.KEPT_STEPS}`",
         "How many finished steps, and how many finished jobs, are kept"),
        ("STEPWIRE_DISK_SHARE", f"`{limits.DISK_SHARE_PERCENT}`",
         "The percentage of the room on the disk that journals may take. With `100` they never give way"),
    ),
    "For a job": (
        _like("--hang-after"), _like("--on-hang"), _like("--on-failure"), _like("--max-requeues"),
        _like("--notify"), _like("--warn-silent"), _like("--on-disconnect"),
        _like("--carry", ", if it is `1`"), _like("--forward-ray", ", if it is `1`"),
        _like("--forward-files", ', in a JSON list such as `["/tmp/logs/*.log"]`'),
        ("STEPWIRE_WORKERS", "`1`", "With `0`, the output of torchrun's workers is not told apart by rank"),
        ("STEPWIRE_ASK_RAS", "`0`",
         "With `1` in a job, `why` and `report` also ask the RAS of an NCCL before 2.29, which can crash it"),
    ),
    "Without Slurm": (
        _like("--nodes", " of `stepwire up`"), _like("--cpus", " of `stepwire up`"),
        _like("--ssh", " of `stepwire up`"), _like("--remote-command", " of `stepwire up`"),
        ("STEPWIRE_KEY", "", "A file from `stepwire key viewer`. Commands then watch the fabric of that key"),
        ("STEPWIRE_NODE_TIMEOUT",
         f"`{limits.NODE_PATIENCE_SECONDS:g}`; for `tap`, `{limits.NODE_SILENCE_SECONDS:g}`",
         "Seconds of silence after which a node is lost"),
        ("STEPWIRE_IDLE_EXIT", f"`{limits.IDLE_EXIT_SECONDS:g}`",
         "Seconds without a job after which a fabric exits, unless it listens on TCP"),
        ("STEPWIRE_QUIET_FLAGS", "`0`", "With `1`, nothing is said of options that are not enforced"),
        ("STEPWIRE_CONTAINERS", "", "With `host`, container options are ignored, and tasks run on the host"),
        ("STEPWIRE_CONTAINER_COMMAND", "", "What `srun` puts before each task that asks for a container"),
        ("STEPWIRE_TAP_SIZE", "", "As `--size` of `stepwire tap`"),
        ("STEPWIRE_TAP_RUN", "", "As `--run` of `stepwire tap`"),
    ),
    "Set for your programs": (
        ("STEPWIRE_EVENT", "", "For a `--notify` command: the `event` of its JSON"),
        ("STEPWIRE_EVENT_JOB", "", "For a `--notify` command: the job, as commands take it"),
        ("STEPWIRE_CONTAINER_*", "",
         "For `STEPWIRE_CONTAINER_COMMAND`: each container option, as `--container-image` in "
         "`STEPWIRE_CONTAINER_IMAGE`. One without a value is `1`"),
        ("STEPWIRE_NO_CONTAINER_*", "", "The same for options such as `--no-container-mount-home`"),
    ),
}
# fmt: on
