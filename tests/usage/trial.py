"""Runs planted.py on a Slurm and scores `why`: trial.py guests|loopback [PATTERN].

`guests` has the jobs that need a memory limit or a quota, and runs as the user on tests/peers/slurm-guests.
`loopback` has the others, and needs root for a small disk, and gcc for the stand-in for NVML.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
GREW = r"grew [\d.]+ [MG]iB a minute"
HEALTHY = ("healthy", [], "unknown", "")
# The kind, the ranks, whose fault it is, and what the verdict must say. None is any.
GUESTS = {
    "leak": ("killed", [1], "limit", rf"rank 1 {GREW} from step \d+, .* of 500.0 MiB(?s:.*)--mem=1000M"),
    "leak-in-all": ("killed", None, "limit", rf"ranks 0-1 {GREW}"),
    "leak-late": ("killed", [1], "limit", rf"rank 1 {GREW}"),
    "leak-in-loader": (None, [1], "limit", rf"loader workers of rank 1 {GREW}"),
    "leak-by-copying": (None, [1], "limit", rf"loader workers of rank 1 {GREW}"),
    "leak-kills-another": ("killed", [1], "limit", rf"rank 1 {GREW}(?s:.*)then killed rank 0"),
    "sudden-allocation": ("killed", [1], "limit", r"held [45]\d\d.\d MiB of 500.0 MiB"),
    "killed-by-chance": ("killed", [1], "unknown", r"held at most [34]\d\.\d MiB.*to spare"),
    "full-quota": ("error", [1], "limit", r"your quota is used up"),
    **dict.fromkeys(
        ["file-cache", "mapped-file", "loads-then-trains", "sawtooth", "shared-with-loaders"], HEALTHY
    ),
}
LOOPBACK = {
    "full-disk": ("error", [1], "limit", r"small on n\d is full(?s:.*)df -h /"),
    "no-more-files": ("error", [1], "limit", r"room for no more files"),
    "one-core": ("healthy", [], "unknown", r"ranks 0-1 share core 0 of"),
    "loaders-on-one-core": (
        "healthy",
        [],
        "unknown",
        r"processes of rank 0 share core 0(?s:.*)--cpus-per-task=",
    ),
    "slow-compute": ("straggler", [1], "unknown", "held the others up"),
    "slow-sleep": ("straggler", [1], "unknown", "held the others up"),
    "slow-under-a-coordinator": ("straggler", [1], "unknown", "held the others up"),
    "slow-gpu": ("straggler", [1], "unknown", "left the GPU idle in 65%"),
    "one-gpu": ("healthy", [], "unknown", r"ranks 0-3 share GPU 0"),
    "unused-gpus": ("healthy", [], "unknown", r"no rank has used 2 of the 4 GPUs"),
    "idle-gpus": ("healthy", [], "unknown", r"GPUs of ranks 0-3 worked 2% of the time, at 82 of 700 W"),
    "xid": ("error", [1], "node", r"GPU 1 of n\d reported Xid 79(?s:.*)--exclude=n"),
    "ecc": ("error", [1], "node", r"GPU 1 of n\d reported an uncorrectable ECC error"),
    "lost-gpu": ("error", [1], "node", r"GPU 1 of n\d .*fallen off the bus"),
    "xid-of-a-bug": ("error", [1], "code", r"Xid 31, an illegal address"),
    **dict.fromkeys(["own-cores", "busy-gpus", "hanging-driver", "evaluates-at-the-end", "even"], HEALTHY),
}
TASKS = {"one-core": 2, "own-cores": 2, "loaders-on-one-core": 1, "unused-gpus": 2}
ALONE = ("core", "slow-compute", "full-quota")
"""Jobs that others would disturb, or that disturb others."""


def ask(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options).stdout


def submit(name, folder):
    env, flags = dict(os.environ), ["-N1", f"-n{TASKS.get(name, 4)}"]
    if name in GUESTS:
        flags = ["-N1", "-n2", "--mem=500M"]
    elif re.search("gpu|xid|ecc|driver", name):
        (gpus := folder / "gpus").mkdir()
        (gpus / "count").write_text("4")
        build = ["gcc", "-shared", "-fPIC", f'-DSTATE="{gpus}"', HERE / "nvml.c"]
        subprocess.run([*build, "-o", gpus / "libnvidia-ml.so.1"], check=True)
        env["PLANTED_GPUS"] = f"LD_LIBRARY_PATH={gpus} CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_ON_NODE=4"
    script = f"env $PLANTED_GPUS srun python3 {HERE}/planted.py {name}"
    return ask(
        "stepwire",
        "sbatch",
        "-W",
        "--parsable",
        "-t10",
        *flags,
        "-oout",
        "--wrap",
        script,
        cwd=folder,
        env=env,
    )


def run(name):
    folder = Path(tempfile.mkdtemp(prefix=name, dir=".")).resolve()
    if has_disk := name in ("full-disk", "no-more-files"):
        (folder / "small").mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-osize=4M,nr_inodes=50", "none", folder / "small"], check=True
        )
    try:
        job = submit(name, folder).strip()
    finally:
        if has_disk:
            subprocess.run(["umount", "-l", folder / "small"], check=True)
        shutil.rmtree(folder, ignore_errors=True)
    return job


def score(name, expected):
    job = run(name)
    told, usage = (json.loads(ask("stepwire", command, "--json", job)) for command in ("why", "usage"))
    verdict = told["verdict"]
    said = "\n".join([verdict["summary"], *verdict["evidence"], *verdict["advice"]])
    found = verdict["kind"], verdict["ranks"], verdict["fault"]
    is_right = all(wanted in (None, each) for wanted, each in zip(expected, found, strict=False))
    is_right &= bool(re.search(expected[3], said))
    if expected is HEALTHY:
        warnings = [*verdict["evidence"], *verdict["advice"], *usage["findings"]]
        is_right &= (
            not warnings and bool(usage["ranks"]) and "will run out" not in ask("stepwire", "logs", job)
        )
    print(
        f"{'right' if is_right else 'WRONG'} {name}, job {job}: {found}\n{said}\n{usage['findings']}\n",
        flush=True,
    )
    return is_right


def main(where, pattern=""):
    jobs = {
        name: each
        for name, each in {"guests": GUESTS, "loopback": LOOPBACK}[where].items()
        if re.search(pattern, name)
    }
    alone = [name for name in jobs if any(word in name for word in ALONE)]
    with ThreadPoolExecutor(2 if where == "guests" else 4) as pool:
        results = list(
            pool.map(lambda name: score(name, jobs[name]), [each for each in jobs if each not in alone])
        )
    results += [score(name, jobs[name]) for name in alone]
    print(f"{sum(results)} of {len(results)} are right")
    return not (results and all(results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
