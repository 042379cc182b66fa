"""Whose fault it is, what to do next, and the rules for blocks, closing statements and NCCL."""

import pytest

import stepwire

STEPS = "".join(f"step {n} loss=0.5\n" for n in range(5))
CHATTER = "".join(f"sample {n} is aligned\n" for n in range(12))
RULE = "-" * 60 + "\n"


def traceback(error, function="<module>"):
    return f'Traceback (most recent call last):\n  File "t.py", line 1, in {function}\n    work()\n{error}\n'


def labelled(label, text):
    return "".join(f"{label}{line}\n" for line in text.splitlines())


def timeout(rank, number=9, call="ALLREDUCE", size=8):
    work = f"WorkNCCL(SeqNum={number}, OpType={call}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600)"
    return (
        f"[rank{rank}]:[E1 ] [Rank {rank}] Watchdog caught collective operation timeout: {work} ran for 601\n"
    )


def dump(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E1 ] Received a dump signal due to a collective timeout from  rank 0. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.\n"
    )


def warning(host, text):
    return f"{host}:51:52 [0] transport/net_ib.cc:2 NCCL WARN {text}\n"


def table(rank, local, code, host):
    return (
        f"  host      : {host}\n  rank      : {rank} (local_rank: {local})\n  exitcode  : {code} (pid: 5)\n"
    )


def told(node, task, how):
    return f"srun: error: {node}: task {task}: {how}\n"


def lsf(closing):
    script = "# LSBATCH: User input\n./solve || echo 'ERROR: it failed'\n"
    return f"Sender: LSF System\n{RULE}{script}{RULE}\n{closing}\n\nResource usage summary:\n"


def pyxis(*lines):
    said = "".join(f"slurmstepd: error: pyxis: {line}\n" for line in lines)
    return said + told("n1", 0, "Exited with exit code 1")


PORT = "NET/IB : mlx5_1:1 Got non-fatal async event: port error(10)"
LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
# The log, then the kind, the ranks, the nodes, the fault, and words of the verdict.
CASES = {
    "a reason of several lines": (
        "     Error in routine f (1):\n     no cholesky\n     factor\n %%%%%%%%%%%%\n\n     stopping ...\n",
        "error", [], [], "code", "no cholesky factor",
    ),
    "a reason above a table": (
        "the SCF did not converge\n" + "  diag  132  0.006  0.44\n" * 30 + "ABNORMAL_TERMINATION\n",
        "error", [], [], "code", "did not converge",
    ),
    "a site's summary is no progress": (
        "ERROR: the mesh has a hole\n" + "".join(f"{name} used : 5\n" for name in "abcdefghijkl"),
        "error", [], [], "code", "has a hole",
    ),
    "ordinary lines are": (
        "ERROR: the mesh has a hole\n" + CHATTER,
        "unknown", [], [], "unknown", "no cause found",
    ),
    "a command's death is not got over": (
        traceback("KeyError: 1") + CHATTER,
        "error", [], [], "code", "KeyError",
    ),
    "the next command misses its result": (
        traceback("KeyError: 1") + CHATTER + traceback("FileNotFoundError: out.csv"),
        "error", [], [], "code", "failed: KeyError",
    ),
    "a logger's label": (
        labelled("(Worker pid=7) ERROR 01-01 [w.py:9] ", traceback("ValueError: no room")),
        "error", [], [], "code", "failed: ValueError: no room",
    ),
    "a translated shell": (
        "job.sh: Zeile 5: 4991 Speicherzugriffsfehler ./solve\n", "killed", [], [], "code", "Speicherzugriff",
    ),
    "everyday words at the end": (
        "reading\nunable to parse line 7\n",
        "error", [], [], "code", "unable to parse",
    ),
    "a label behind a bar": (
        "[rank0]: a\n 5%|#  | 5/99 [00:01<00:09, 9.9it/s]" + labelled("[rank3]: ", traceback("KeyError: 1")),
        "error", [3], [], "code", "KeyError",
    ),
    "a listing has no labels": (
        "".join(f"{n:4}: x = {n}\n" for n in range(1, 30)) + CHATTER * 3 + traceback("KeyError: 1"),
        "error", [], [], "code", "KeyError",
    ),
    "LSF's success": (
        lsf("Successfully completed.") + traceback("OSError: once", "f"),
        "healthy", [], [], "unknown", "survived 1 error",
    ),
    "LSF's memory": (
        lsf("TERM_MEMLIMIT: job killed.\nExited with exit code 137.") + STEPS,
        "killed", [], [], "limit", "out of memory",
    ),
    "LSF's exit code": (lsf("Exited with exit code 3.") + CHATTER, "error", [], [], "unknown", "exit code 3"),
    "PBS's memory": (
        "=>> PBS: job killed: mem 9kb exceeded limit 4kb\n",
        "killed", [], [], "limit", "PBS says",
    ),
    "seff": (STEPS + "State: TIMEOUT (exit code 0)\n", "ended", [], [], "limit", "time limit"),
    "a complaint long before the limit": (
        "CondaError: run init\n" + LIMIT,
        "ended", [], [], "limit", "before that: Conda",
    ),
    "a restart": (
        labelled("[rank1]: ", traceback("KeyError: 1")) + "E1 failed (exitcode: 1) local_rank: 1\n" + STEPS,
        "unknown", [], [], "unknown", "no cause found",
    ),
    "an image that is not there": (
        pyxis("failed to import docker image", "    [INFO] Querying", "    [ERROR] error code: 401"),
        "error", [], [], "code", "error code: 401",
    ),
    "faulthandler": (
        "Fatal Python error: Segmentation fault\n\nCurrent thread 0x7f (most recent call first):\n"
        '  File "/e/site-packages/h5.py", line 3 in read\n  File "t.py", line 9 in load\n',
        "killed", [], [], "code", 'crashed at File "t.py", line 9 in load',
    ),
    "Open MPI 5": (
        f"negative density\n{RULE}MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\n"
        f'{RULE}prterun has exited due to process rank 1 with PID 0 on node n7 calling\n"abort". This may\n',
        "error", [1], ["n7"], "code", "negative density",
    ),
    "a broken GPU": (
        labelled("[rank5]: ", traceback(ECC)) + table(5, 1, 1, "g07.site.org"),
        "error", [5], ["g07.site.org"], "node", "next: --exclude=g07\n",
    ),
    "a host is never shell": (
        labelled("[rank5]: ", traceback(ECC)) + table(5, 1, 1, "$(reboot)"), "error", [5], [], "node", "ECC",
    ),
    "a launch failure decides nothing": (
        traceback("RuntimeError: CUDA error: unspecified launch failure"),
        "error", [], [], "unknown", "BLOCKING",
    ),
    "a limit on files": (traceback("OSError: [Errno 27] File too large"), "error", [], [], "limit", "ulimit"),
    "a full disk": (
        traceback("OSError: [Errno 122] Disk quota exceeded"),
        "error", [], [], "limit", "quota -s",
    ),
    "the fabric": (warning("g1", PORT) + warning("g2", PORT), "error", [], [], "unknown", "the fabric"),
    "a port that came back": (warning("g1", PORT) + STEPS, "unknown", [], [], "unknown", "no cause found"),
    "NCCL's memory in a hang": (
        "[rank2]: " + warning("g1", "Cuda failure 2 'out of memory'") + timeout(0) + timeout(1),
        "error", [2], ["g1"], "limit", "out of memory",
    ),
    "sizes that differ": (
        timeout(0) + timeout(1, size=4) + timeout(2),
        "hang", [1], [], "code", "do not match",
    ),
    "one against one": (timeout(0) + timeout(1, call="BROADCAST"), "hang", [], [], "code", "mismatched"),
    "sizes may differ in all-to-all": (
        "".join(timeout(n, call="ALLTOALL_BASE", size=max(n, 1)) for n in range(3)),
        "hang", [], [], "unknown", "suspect a GPU",
    ),
    "one that waits is not absent": (
        timeout(0) + dump(1, 9, 8) + dump(2, 8, 8),
        "hang", [2], [], "unknown", "never entered",
    ),
    "PyTorch names it": (
        timeout(0) + "  - [3] finished collective #8, but didn't join collective #9, NCCL says\n",
        "hang", [3], [], "unknown", "never entered",
    ),
    "Gloo's mismatch": (
        traceback("RuntimeError: Detected mismatch between collectives on ranks"),
        "error", [], [], "code", "not match",
    ),
    "torchrun's word adds nothing to a timeout": (
        timeout(0) + "E1 failed (exitcode: -6) local_rank: 0\n", "hang", [], [], "unknown", "timed out",
    ),
    "a rank is not srun's task": (
        labelled("[rank1]: ", traceback(ECC)) + told("g11", 0, "Exited with exit code 1")
        + told("g12", 1, "Terminated"),
        "error", [1], [], "node", "ECC",
    ),
    "the task that exited may be the victim": (
        traceback(ECC) + traceback("RuntimeError: ncclRemoteError")
        + told("g11", 0, "Exited with exit code 1"),
        "error", [], [], "node", "ECC",
    ),
    "another rank went on after a port error": (
        "3: " + warning("g1", PORT) + labelled("0: ", STEPS), "unknown", [], [], "unknown", "no cause found",
    ),
    "a port error alone did not cause the limit": (
        warning("g1", PORT) + LIMIT, "ended", [], [], "limit", "port error",
    ),
    "numbers within a group": (
        "[rank4]: NCCL [Rank 0]: Ranks 1 failed to pass monitoredBarrier\n",
        "hang", [], [], "unknown", "timed out",
    ),
    "an earlier attempt's node": (
        LIMIT.replace("TIME LIMIT", "NODE FAILURE") + "resuming\n" + traceback("KeyError: 1"),
        "error", [], [], "code", "KeyError",
    ),
    "an old Xid": (
        "NVRM: Xid (PCI:0:7): 79, GPU has fallen off the bus.\n" + traceback("KeyError: 1"),
        "error", [], [], "code", "KeyError",
    ),
    "a name is no hardware": (
        traceback("AttributeError: no attribute 'CUDA_ERROR_ECC_UNCORRECTABLE'"),
        "error", [], [], "code", "Attr",
    ),
    "all ranks abort": (
        "no grid\n" + "".join(f"application called MPI_Abort(W, 1) - process {n}\n" for n in range(256)),
        "error", [], [], "code", "no grid",
    ),
    "a summary's complaint": (
        "50 reads could not be aligned\n",
        "unknown", [], [], "unknown", "no cause found",
    ),
    "a rule that was tried again": (
        "Error in rule align:\n    jobid: 3\nFinished job 0.\n5 of 5 steps (100%) done\n",
        "unknown", [], [], "unknown", "no cause found",
    ),
    "MATLAB": (
        "Index exceeds the array.\n\nError in fit (line 3)\n",
        "error", [], [], "code", "Index exceeds",
    ),
    "a label behind another": ("job/0 [rank2]: RuntimeError: nan\n", "error", [2], [], "code", "nan"),
    "a log line, its traceback, and the limit": (
        labelled("[rank4]: ", "CUDA error: bad ordinal\n" + traceback("RuntimeError: abort")) + LIMIT,
        "error", [4], [], "code", "then the job reached",
    ),
    "an interrupt": (traceback("KeyboardInterrupt"), "killed", [], [], "unknown", "interrupted"),
    "a box": (
        " * [ABORT]     *\n *  \\___/  check failed *\n * / \\  cholesky.F:94 *\n",
        "error", [], [], "code", "check failed cholesky.F",
    ),
    "the last error, though one like it was survived": (
        traceback("KeyError: 1", "f") + CHATTER + traceback("KeyError: 2", "f"),
        "error", [], [], "code", "failed: KeyError: 2",
    ),
    "a mild complaint before an exception": (
        "CondaError: run init\n" + traceback("KeyError: 1"), "error", [], [], "code", "failed: KeyError",
    ),
    "an abort for the scheduler's limit": (
        "application called MPI_Abort(W, 1) - process 1\n=>> PBS: job killed: vmem 9 exceeded limit 4\n",
        "killed", [], [], "limit", "out of memory",
    ),
    "only the signal to dump": (
        dump(1, 8, 8).replace(" rank 0", "this local rank"), "hang", [], [], "unknown", "timed out",
    ),
    "teardown": (
        STEPS + "Training completed\n[E1 ] NCCL error: unhandled system error\n",
        "unknown", [], [], "unknown", "no cause found",
    ),
}  # fmt: skip


@pytest.mark.parametrize("text, kind, ranks, nodes, fault, words", CASES.values(), ids=CASES)
def test_verdict(tmp_path, text, kind, ranks, nodes, fault, words):
    (tmp_path / "log").write_text(text)
    verdict = stepwire.why(tmp_path / "log")
    said = "\n".join(verdict.lines) + "\n"
    assert (verdict.kind, verdict.ranks, verdict.nodes, verdict.fault) == (kind, ranks, nodes, fault), said
    assert words in said
    assert fault != "code" or "network" not in said


@pytest.mark.parametrize("loss", ["loss_step=nan", "loss is nan", "| lm loss: NaN |", "{'loss': nan}"])
def test_why_and_metrics_see_the_same_divergence(fabric, loss):
    (fabric.cwd / "log").write_text(f"{STEPS}step 5 {loss}\n")
    assert stepwire.why(fabric.cwd / "log").cause == "the loss is NaN from step 5"
    assert "became nan at step 5" in fabric.out("metrics", "log")


@pytest.mark.parametrize("error", ["forrtl: severe (29): file not found", "thread 'main' panicked at a.rs:1"])
def test_an_early_error_of_any_known_kind_is_found_in_a_large_file(fabric, error):
    (fabric.cwd / "log").write_text(f"{error}\n" + STEPS * 250_000)
    assert f"the first error in log: {error}" in fabric.out("why", "log")


@pytest.mark.parametrize(("losses", "rise"), [([2e8, 3e16], "step 31 "), ([1e-6, 0.9], ""), ([90, 0.5], "")])
def test_a_divergence_says_since_when_the_loss_was_far_too_high(fabric, losses, rise):
    values = [*(3 / n for n in range(1, 31)), *losses, "inf", "nan"]
    (fabric.cwd / "log").write_text("".join(f"step {n} loss {x}\n" for n, x in enumerate(values, 1)))
    said = fabric.out("why", "log")
    assert "infinite from step 33" in said and (f"too high since: {rise}" in said) == bool(rise)


def test_a_line_without_a_label_is_not_taken_for_the_failed_ranks(fabric):
    text = "bad mesh\nfile 17\nsrun: error: n1: task 0: Exited with exit code 1\nfile 18\n"
    (fabric.cwd / "log").write_text(text)
    assert "may be another rank's" in fabric.out("why", "log")
    (fabric.cwd / "log").write_text(text + "stepwire: rank 0 on n1 failed: exit code 1, after: bad mesh\n")
    assert fabric.out("why", "log").startswith("rank 0 on n1 failed: exit code 1, after: bad mesh\n")
    done = fabric.run("logs", "--errors", "-", input=b"bad mesh\n")
    assert not done.stdout and b"stepwire why" in done.stderr
