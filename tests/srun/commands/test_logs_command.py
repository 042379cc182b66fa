"""`stepwire logs` and `stepwire verify`, as commands."""

import base64
import json
import os
import pty
import random
import re
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import pytest

from stepwire.srun.reading.selection import parse_since
from tests.support import Fabric

NOISE = random.Random(1).randbytes(200_000)
AWAIT_GO = "until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    """Finished jobs, with no daemon running."""
    fabric = Fabric(tmp_path_factory.mktemp("past"))
    fabric.run("up", "--nodes", "2", "--cpus", "8")
    (fabric.cwd / "noise").write_bytes(NOISE)
    script = "echo ready; echo loss 0.$SLURM_PROCID; echo oops $SLURM_PROCID >&2"
    fabric.run("srun", "-J", "four", "-N2", "--ntasks-per-node=2", "sh", "-c", script)
    fabric.run("srun", "-J", "noise", "-n2", "cat", "noise")
    fabric.run("srun", "-J", "files", "--forward-files", f"{fabric.cwd}/*.log", "sh", "-c", "echo row >a.log")
    fabric.bash("sbatch -W -J steps --wrap 'echo script; srun -o none echo one; srun -o none echo two'")
    fabric.bash("sbatch -W -J array -a 3-5 --wrap 'echo index $SLURM_ARRAY_TASK_ID'")
    fabric.close()
    return fabric


def lines(fabric, *args):
    return fabric.out("logs", *args).splitlines()


def objects(fabric, *args):
    return [json.loads(line) for line in fabric.run("logs", "--json", *args).stdout.split(b"\n")[:-1]]


def on_terminal(fabric, *args, **env):
    ours, theirs = pty.openpty()
    fabric.run("logs", *args, stdout=theirs, stderr=theirs, env={"TERM": "xterm", "NO_COLOR": "", **env})
    os.close(theirs)
    data = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(65536):
            data += chunk
    return data.decode()


def test_streams_go_to_their_own_descriptors_unless_asked_for(past):
    done = past.run("logs", "four", "--task", "2")
    assert (done.stdout, done.stderr) == (b"ready\nloss 0.2\n", b"oops 2\n")
    assert sorted(lines(past, "four", "-l", "--stream", "stderr", "--node", "n2")) == [
        "2: oops 2",
        "3: oops 3",
    ]
    assert sorted(lines(past, "four", "-l", "--grep", r"^(oops|loss) \S*1$")) == ["1: loss 0.1", "1: oops 1"]
    assert lines(past, "four", "--grep", "(?i)^LOSS 0.3$") == ["loss 0.3"]
    assert re.fullmatch(r"n\d:.*a\.log: row\n", past.out("logs", "files"))


def test_any_bytes_come_back_exactly(past):
    assert past.run("logs", "noise", "--task", "1").stdout == NOISE
    rebuilt = b"".join(
        (base64.b64decode(each["base64"]) if "base64" in each else each["text"].encode())
        + b"\n" * (not each["partial"])
        for each in objects(past, "noise", "--task", "1")
        if each["type"] == "line"
    )
    assert rebuilt == NOISE


def test_json_resumes_behind_a_cursor(past):
    everything = objects(past, "steps")
    assert {each["type"] for each in everything} == {"line", "exit", "end"}
    assert objects(past, "steps", "--cursor", everything[1]["cursor"]) == everything[2:]
    assert objects(past, "steps", "--cursor", everything[-1]["cursor"]) == []


def test_labels_name_steps_and_array_tasks(past):
    labelled = lines(past, "steps", "-l")
    job = labelled[0].partition(".")[0]
    assert labelled == [f"{job}.batch 0: script", f"{job}.0 0: one", f"{job}.1 0: two"]
    assert lines(past, f"{job}.1", "-l") == ["0: two"]
    array = int(job) + 1
    assert sorted(lines(past, array, "-l")) == [f"{array}_{n}.batch 0: index {n}" for n in (3, 4, 5)]
    assert lines(past, f"{array}_3") == ["index 3"]


def test_fold(past):
    folded = lines(past, "four", "--fold", "--stream", "stdout")
    assert folded[0] == "[0-3] ready"
    assert sorted(folded[1:]) == [f"[{task}] loss 0.{task}" for task in range(4)]


def test_timestamps_and_since_go_by_the_time_of_writing(past):
    one, two = (each["time"] for each in objects(past, "steps") if each.get("text") in ("one", "two"))
    assert past.out("logs", "steps.0", "--timestamps", env={"TZ": "UTC"}) == f"{one[:23]} one\n"
    assert lines(past, "steps", "--since", two) == ["two"]
    assert lines(past, "steps", "--since", "1h", "--tail", "1") == ["script", "one", "two"]


def test_durations_and_times():
    now = datetime(2030, 1, 31, 15, 0).astimezone()
    now_ns = int(now.timestamp()) * 10**9
    for since in ("1h30m", "5400s", "1.5h", "13:30", "2030-01-31T13:30:00", timedelta(minutes=90)):
        assert parse_since(since, now_ns) == now_ns - 5400 * 10**9
    assert parse_since(now.astimezone(timezone.utc), 0) == now_ns


def test_a_terminal_gets_labels_coloured_by_node(past):
    colours = dict(re.findall(r"\x1b\[(\d+)m(n\d) \d: ", on_terminal(past, "four")))
    assert sorted(colours.values()) == ["n1", "n2"]
    plain = on_terminal(past, "four", NO_COLOR="1")
    assert "n2 3: loss 0.3" in plain and "\x1b" not in plain


@pytest.mark.parametrize(
    "args, said",
    [
        (["--task", "4"], "has no task 4: choose among 0-3"),
        (["--task", "x"], "not a set of tasks"),
        (["--node", "n9"], "has no node n9: choose among n[1-2]"),
        (["--stream", "out"], "choose among stdout"),
        (["--grep", "("], "not a regular expression"),
        (["--since", "10"], "neither a duration nor a time"),
        (["--json", "--cursor", "1.2.x"], "not a cursor"),
        (["--json", "--fold"], "choose one"),
    ],
)
def test_a_mistake_gets_one_line(past, args, said):
    done = past.run("logs", "four", *args, check=False)
    assert done.returncode and not done.stdout
    assert said in done.stderr.decode() and done.stderr.count(b"\n") == 1


def test_the_shell_completes_jobs_and_steps(past):
    def complete(word):
        env = {
            "_STEPWIRE_COMPLETE": "bash_complete",
            "COMP_WORDS": f"stepwire logs {word}",
            "COMP_CWORD": "2",
        }
        return [line.removeprefix("plain,") for line in past.out(env=env).split() if "file," not in line]

    assert str(objects(past, "four")[0]["job"]) in complete("")
    assert complete("steps.") == ["steps.batch", "steps.0", "steps.1"]


def test_following_a_pending_job_through_new_steps_and_a_requeue(fabric):
    first = fabric.out("sbatch", "--parsable", "--wrap", AWAIT_GO).strip()
    script = """srun -o none echo step of ${SLURM_RESTART_COUNT:-0}
        [ "${SLURM_RESTART_COUNT:-0}" = 1 ] || { stepwire scontrol requeue $SLURM_JOB_ID; sleep 100; }"""
    job = fabric.out("sbatch", "--parsable", "-d", f"afterok:{first}", "--wrap", f"stepwire {script}").strip()
    follower = fabric.start("logs", "-f", "--stream", "stdout", job)
    assert fabric.run("verify", job, check=False).returncode == 3
    fabric.touch("go")
    assert follower.communicate(timeout=90)[0] == b"step of 0\nstep of 1\n"
    assert lines(fabric, job) == ["step of 1"]
    assert lines(fabric, job, "--attempt", "0") == ["step of 0"]


def test_folding_and_verifying_a_running_step(fabric):
    step = fabric.out("srun", "--detach", "-n2", "sh", "-c", f"echo ready; {AWAIT_GO}").strip()
    follower = fabric.start("logs", "-f", "--fold", step)
    assert re.fullmatch(rb"\[(0-1|0|1)\] ready\n", follower.stdout.readline())
    running = fabric.run("verify", step, check=False)
    assert running.returncode == 3 and b"still running" in running.stdout
    fabric.touch("go")
    assert follower.wait(60) == 0
    assert "whole: 12 B" in fabric.out("verify", step)


def test_a_gap_shows_where_it_falls(fabric):
    fabric.env["STEPWIRE_STEP_QUOTA"] = str(2**20)
    total = len(fabric.run("srun", "seq", "600000").stdout)
    fabric.run("down")
    merged = fabric.run("-c", "stepwire logs 2>&1", program="sh").stdout
    gap = re.search(rb"stepwire: .* gap of (\d+) bytes after byte (\d+): removed by retention.*\n", merged)
    assert gap.start() - int(gap[2]) in (0, 1)
    assert int(gap[2]) + int(gap[1]) + len(merged) - gap.end() == total
    for view in (["--fold"], ["--grep", "^7$"]):
        assert gap[0] in fabric.run("logs", *view).stderr
    assert [each["size"] for each in objects(fabric, "--grep", "^7$") if each["type"] == "gap"] == [
        int(gap[1])
    ]
    verdict = fabric.run("verify", check=False)
    assert verdict.returncode == 1 and b"gap of %s bytes" % gap[1] in verdict.stdout


def test_verify_finds_damage_and_a_missing_end(fabric):
    fabric.run("srun", "echo", "precious" * 3)
    fabric.run("down")
    assert "whole" in fabric.out("verify")
    [segment] = [path for path in fabric.home.glob("**/0@0/*") if b"precious" * 3 in path.read_bytes()]
    intact = segment.read_bytes()
    for broken, said in (
        (intact.replace(b"precious", b"PRECIOUS"), b"damaged"),
        (intact[:-5], b"no end record"),
    ):
        segment.write_bytes(broken)
        verdict = fabric.run("verify", check=False)
        assert verdict.returncode == 1 and said in verdict.stdout
        assert said in fabric.run("logs").stderr
