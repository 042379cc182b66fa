"""The generator, the comparison and the shrinking, without a cluster."""

import json
import subprocess
from copy import deepcopy
from dataclasses import replace

import pytest

from tests.twins import journal
from tests.twins.comparison import faults
from tests.twins.fragments import KINDS
from tests.twins.generator import ROUND, generate
from tests.twins.outcome import Cost, Outcome, collect
from tests.twins.script import Fragment, Launch, Script, Trait
from tests.twins.shrinking import shrink
from tests.twins.site import Job
from tests.twins.trial import judge

SCRIPT = Script((Fragment("step", "srun true"),))
PLAIN = Outcome(
    facts={"exit status": "0", "command of job 0": "job.sh", "step ids of job 0": "0 1"},
    files={"job.out": b"a\nb\n", "job.err": b"oops\n", "a.any": b"a\nb\n"},
    environments={"a.env": {"PATH": "/bin", "SHLVL": "1"}},
    costs={"a.cost": Cost(0.1, 50, 10), "a.live.cost": Cost(0.1, 50, 10)},
)


def changed(part, key, value):
    outcome = deepcopy(PLAIN)
    getattr(outcome, part)[key] = value
    return outcome


def with_variable(name, value):
    return changed("environments", "a.env", PLAIN.environments["a.env"] | {name: value})


@pytest.mark.parametrize("first", [0, 1000])
def test_a_round_of_seeds_has_every_fragment_and_launch(first):
    scripts = [generate(seed) for seed in range(first, first + ROUND)]
    assert {each.name for script in scripts for each in script.fragments} == {kind.name for kind in KINDS}
    assert {script.launch for script in scripts} == set(Launch)
    assert scripts == [generate(seed) for seed in range(first, first + ROUND)]


def test_scripts_are_valid_for_their_shells():
    for script in map(generate, range(3 * ROUND)):
        shell = "bash" if "bash" in script.shell else "sh"
        checked = subprocess.run([shell, "-n"], input=script.text(), text=True, capture_output=True)
        assert (checked.returncode, checked.stderr) == (0, ""), script


@pytest.mark.parametrize(
    ("ours", "subject"),
    [
        (changed("facts", "exit status", "1"), "exit status"),
        (changed("facts", "mode of new", "-rw-r--r--"), "mode of new"),
        (changed("facts", "command of job 0", "wrapper"), "command of job 0"),
        (changed("facts", "step ids of job 0", "0 2"), "step ids of job 0"),
        (changed("files", "job.out", b"b\na\n"), "bytes of job.out"),
        (changed("files", "job.out", b"a\nb"), "bytes of job.out"),
        (changed("files", "job.out", b"a\nstepwire: a notice\nb\n"), "bytes of job.out"),
        (changed("files", "job.err", b"oops\nsrun: debug: leaked\n"), "bytes of job.err"),
        (changed("files", "a.any", b"a\nb\nb\n"), "bytes of a.any"),
        (with_variable("PYTHONUNBUFFERED", "1"), "PYTHONUNBUFFERED in a.env"),
        (with_variable("PATH", "/stepwire/bin:/usr/bin"), "PATH in a.env"),
        (changed("costs", "a.cost", Cost(2, 50, 10)), "cost in a.cost"),
        (changed("costs", "a.cost", Cost(0.1, 50, 300)), "cost in a.cost"),
        (changed("costs", "a.live.cost", Cost(2, 50, 10)), "cost in a.live.cost"),
        (changed("complaints", "journal", "lacks a line"), "journal"),
    ],
)
def test_a_difference_is_a_fault(ours, subject):
    assert list(faults(SCRIPT, PLAIN, ours)) == [subject]


@pytest.mark.parametrize(
    "ours",
    [
        changed("files", "job.err", b"stepwire: step JOB0.0 is hung\noops\n"),
        changed("files", "a.any", b"b\na\n"),
        with_variable("STEPWIRE_BACKEND", "slurm"),
        with_variable("PATH", "/tmp/stepwire-1/bin:/bin"),
        with_variable("PYTHONPATH", "/env/stepwire/site"),
        changed("costs", "a.cost", Cost(0.3, 60, 12)),
        changed("costs", "a.live.cost", Cost(0.1, 50, 300)),
    ],
)
def test_an_allowed_difference_is_no_fault(ours):
    assert faults(SCRIPT, PLAIN, ours) == {}


def test_a_step_number_may_be_taken_only_by_why_and_only_without_a_parent():
    container = Script((Fragment("container", "srun true", Trait.PARENTLESS),))
    shifted = changed("facts", "step ids of job 0", "0 2")
    asked = replace(shifted, was_asked_why=True)
    assert faults(container, PLAIN, shifted) and faults(SCRIPT, PLAIN, asked)
    assert not faults(container, PLAIN, asked)


def test_ids_nodes_and_folders_are_taken_out_and_modes_are_kept(tmp_path):
    outcomes = []
    for job, node, mode in ((17000001, "n1", 0o644), (17000009, "n3", 0o664)):
        folder = tmp_path / node
        folder.mkdir()
        (folder / "job.err").write_text(f"srun: error: {node}: task 0: Killed\n{job}.0 in {folder}\n")
        (folder / "job.err").chmod(mode)
        outcomes.append(collect(folder, folder, [Job(job, "FAILED", "9", "a", f"{folder}/a", str(folder))]))
    assert list(faults(SCRIPT, *outcomes)) == ["mode of job.err"]


def test_the_journal_has_the_bytes_or_verify_names_the_step():
    line = {"type": "line", "step": "2", "task": 0, "stream": "stdout"}
    events = [line | {"text": "a", "partial": False}, line | {"base64": "/w==", "partial": True}]
    seen = journal.viewed("\n".join(map(json.dumps, events)).encode())
    whole, more = {("2", 0, "stdout"): b"a\n\xff"}, {("2", 0, "stdout"): b"a\n\xff\n"}
    assert not journal.complaints(whole, seen, 0, "step 7.2: whole", False)
    assert list(journal.complaints(more, seen, 0, "step 7.2: whole", True)) == ["journal"]
    assert list(journal.complaints(more, seen, 1, "step 7.1: NOT WHOLE", True)) == ["journal"]
    assert list(journal.complaints(more, seen, 1, "step 7.2: NOT WHOLE", False)) == ["verify"]
    assert not journal.complaints(more, seen, 1, "step 7.1-3: NOT WHOLE", True)


def test_only_a_plain_side_that_agrees_with_itself_counts():
    odd = changed("files", "job.out", b"odd\n")

    def verdict(plain, ours):
        sides = {False: iter(plain), True: iter(ours)}
        return judge(lambda script, stepwire: next(sides[stepwire]), SCRIPT)

    assert list(verdict([PLAIN] * 3, [odd, PLAIN]).faults) == ["bytes of job.out"]
    unsteady = verdict([PLAIN, PLAIN, odd], [odd])
    assert not unsteady.faults and list(unsteady.unsteady) == ["bytes of job.out"]


def test_shrinking_keeps_only_what_the_fault_needs():
    a, b, c = (Fragment(name, f"echo {name}") for name in "abc")
    script = Script((a, b, c), Launch.SALLOC, "/bin/bash -l", ("set -e", "umask 077"), True, 0.5)

    def fails(script):
        return {a, c} <= set(script.fragments) and "set -e" in script.settings

    assert shrink(script, fails) == Script((a, c), settings=("set -e",))
    assert shrink(script, lambda script: b in script.fragments) == Script((b,))
    assert shrink(script, lambda script: False) == script


def test_a_journal_that_is_not_by_task_has_the_bytes_of_all():
    wrote = {("2", 0, "stdout"): b"a\n", ("2", 1, "stdout"): b"b\n"}
    assert not journal.complaints(wrote, {("2", None, "stdout"): b"b\na\n"}, 0, "step 7.2: whole", False)
    assert journal.complaints(wrote, {("2", None, "stdout"): b"a\na\n"}, 0, "step 7.2: whole", False)


def test_only_outside_a_batch_job_may_a_sitecustomize_be_cached():
    cached = "a/__pycache__/sitecustomize.cpython-311.pyc"
    ours = changed("files", cached, b"code")
    ours.facts |= {f"mode of {cached}": "-rw-r--r--", "mode of a/__pycache__": "drwxr-xr-x"}
    assert not faults(replace(SCRIPT, launch=Launch.SALLOC), PLAIN, ours)
    assert faults(replace(SCRIPT, launch=Launch.SBATCH), PLAIN, ours)
