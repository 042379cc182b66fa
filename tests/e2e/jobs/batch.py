"""Submitting scripts and waiting for them."""

from tests.support import wait_until


def submit(fabric, script, *flags):
    return (
        fabric.bash(f"sbatch --parsable {' '.join(flags)}", input=f"#!/bin/bash\n{script}\n".encode())
        .stdout.decode()
        .strip()
    )


def final_state(fabric, job):
    wait_until(lambda: not fabric.out("squeue", "-h", "-j", job), what=f"the end of job {job}")
    return fabric.out("sacct", "-nXP", "-j", job, "-o", "State,ExitCode").strip()
