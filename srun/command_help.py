"""What the help says of each command: its group and line in `stepwire --help`, and its examples."""

GROUPS = {
    "Find out what went wrong": {
        "why": "Name the rank and the cause of a failure or a hang.",
        "diff": "Show what changed since the last good run.",
        "usage": "Show memory, CPU and GPU use, and what to ask for.",
        "report": "Write one HTML file that explains a run.",
    },
    "Watch a job": {
        "logs": "Print, follow or search output.",
        "jobs": "List your jobs, with the cause of each failure.",
        "dashboard": "Watch with a pane for each node.",
        "metrics": "Plot the loss, the rate and other numbers.",
        "wait": "Wait until a job ends, fails or hangs.",
        "sattach": "Attach to a step, and type into it.",
    },
    "Run a job": {
        "sbatch": "Submit a batch script.",
        "srun": "Run tasks, with their output live.",
        "salloc": "Hold an allocation for a command or a shell.",
        "tap": "Publish the tasks of mpirun or torchrun.",
    },
    "Keep and check output": {
        "forward": "Write a job's output to files.",
        "verify": "Check that no output is missing.",
    },
    "Set up": {
        "doctor": "Say what works at this site.",
        "completion": "Set up Tab completion for your shell.",
        "env": "Make plain srun and sbatch mean Stepwire's.",
        "status": "Show the back end in use, and the steps that run.",
    },
    "Manage the queue (on Slurm, these run Slurm's own)": {
        "squeue": "List jobs and steps.",
        "scancel": "Cancel or signal jobs and steps.",
        "sacct": "List jobs, also those that have ended.",
        "sinfo": "List nodes.",
        "scontrol": "Show jobs, steps, nodes and host lists; requeue.",
    },
    "Work without Slurm": {
        "up": "Start Stepwire's own nodes, here or over ssh.",
        "down": "Stop them, and cancel their jobs.",
        "agent": "Serve one of them from this host.",
        "key": "Let a viewer or a node in.",
    },
}
SUMMARIES = {name: summary for group in GROUPS.values() for name, summary in group.items()}

EXAMPLES = {
    "why": ("stepwire why 4711", "stepwire why slurm-4711.out"),
    "diff": ("stepwire diff 4711", "stepwire diff good.out bad.out"),
    "usage": ("stepwire usage 4711",),
    "report": ("stepwire report 4711 -o report.html",),
    "logs": ("stepwire logs -f 4711", "stepwire logs 4711.0 --rank 3 --tail 50"),
    "jobs": ("stepwire jobs --state failed,timeout --since 7d",),
    "dashboard": ("stepwire dashboard 4711",),
    "metrics": ("stepwire metrics 4711 4712 -m loss",),
    "wait": ("stepwire wait 4711 --timeout 2h",),
    "sattach": ("stepwire sattach -l 4711.0",),
    "sbatch": ("stepwire sbatch job.sh", "stepwire sbatch --hang-after 10m --on-hang cancel job.sh"),
    "srun": ("stepwire srun -N2 -l hostname",),
    "salloc": ("stepwire salloc -N2 stepwire srun -l hostname",),
    "tap": ("mpirun -n 4 stepwire tap -- ./solver",),
    "forward": ("stepwire forward 4711.0 -o rank-%t.log",),
    "verify": ("stepwire verify 4711",),
    "doctor": ("stepwire doctor -- -p debug -A my-account",),
    "completion": (
        'eval "$(stepwire completion bash)"    # in ~/.bashrc',
        'eval "$(stepwire completion zsh)"     # in ~/.zshrc',
        "stepwire completion fish | source     # in ~/.config/fish/config.fish",
    ),
    "env": ('eval "$(stepwire env)"',),
    "status": ("stepwire status --json",),
    "squeue": ("stepwire squeue --me",),
    "scancel": ("stepwire scancel 4711",),
    "sacct": ("stepwire sacct -j 4711 -o JobID,State,ExitCode",),
    "sinfo": ("stepwire sinfo -N",),
    "scontrol": ("stepwire scontrol show job 4711",),
    "up": ("stepwire up --nodes 8", "stepwire up --hosts 'gpu[01-16]'"),
    "down": ("stepwire down",),
    "agent": ("stepwire agent --key gpu01.key --node gpu01",),
    "key": ("stepwire key viewer colleague -o colleague.key",),
    "key viewer": ("stepwire key viewer colleague -o colleague.key",),
    "key node": ("stepwire key node gpu01 -o gpu01.key",),
    "key list": ("stepwire key list",),
    "key revoke": ("stepwire key revoke viewer colleague",),
}


def examples_text(name: str) -> str:
    lines = EXAMPLES[name]
    return "\n".join(["Examples:" if lines[1:] else "Example:", *(f"  {line}" for line in lines)])
