"""Two runs that differ in one of everything, for both back ends."""

import json
import sys

import zstandard

from stepwire.schemas.runs import RUN_FORMAT

SCRIPT = """#!/bin/bash -e
#SBATCH -J train
export DB_PASS=tiger{n}lily OUT=/scratch/$SLURM_JOB_ID/$(date +%F_%H-%M-%S) WORK=$(mktemp -u)
srun true --rdzv $SLURMD_NODENAME:$((10000 + RANDOM))
srun bash run.sh --lr 0.{n} --word $DB_PASS --db postgres://ada:lion{n}heart@db1/x
"""
# Only a look at the process can tell which Python this is.
WRAPPER = 'venv=v; . $venv/bin/activate; export INNER=$N; python fit.py "$@"\n'
PROGRAM = """import os, sys, time
print("using", os.environ["NCCL_ALGO"], sys.argv[4], "at", time.ctime(), "as", os.getpid())
held = b"x" * (int(os.environ["N"]) - 1) * 2**27
for step in range(1, 30 // int(os.environ["N"])):
    print(f"step {step} loss {1 / step:.3f}")
    time.sleep(0.07 * int(os.environ["N"]))
"""
COMMIT = "git add -A; git -c user.name=a -c user.email=a@example.org commit -qm x"


def check_two_runs(fabric):
    def shell(text):
        return fabric.out("-ec", text, program="bash").strip()

    def submit(n, *flags, **env):
        (fabric.cwd / "job.sh").write_text(SCRIPT.format(n=n))
        env |= {"N": str(n), "HF_TOKEN": f"bear{n}claw", "SSH_TTY": f"/dev/pts/{n}"}
        words = ["sbatch", "--parsable", "-W", *flags, "job.sh"]
        return fabric.out(*words, env=env, check=False).strip()

    (fabric.cwd / "run.sh").write_text(WRAPPER)
    shell(f"{sys.executable} -m venv --without-pip v; cd v/lib/*/site-packages; mkdir torch-2.3.1.dist-info")
    shell(f"cat >fit.py <<'P'\n{PROGRAM}P\nprintf 'v\\njob.sh\\n' >.gitignore; git init -q; {COMMIT}")
    old = shell("git rev-parse --short=12 HEAD")
    good = submit(1, NCCL_ALGO="Ring", LOADEDMODULES="gcc/11:cuda/12.1")
    shell(f"echo 'raise ValueError(7)' >>fit.py; {COMMIT}; touch extra.py")
    shell("cd v/lib/*/site-packages; mv torch-2.3.1.dist-info torch-2.4.0.dist-info")
    bad = submit(2, "-t5", NCCL_ALGO="Tree", LOADEDMODULES="gcc/11:cuda/12.4")

    found = json.loads(told := fabric.out("diff", "--json"))
    assert (found["a"]["job"], found["b"]["job"], found["notes"]) == (good, bad, [])
    changes = {
        (each["section"], each["name"]): "secret" if each["secret"] else (each["before"], each["after"])
        for each in found["changes"]
        if each["section"] != "usage" and each["name"] != "nodes"
    }
    assert "peak memory of a rank" in [each["name"] for each in found["changes"]]
    faster, slower = map(float, changes.pop(("rate", "steps/s")))
    assert faster > slower
    line = "srun bash run.sh --lr 0.{} --word $DB_PASS --db postgres://ada:***@db1/x"
    command = line.removeprefix("srun ").replace("$DB_PASS", "***")
    assert changes == {
        ("git", "commit"): (old, shell("git rev-parse --short=12 HEAD")),
        ("git", "extra.py"): ("clean", "dirty"),
        ("file", "fit.py"): ("one content", "another"),
        ("script", "line 3"): "secret",
        ("script", "line 5"): (line.format(1), line.format(2)),
        ("command", ""): (command.format(1), command.format(2)),
        ("option", "--time"): (None, "5"),
        ("module", "cuda"): ("12.1", "12.4"),
        ("package", "torch"): ("2.3.1", "2.4.0"),
        ("variable", "NCCL_ALGO"): ("Ring", "Tree"),
        ("variable", "N"): ("1", "2"),
        ("variable", "INNER"): ("1", "2"),
        ("variable", "HF_TOKEN"): "secret",
        ("variable", "DB_PASS"): "secret",
    }, changes
    assert [each["text"][:14] for each in found["only_a"]] == ["using Ring ***"]
    assert "ValueError: 7" in [each["text"] for each in found["only_b"]]
    text = fabric.out("diff", good, bad)
    assert "torch  2.3.1 -> 2.4.0" in text and "changed (secret)" in text
    records = [RUN_FORMAT.loads(path.read_bytes(), "") for path in fabric.home.rglob("run.*@0")]
    kept = b"".join(map(zstandard.decompress, records)).decode(errors="replace")
    assert "NCCL_ALGO" in kept
    assert not [word for word in ("lily", "heart", "claw") if word in kept + told + text]
    return good, bad
