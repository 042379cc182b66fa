"""What must hold on every back end, for what is sent on and for steps that retention has removed."""

import json
import re

from tests.support import wait_until

DESTINATIONS = r"""#!/bin/bash
say() { printf '%s %s\n' "$1" out; printf '%s %s\n' "$1" err >&2; }; export -f say
step() { srun "${@:2}" bash -c 'say $0' "$1"; }
x=$(step captured)
step discarded >/dev/null 2>&1
step filtered | wc -c
step elsewhere 2>other
step teed 2>&1 | tee copy | cat
step named -o named.out
x=$(srun -n2 bash -c 'say summed; exit 1')
export LATE_TOKEN=$(echo 4242pilut | rev)
srun bash -c 'exec >&2; printf "ValueError: %0480d tuli" 0; sleep 0.3
    printf "\e[0m${LATE_TOKEN#tuli} ended\n"; exit 1'
"""
REMOVING = """#!/bin/bash
ONCE_TOKEN=tulip2424 srun sh -c 'echo as $ONCE_TOKEN
    echo step 1 loss=0.25; echo "ValueError: bad batch" >&2; exit 1'
for i in 2 3 4 5; do srun echo step $i loss=0.5; done
"""


def submit(fabric, script, *options, **settings):
    (fabric.cwd / "job.sh").write_text(script)
    done = fabric.run(
        "sbatch", "--parsable", "-W", "-n2", "-o", "out", *options, "job.sh", check=False, **settings
    )
    return done.stdout.decode().strip()


def check_what_is_sent_on(fabric):
    job = submit(fabric, DESTINATIONS.replace("srun ", "srun -n1 "), "--notify", "cat >>payload")
    payload = fabric.await_text("payload", b'"event": "end"').decode()
    page = fabric.out("report", job, "-o", "-")
    kept = {"captured err", "filtered err", "elsewhere out", "teed out", "teed err", "named out", "named err"}
    assert set(re.findall(r"\w+ (?:out|err)$", page, re.MULTILINE)) >= {"teed out", "named out"}
    assert all(each in page for each in kept)
    for text in (page, payload, fabric.read("out").decode()):
        assert not re.search("(captured|discarded|filtered|summed) out|(discarded|elsewhere) err", text)
    for text in (page, payload):
        assert "tuli" not in text and "p2424" not in text and "captured or discarded" in text
    assert "********* ended" in page
    exact = fabric.run("logs", job)
    assert b"captured out" in exact.stdout and b"tuli\x1b[0mp2424" in exact.stderr
    assert not any(b"tulip2424" in each.read_bytes() for each in fabric.home.glob("**/jobs/**/*.seg"))


def check_removed_steps(fabric):
    job = submit(fabric, REMOVING.replace("srun ", "srun -n1 "), env={"STEPWIRE_KEEP_STEPS": "2"})
    wait_until(lambda: "steps removed" in fabric.out("jobs"))

    def said(*command):
        done = fabric.run(*command, job, check=False)
        return (done.stdout + done.stderr).decode()

    readers = [["logs"], ["logs", "--errors"], ["why"], ["report", "-o", "-"], ["metrics", "--csv"]]
    for reader, wanted in zip(readers, [*["ValueError: bad batch"] * 4, "0.25"], strict=True):
        assert wanted in (text := said(*reader)) and "removed by retention" in text, reader
    assert json.loads(said("logs", "--json").splitlines()[0])["kind"] == "missing"
    assert "as tulip2424" in said("logs") and "tulip2424" not in said("report", "-o", "-")
    assert "NOT WHOLE" in said("verify")
    for step, wanted in ((0, b"removed by retention"), (99, b"has no step 99")):
        assert wanted in fabric.run("logs", f"{job}.{step}", check=False).stderr
    (fabric.cwd / "out").unlink()
    for reader in readers:
        assert "removed by retention" in said(*reader), reader
    assert said("why").startswith("of the steps that have a journal")
