"""--forward-files, and the reading of Ray's files, on a real fabric."""

import os
from collections import Counter

import pytest

from stepwire.daemons.node.files.ray_logs import log_filter

# Lets a task wait until a line has come out at the other end.
SEEN = 'seen() { until grep -qs -- "$1" out; do sleep 0.02; done; }\n'


def forwarded(fabric, script, *flags, pattern="logs/**/*.log"):
    """The lines of srun's stdout, without the node's name."""
    with open(fabric.cwd / "out", "wb") as out:
        fabric.run("srun", *flags, "--forward-files", pattern, "bash", "-c", SEEN + script, stdout=out)
    return [line.partition(b":")[2].decode() for line in fabric.read("out").splitlines()]


def test_late_files_and_folders_arrive_live_and_the_last_write_is_kept(cluster):
    script = """mkdir -p logs/a; echo one >logs/a/x.log; seen one
        mkdir logs/b; printf 'no newline' >logs/b/y.log"""
    assert forwarded(cluster, script) == ["a/x.log: one", "b/y.log: no newline"]
    assert cluster.out("logs").splitlines() == ["n1:a/x.log: one", "n1:b/y.log: no newline"]


@pytest.mark.parametrize(
    "change",
    [
        "echo two >>logs/w.log; mv logs/w.log logs/w.log.1; echo three >logs/w.log",
        "echo two >>logs/w.log; mv logs/w.log logs/w.1.log; echo three >logs/w.log",
        "echo two >logs/w.log; seen two; echo three >logs/w.log",
        "exec 3>>logs/w.log; mv logs elsewhere; echo two >&3; seen two; echo three >&3",
        "exec 3>>logs/w.log; echo two >&3; rm -r logs; echo three >&3",
    ],
    ids=["renamed", "renamed to a match", "truncated", "moved", "deleted"],
)
def test_each_line_arrives_once_and_in_order(cluster, change):
    lines = forwarded(cluster, f"mkdir logs; echo one >logs/w.log; seen one; {change}")
    assert lines == ["w.log: one", "w.log: two", "w.log: three"]


def test_old_content_is_left_out_unless_it_is_written_anew(cluster):
    (cluster.cwd / "logs").mkdir()
    for name in ("grows", "idle", "touched", "again"):
        (cluster.cwd / f"logs/{name}.log").write_text("old\n")
    script = "echo new >>logs/grows.log; seen new; touch logs/touched.log; echo old >logs/again.log"
    assert forwarded(cluster, script) == ["grows.log: new", "again.log: old"]


@pytest.mark.parametrize("limit", [4096, 128])
def test_a_thousand_files(fabric, limit):
    fabric.bash(f"ulimit -n {limit}; stepwire up --nodes 1")
    script = """mkdir -p logs/old; for i in $(seq 1000); do echo first $i >logs/$i.log; done
        until [ $(wc -l <out) = 1000 ]; do sleep 0.05; done
        for i in $(seq 1000); do echo second $i >>logs/$i.log; done; mv logs/9*.log logs/old"""
    expected = [f"{i}.log: {word} {i}" for i in range(1, 1001) for word in ("first", "second")]
    assert Counter(forwarded(fabric, script)) == Counter(expected)


def test_a_large_file_is_complete_when_the_step_ends(cluster):
    assert forwarded(cluster, "mkdir logs; seq 400000 >logs/w.log") == [
        f"w.log: {i}" for i in range(1, 400001)
    ]


def test_only_regular_files_are_read_and_never_the_output(cluster):
    script = """mkfifo fifo; ln -s /dev/zero zero; ln -s nowhere broken; ln -s out link; mkdir folder
        echo one >real; seen one; echo two >>real; seen two"""
    assert forwarded(cluster, script, pattern="*") == ["real: one", "real: two"]


def test_hostile_names_cannot_forge_lines(cluster):
    script = r"""mkdir logs; echo x >$'logs/a\nn2:b\e[2J\xff {0} %j.log'"""
    assert forwarded(cluster, script) == [r"a\x0an2:b\x1b[2J\xff {0} %j.log: x"]


def test_a_folder_whose_name_looks_like_a_glob(cluster):
    cluster.cwd = cluster.cwd / os.fsdecode(b"run[1]*\xff")
    cluster.cwd.mkdir()
    assert forwarded(cluster, "mkdir logs; echo x >logs/w.log") == ["w.log: x"]


def test_steps_and_nodes_that_see_one_file_forward_it_once(cluster):
    (cluster.cwd / "job.sh").write_text(f"""#!/bin/bash
#SBATCH -N2 --output=out --forward-files=*.log
#SBATCH --forward-files out
{SEEN}
printf 'script '; echo start >>shared.log; seen start; echo goes on
for step in a b c; do
    srun --overlap bash -c "seq -f $step\\$SLURM_PROCID-%g 200 >>shared.log" &
done
wait
captured=$(srun -N1 -n1 -w n2 bash -c '{SEEN} echo inner >own.log; seen inner; echo value')
echo "captured $captured"
echo end >>shared.log
""")
    cluster.bash("sbatch --wait job.sh")
    lines = cluster.read("out").decode().splitlines()
    rows = [f"{step}{task}-{i}" for step in "abc" for task in (0, 1) for i in range(1, 201)]
    assert Counter(line.split(".log: ")[1] for line in lines if ".log: " in line) == Counter(
        ["start", *rows, "inner", "end"]
    )
    assert "n1:shared.log: start" in lines
    assert "captured value" in lines
    assert not [line for line in lines if ":out: " in line]


def test_captured_output_of_srun_holds_no_forwarded_line(cluster):
    inner = "srun --forward-files x.log sh -c 'echo forwarded >x.log; echo value'"
    (cluster.cwd / "job.sh").write_text(f'#!/bin/bash\nprintf open\nvalue=$({inner})\necho "[$value]"\n')
    cluster.bash("sbatch --wait -o out job.sh")
    assert cluster.read("out") == b"open\nn1:x.log: forwarded\n[value]\n"


@pytest.mark.parametrize("between", ["rm x.log", ""])
def test_a_later_step_that_writes_the_same_file_again(cluster, between):
    step = "srun --forward-files x.log sh -c 'echo same >x.log'"
    (cluster.cwd / "job.sh").write_text(f"#!/bin/bash\n{step}\n{between}\n{step}\n")
    cluster.bash("sbatch --wait -o out job.sh")
    assert cluster.read("out") == b"n1:x.log: same\n" * 2


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_rays_markers_are_hidden_wherever_the_reads_end(size):
    data = b":job_id:01\nearly\n:actor_name:Learner\n:task_name:f\nsay :job_id: aloud\n:jo"
    log, pieces = log_filter(b"/logs/worker-ab12-01-77.out"), {}
    for start in range(0, len(data), size):
        for label, piece in log.feed(data[start : start + size]):
            pieces[label] = pieces.get(label, b"") + piece
    assert pieces == {"worker[77]": b"early\n", "Learner[77]": b"say :job_id: aloud\n"}
    assert log.rest() == b":jo"


def test_of_rays_monitor_only_errors_and_events_are_kept():
    at = b"2026-01-02 03:04:05,678\t"
    error = at + b"ERROR monitor.py:9 -- broken\n  File x\n"
    status = at + b"INFO autoscaler.py:4 -- \nNode status\n"
    event = at + b"INFO monitor.py:4 -- :event_summary:no node fits\n"
    assert log_filter(b"/logs/monitor.log").feed(status + error + status + event) == [
        ("monitor.log", error + event.replace(b":event_summary:", b""))
    ]
