"""--hang-after, --on-hang and --notify on the local back end, and the rules behind them."""

import itertools
import json
import os
import sys
import time
from unittest.mock import MagicMock, patch

import pytest

from stepwire.daemons.hub.silence import Silence, waits_for_reader
from stepwire.daemons.hub.watchdog import Watchdog
from stepwire.fabric.journal import ledger
from stepwire.fabric.journal.disk import LocalDisk
from stepwire.schemas import wire
from stepwire.schemas.errands import Check, Errand, Hook
from stepwire.schemas.evidence import Evidence, pack_evidence, saved_evidence
from stepwire.schemas.frames import Frame, Notice
from stepwire.schemas.ids import StepKey
from stepwire.schemas.messages import ProbeReport
from stepwire.schemas.specs import Guard
from stepwire.schemas.status import TaskProbe
from stepwire.schemas.steps import SourceState, StepInfo, StreamState
from stepwire.schemas.story import Ruling, Standing, Trouble
from stepwire.srun.watchdog import acting
from stepwire.srun.watchdog.errand import act
from stepwire.srun.watchdog.hooks import run_hook
from tests.support import wait_until


def counted(silence, seconds, held=lambda second: False, counts=True):
    for second in range(seconds):
        silence.advance(1, counts=counts)
        if silence.wants_look(20, writing=False):
            silence.looked(held(second))
    return silence.seconds


@pytest.mark.parametrize("written", [0, 5])
def test_without_options_evidence_is_saved_once_unasked_and_only_of_a_step_that_wrote(written, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(
        "stepwire.daemons.hub.watchdog.time", MagicMock(monotonic=clock.__next__, time_ns=int)
    )
    step, table, relay = MagicMock(key=StepKey(1, 0), outcome=None, silences=[0]), MagicMock(), MagicMock()
    step.spec, step.stored.verdict, step.live.writer.end = MagicMock(guard=Guard()), None, 9
    step.live.stalled = step.live.trouble = step.awaits_ruling = False
    step.state.sources, step.state.streams = [SourceState("n1", 1)], {0: StreamState(written)}
    table.steps = {step.key: step}
    relay.gather.return_value = ProbeReport([TaskProbe(task=0, pid=1, activity="sleeping")])
    watchdog, saved = Watchdog(table, relay), []
    for second in range(1000):
        watchdog.tick(1)
        saved += [second] * (table.collector.note.call_count - len(saved))
    assert saved == ([300] if written else [])
    assert not any(call.args[0].asked for call in relay.gather.call_args_list)


def test_time_suspended_or_held_up_does_not_count():
    assert counted(Silence(), 100, counts=False) == 0
    silence = Silence()
    assert 95 <= counted(silence, 200, held=lambda second: 8 <= second < 108) <= 100
    silence.progressed(seconds_ago=110)  # just before the suspension, for all that is known
    assert silence.seconds <= 10
    probes = [TaskProbe(task=0, pid=1, activity="stopped", suspended=True)]
    assert waits_for_reader(probes) and waits_for_reader([])
    assert not waits_for_reader([*probes, TaskProbe(task=1, pid=2, activity="sleeping")])


@pytest.mark.parametrize("ticks", [[8], [1] * 8], ids=["frozen with the job", "outside the job"])
def test_a_suspension_between_two_looks_does_not_count(ticks):
    silence = Silence()
    before = counted(silence, 100)
    for seconds in ticks:
        silence.advance(seconds, counts=True, heard=False)
    assert not silence.advance(1, counts=True)
    assert before - 3 <= silence.seconds <= before


def test_evidence_is_bounded_and_outlasts_other_notices():
    probes = [
        TaskProbe(task=n, pid=n, activity="sleeping", stacks=[[os.urandom(8).hex() for _ in range(100)]])
        for n in range(512)
    ]
    packed = pack_evidence(Evidence(time_ns=1, position=0, quiet_seconds=9, hung=True, probes=probes))
    state = ledger.first_state(StepInfo(key=StepKey(1, 0), name="", task_count=1, started_ns=0), [])
    for notice in [Notice("hang", "", 1, [], packed)] * 2 + [Notice("silent", "", n) for n in range(40)]:
        ledger.apply_frame(state, -1, notice, 0, 0)
    assert len(state.notices) == 16 and len(wire.pack(state)) < 270_000
    assert saved_evidence(state.notices).probes[511].stacks[0][0] == probes[511].stacks[0][0]
    assert wire.Codec(Frame).unpack(wire.pack([7, "silent", "", 1, []])) == Notice("silent", "", 1)


def test_a_hook_has_a_deadline_and_its_failure_is_told(tmp_path):
    def run(command, seconds):
        return run_hook(Hook(command, dict(os.environb), bytes(tmp_path)), {}, b"{}", seconds)

    assert run(b"sleep 600", 0.1) == "was killed after 0.1 s"
    assert run(b"echo no mail >&2; exit 3", 60) == "exited with 3: no mail"
    flood = b"ulimit -f 100; yes | head -c 10000000 >&2 && echo done >&2; exit 1"
    assert run(flood, 60) == "exited with 1: done"


def events(fabric, last="end", count=1):
    wait_until(lambda: fabric.read("events").count(f'"event": "{last}"'.encode()) >= count, what=last)
    return [json.loads(line) for line in fabric.read("events").splitlines()]


STUCK = "import time\ndef read_shard(): time.sleep(600)\nprint('$(touch injected) loss=nan'); read_shard()"


def test_a_hang_is_told_cancelled_and_explained_afterwards(fabric):
    options = "--hang-after=1", "--on-hang=cancel", "--notify=cat >>events; exit 1"
    done = fabric.run("srun", *options, sys.executable, "-c", STUCK, check=False)
    assert done.returncode and b"is hung" in done.stderr and b"exited with 1" in done.stderr
    told = events(fabric)
    assert sorted(each["event"] for each in told) == ["divergence", "end", "hang"]
    assert "$(touch injected)" in json.dumps(told) and not (fabric.cwd / "injected").exists()
    assert json.loads(fabric.out("why", "--json"))["verdict"]["kind"] == "hang"
    assert "read_shard" in fabric.out("why")


def test_a_hang_is_only_reported_unless_more_is_asked(fabric):
    script = "echo a; until [ -s events ]; do sleep 0.5; done; echo b"
    assert fabric.out("srun", "--hang-after=1", "--notify=cat >>events", "sh", "-c", script) == "a\nb\n"
    assert [each["event"] for each in events(fabric)] == ["hang", "end"]
    assert json.loads(fabric.out("why", "--json"))["verdict"]["kind"] == "healthy"


def test_a_script_is_requeued_and_its_hook_hears_each_event_once(fabric):
    (fabric.cwd / "job.sh").write_text(
        "#!/bin/bash\n#SBATCH --hang-after=2s --on-hang requeue\n#SBATCH --notify='cat >>events'\n"
        '[ "$SLURM_RESTART_COUNT" ] || stepwire srun sleep 600\nstepwire srun false\n'
    )
    fabric.run("sbatch", "job.sh")
    assert [each["event"] for each in events(fabric, count=2)] == ["hang", "end", "failure", "end"]
    assert "it hung before, in attempt 0" in fabric.out("why")


def test_a_failure_is_told_while_other_tasks_hold_their_nodes(fabric):
    script = "[ $SLURM_PROCID = 1 ] && exit 3; until [ -s events ]; do sleep 0.1; done"
    fabric.run("srun", "-n2", "sh", "-c", script, env={"STEPWIRE_NOTIFY": "cat >>events"}, check=False)
    assert [each["event"] for each in events(fabric)] == ["failure", "end"]


def test_bad_options(fabric):
    for option, complaint in [("--hang-after=5x", b"not a duration"), ("--on-hang=cancel", b"--hang-after")]:
        done = fabric.run("srun", option, "true", check=False)
        assert done.returncode and complaint in done.stderr and done.stderr.count(b"\n") == 1


def test_a_notice_is_not_glued_to_a_bar(fabric):
    bar = r"printf '\rbar %s' {0} >&2; until [ $(grep -c 'no progress' out) = {0} ]; do sleep 0.5; done"
    (fabric.cwd / "step.sh").write_text(bar.format(1))
    script = f"stepwire srun sh step.sh; {bar.format(2)}"
    fabric.run("sbatch", "--wait", "-o", "out", "--hang-after=3", "--wrap", script)
    assert [line[:8] for line in fabric.read("out").split(b"\n")] == [
        b"\rbar 1",
        b"srun: st",
        b"\rbar 2",
        b"stepwire",
        b"",
    ]


def act_on_hang(capfd, attempt, still_hung=True, missed_looks=0):
    """What a requeue errand has had recorded and has done, in order. Its hub is `missed_looks` late."""
    key, backend, happened, looks = StepKey(1, 0, attempt), MagicMock(), [], itertools.count()
    state = ledger.first_state(StepInfo(key=key, name="", task_count=1, started_ns=0), [])
    evidence = Evidence(time_ns=2, position=0, quiet_seconds=9, hung=True, probes=[])
    state.notices = [
        Notice("watchdog", "of an earlier hang", 1),
        Notice("hang", "", 2, [], pack_evidence(evidence)),
    ]

    def look():
        if next(looks) >= missed_looks:
            for remark in map(json.loads, capfd.readouterr().out.splitlines()):
                state.notices.append(Notice(remark["kind"], remark["text"], time.time_ns()))
                happened.extend(remark["text"].split()[:1])
        return state, 0

    backend.catalog().state.return_value = state
    backend.catalog().reader().state_at = look
    backend.requeue = lambda *_: happened.append("requeued")
    backend.standing.return_value = Standing(attempt=attempt, is_running=True)
    backend.catalog().files = LocalDisk("/nonexistent")
    earlier = [Ruling(attempt=n, trouble=Trouble(kind="hang"), action="requeue") for n in range(attempt)]
    backend.cancel = backend.cancel_named = lambda *_: happened.append("cancelled")
    errand = Errand(
        event="hang",
        backend="local",
        step=key,
        job_name="1",
        hooks=[],
        action="requeue",
        check=Check(limit_seconds=9),
    )
    with (
        patch("stepwire.srun.alarms.check.is_hung", return_value=still_hung),
        patch.multiple(acting, keep_ruling=MagicMock(), rulings_on=lambda *_: earlier, signal=MagicMock()),
        patch.object(acting.Actor, "_trouble", return_value=Trouble(kind="hang", likeness="new")),
    ):
        act(backend, errand)
    return happened


@pytest.mark.parametrize("missed_looks", [0, 3])
def test_requeues_are_bounded_and_each_action_waits_for_its_notice(capfd, missed_looks):
    assert act_on_hang(capfd, 2, missed_looks=missed_looks) == ["requeueing", "requeued"]
    assert act_on_hang(capfd, 3, missed_looks=missed_looks) == ["cancelling", "cancelled"]


def test_a_hub_that_never_records_the_notice_does_not_keep_a_hung_job(capfd, monkeypatch):
    monkeypatch.setattr("stepwire.srun.watchdog.errand._JOURNAL_SECONDS", 0.2)
    assert act_on_hang(capfd, 0, missed_looks=float("inf")) == ["requeued"]


def test_a_job_that_works_again_at_the_second_look_is_spared(capfd):
    assert act_on_hang(capfd, 0, still_hung=False) == []
    assert "is left alone" in capfd.readouterr().out


def test_why_says_when_the_rate_fell(fabric):
    bar = "{0}%|#| {0}/100 [00:01<00:02, {1}it/s]\r"
    states = (bar.format(step, 13 if step <= 12 else 1) for step in range(1, 30))
    (fabric.cwd / "run.log").write_text("".join(states))
    assert "the rate fell 13.0-fold after step 12" in fabric.out("why", "run.log")
