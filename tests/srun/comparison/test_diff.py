"""`stepwire diff` on local nodes."""

import json
import sys

from stepwire.daemons.store.runs import read_run_file
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.srun.comparison.result import Change
from stepwire.srun.comparison.screen import in_brief
from tests.comparing import check_two_runs
from tests.faults.rig import contact_for, key_file
from tests.support import wait_until


def diff(fabric, *words, **options):
    return json.loads(fabric.out("diff", "--json", *words, **options))


def changes(found):
    return {
        each["name"]: (each["before"], each["after"])
        for each in found["changes"]
        if each["section"] != "usage"
    }


def submit(fabric, script, *flags, **env):
    """Returns once the job has ended and has its record."""
    job = fabric.out("sbatch", "--parsable", "-W", *flags, "--wrap", script, env=env, check=False).strip()
    wait_until((fabric.home / f"jobs/{job}/run.batch@0").exists)
    return job


def test_a_failed_import_names_the_python_that_ran(fabric):
    def verdict():
        return json.loads(fabric.out("why", "--json"))["verdict"]

    submit(fabric, f"srun {sys.executable} -c 'import absent'")
    wait_until(lambda: f"the step was started with {sys.executable}" in verdict()["evidence"])
    assert verdict()["advice"][0] == f"{sys.executable} -m pip list"
    job = submit(fabric, f"{sys.executable} -V; /usr/bin/python3 -c 'import absent'")
    wait_until(lambda: read_run_file(LocalDisk(str(fabric.home / "jobs")), f"{job}/run.batch@0")[0].python)
    among_others = verdict()
    assert "absent" in among_others["cause"] and "started with" not in str(among_others)


def test_two_runs_differ_in_what_was_changed_and_why_says_so(fabric):
    good, bad = check_two_runs(fabric)
    (note,) = json.loads(fabric.out("why", "--json"))["notes"]
    assert (
        note.startswith(f"changed since job {good}, which succeeded: commit ")
        and "torch 2.3.1 -> 2.4.0" in note
    )
    assert "changed since" not in fabric.out("why", good)
    waited = fabric.out("wait", bad, check=False)
    assert f"changed since job {good}" in waited and "2.4.0" not in waited
    assert all(f"next: stepwire diff {bad}" in each for each in (waited, fabric.out("why")))
    fabric.run("report", bad, "-o", "page.html")
    assert b"NCCL_ALGO Ring" not in fabric.read("page.html")
    code = "import stepwire; print(*(each.after for each in stepwire.diff().changes if each.name == 'torch'))"
    assert fabric.out("-c", code, program=sys.executable) == "2.4.0\n"


def test_a_run_that_is_repeated_shows_no_difference(fabric):
    script = 'echo "job $SLURM_JOB_ID at $(date) in $(mktemp -u)"; srun -n2 sh -c "echo pid \\$\\$"'
    for pane in "12":
        submit(fabric, script, "-n2", TMUX_PANE=pane, MASTER_PORT=f"2950{pane}")
    found = diff(fabric)
    assert not (changes(found) or found["only_a"] or found["only_b"] or found["notes"])


def test_a_checkpoints_time_and_a_chosen_node_are_no_accidents(fabric):
    for n in "12":
        submit(fabric, "true", "-w", f"n{n}", RESUME=f"runs/2024-05-0{n}_12-00-00")
    assert changes(diff(fabric)).keys() == {"RESUME", "--nodelist", "nodes"}


def test_the_last_good_run_has_the_same_name_and_index(fabric):
    good = submit(fabric, "exit 0", "-Jfit", "--array=0-2")
    submit(fabric, "exit 0", "-Jother")
    submit(fabric, "exit 2", "-Jfit")
    bad = submit(fabric, "exit $((SLURM_ARRAY_TASK_ID == 1))", "-Jfit", "--array=0-2")
    for words in ([], [bad], [good, bad], [f"{bad}_1"], ["fit"]):
        found = diff(fabric, *words)
        assert (found["a"]["job"], found["b"]["job"]) == (f"{good}_1", f"{bad}_1")
    assert changes(diff(fabric, f"{bad}_0", f"{bad}_1"))["SLURM_ARRAY_TASK_ID"] == ("0", "1")
    refused = fabric.run("diff", "other", check=False)
    assert refused.returncode and b"no run called other has succeeded before" in refused.stderr


def test_attempts_are_compared(fabric):
    requeue = '[ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }'
    job = submit(fabric, f"srun echo try${{SLURM_RESTART_COUNT:+ again}}; {requeue}")
    found = wait_until(lambda: changes(seen := diff(fabric, f"{job}@0", job)) and seen)
    assert changes(found)[""] == ("echo try", "echo try again") and found["a"]["state"] == "REQUEUED"


def test_a_late_step_is_recorded_if_it_fails(fabric):
    for word in ("one", "two"):
        job = submit(fabric, "for n in $(seq 9); do srun true; done; srun false $WORD", WORD=word)
    wait_until(lambda: changes(diff(fabric, int(job) - 1, job)).get("") == ("false one", "false two"))


def test_without_a_record_only_the_lines_are_compared(fabric):
    first, second = submit(fabric, "echo fine", X="1"), submit(fabric, "echo odd", X="2")
    fabric.run("down")
    record = fabric.home / f"jobs/{first}/run.batch@0"
    for harm, words in ((lambda: record.write_bytes(b"x"), "is damaged"), (record.unlink, "has no record")):
        harm()
        found = diff(fabric, first, second)
        assert words in found["notes"][0] and not changes(found) and found["only_b"][0]["text"] == "odd"


def test_a_viewers_key_reads_no_record(fabric):
    fabric.run("up", env={"STEPWIRE_LISTEN": "127.0.0.1"})
    for word in ("one", "two"):
        submit(fabric, "true", WORD=word)
    owner, viewer = (
        diff(fabric, env={"STEPWIRE_KEY": key_file(fabric, role, contact_for(fabric, role, role))})
        for role in ("owner", "viewer")
    )
    assert changes(owner) == {"WORD": ("one", "two")}
    assert not changes(viewer) and "cannot be read" in viewer["notes"][0]


def test_long_log_files_are_compared_at_both_ends(fabric):
    middle = "".join(f"step {n} loss {1 / n:.5f} {'x' * 60}\n" for n in range(1, 120_000))
    (fabric.cwd / "a.log").write_text(f"precision fp32\n{middle}done\n")
    (fabric.cwd / "b.log").write_text(f"precision bf16\n{middle}api_key=tiger1lily \x1b]0;x\x07refused\n")
    found = diff(fabric, "a.log", "b.log")
    assert [each["text"] for each in found["only_a"]] == ["precision fp32", "done"]
    assert [each["text"] for each in found["only_b"]] == ["precision bf16", "api_key=*** refused"]
    assert "only a part of the output of a.log" in found["notes"][1]


def test_why_only_names_where_a_secret_has_changed():
    assert in_brief(Change("variable", "URL", "x://a:***@b", "x://a:***@b", secret=True)) == "a secret in URL"
