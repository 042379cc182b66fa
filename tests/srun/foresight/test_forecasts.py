"""Forecasts of the time limit: from journals, from log files, and when the watchdog asks for them."""

import json

import pytest

from stepwire.daemons.hub.outlook import Outlook
from stepwire.daemons.slurm.says import listings
from stepwire.schemas.jobs import NO_LIMIT_SECONDS
from stepwire.srun.diagnosis.diagnose import diagnose
from stepwire.srun.foresight.courses import Course, Point
from stepwire.srun.foresight.forecast import time_flag
from stepwire.srun.foresight.log_times import sighted
from stepwire.srun.foresight.marks import read_mark, stamp_in
from stepwire.srun.foresight.pace import pace_of
from stepwire.srun.reading.targets import resolve
from tests.srun.foresight.made_up_runs import (
    START,
    STYLES,
    UNKNOWN_TOTALS,
    MadeUpJob,
    bar,
    run,
    stamp,
    watched,
)
from tests.support import wait_until

HOUR = 3600
PLAIN = STYLES["step i/N"]


@pytest.mark.parametrize(
    "line, count, epoch",
    [
        ("Step 1,200 of 9,000: loss 2", (1200, 9000), None),
        ("timestep 12/5000, dt = 0.1", (12, 5000), None),
        ("Time step: 12 out of 5000", (12, 5000), None),
        ("done 12/5000 steps", (12, 5000), None),
        ("processed 120/5000 files", (120, 5000), None),
        ("[120/5000] loss=0.3", (120, 5000), None),
        ("time = 0.25 ps of 10 ps", (0.25, 10), None),
        ("step 5/100 val_loss=0.3", (5, 100), None),
        ("step 5/100: val loss 0.3", (5, 100), None),
        ("val_loss=0.3 step 5/100", (5, 100), None),
        ("INFO test_fit.py:12 step 5/100", (5, 100), None),
        ("Epoch 3/50 [12/938] lr 0.1", (12, 938), (3, 50)),
        ("  3/100   4.5G   0.04:  45%|████  | 45/100 [00:10<00:12,  4.5it/s]", (45, 100), (3, 100)),
        ("Epoch:  10%|█   | 5/50 [00:10<01:30,  2.00s/it]", (5, 50), None),
        ("Epoch 3 of 50, val_acc 0.3", None, (3, 50)),
        ("{'loss': 0.5, 'epoch': 1.0}", None, None),
        ("Continuing training from epoch 2", None, None),
        ("step 5/100 (eval)", None, None),
        ("eval_step 5/100", None, None),
        ("memory 12/80 GiB on 2030/01/02", None, None),
        ("time: 00:10/05:00", None, None),
        ("step 5/0", None, None),
        ("iteration 5/100000 residual 2e-3", None, None),
        ("time step 5/100 residual 2e-3", (5, 100), None),
    ],
)
def test_what_a_line_tells(line, count, epoch):
    mark = read_mark(line)
    assert (mark and mark.count and (mark.count.done, mark.count.total)) == count
    assert ((mark.epoch, mark.epochs) if mark and mark.epoch is not None else None) == epoch


def test_times_in_lines():
    for form in ("%F %T", "[%Y/%m/%d %T] x", "%m/%d/%Y %T - INFO", "%a %b %e %T CET %Y", "a %FT%TZ"):
        assert stamp_in(stamp(5, form)) == START + 5
    for form in ("%T x", "[%T]", "I%m%d %T 12 a.py", "[%m/%d %T]"):
        assert stamp_in(stamp(5, form)) == (START + 5) % 86400
    assert stamp_in("2030-19-00 10:00:00") is stamp_in("eta 10:00:00") is None


@pytest.mark.parametrize("style", STYLES)
def test_a_miss_is_told_early_and_rightly_and_a_near_fit_is_not(style):
    forecast, at, _ = watched(run(STYLES[style], 3 * HOUR, start_up=60), HOUR)
    assert at < HOUR / 10 and forecast.needed == pytest.approx(3 * HOUR + 60, rel=0.1)
    forecast, _, errands = watched(run(STYLES[style], 0.9 * HOUR, total=1000, warm_up=(10, 8)), HOUR)
    assert forecast is None and errands <= 7


@pytest.mark.parametrize("style", UNKNOWN_TOTALS)
def test_nothing_is_said_without_the_total_of_the_jobs_own_work(style):
    for seconds in (HOUR / 5, HOUR * 0.9):
        assert MadeUpJob(HOUR).after(run(UNKNOWN_TOTALS[style], 10 * HOUR), seconds) == []


def test_the_words_and_the_flag():
    (forecast,) = MadeUpJob(HOUR).after(((n * 18, f"step {n}/1000\n") for n in range(1, 99)), 900)
    assert forecast.text == (
        "at this rate it reaches step 200 of 1,000 by its time limit of 1:00:00; it needs --time=5:30:00"
    )
    assert (forecast.advice, forecast.seconds_left) == (["--time=5:30:00"], 2700)
    assert [time_flag(each) for each in (1, 750, 86400)] == [
        "--time=0:01:00",
        "--time=0:14:00",
        "--time=1-02:00:00",
    ]


def test_a_resumed_run_needs_only_what_is_left():
    assert MadeUpJob(HOUR).after(run(PLAIN, 0.9 * HOUR, first=3600), 600) == []
    jumped = [(0, bar("", 0, 4000, 0)), *run(STYLES["tqdm"], 2 * HOUR, first=3000, start_up=5)]
    assert MadeUpJob(HOUR).after(jumped, 600)[0].needed == pytest.approx(2 * HOUR, rel=0.05)


def test_time_before_the_step_counts_and_a_suspension_does_not():
    (late,) = MadeUpJob(HOUR, started_ns=(START - 1800) * 10**9).after(run(PLAIN, 2400), 600)
    assert late.needed == pytest.approx(4200, rel=0.05)
    (late,) = MadeUpJob(HOUR, kind="salloc", slurms_start_seconds=START - 1800).after(run(PLAIN, 2400), 600)
    assert late.needed == pytest.approx(4200, rel=0.05)
    for seconds, needed in ((3400, []), (7000, [7000])):
        pieces = [(at + 2000 * (at > 400), text) for at, text in run(PLAIN, seconds)]
        found = MadeUpJob(HOUR, suspended_seconds=2000).after(pieces, 2600)
        assert [each.needed for each in found] == pytest.approx(needed, rel=0.05)


def test_slurms_listing_tells_a_suspension_by_the_end_that_it_has_put_off():
    details = ["5000", "1:00:00", "1", "n1", "main", "", "/", "/o", "/o"]
    row = listings.SEPARATOR.join(["7|7|N/A|RUNNING|0|900|1000|0|n1|None|fit", *details])
    assert listings.jobs_in_queue(row)[7].suspended_seconds == 400


@pytest.mark.parametrize("limit", [None, NO_LIMIT_SECONDS])
def test_without_a_limit_there_is_no_forecast_and_no_errand(limit):
    assert MadeUpJob(limit).after(run(PLAIN, 2 * NO_LIMIT_SECONDS), NO_LIMIT_SECONDS / 2) == []
    assert looks(Outlook(NO_LIMIT_SECONDS), 10 * HOUR) == []


def test_a_count_that_has_stopped_or_repeats_gives_no_forecast():
    pieces = [each for each in run(PLAIN, 5 * HOUR) if each[0] < 600]
    assert MadeUpJob(HOUR).after(pieces, 610) and not MadeUpJob(HOUR).after(pieces, 1200)
    rounds = [(n, bar("", n % 2000, 2000, n % 2000)) for n in range(3000)]
    assert MadeUpJob(HOUR).after(rounds, 2900) == []


def test_buffered_output_and_a_long_journal_give_the_same():
    held = [(at // 60 * 60 + 60, text) for at, text in run(PLAIN, 2 * HOUR)]
    chatty = [(at, text + "\n" + "x" * 5000 + "\n") for at, text in run(STYLES["Keras"], 2 * HOUR)]
    for pieces in (held, chatty):
        assert MadeUpJob(HOUR).after(pieces, 2000)[0].needed == pytest.approx(2 * HOUR, rel=0.05)


def looks(outlook, seconds, steps=lambda second: {}, writes=True):
    found = []
    for second in range(1, seconds):
        if outlook.advance(1, steps(second), wrote=writes):
            outlook.begin_look()
            found.append(second)
    return found


def test_errands_are_few_and_early_and_end_once_the_user_is_told():
    assert looks(Outlook(1000), 2000) == [20, 50, 90, 150, 300, 500, 750]
    assert looks(Outlook(1000), 2000, writes=False) == []
    assert looks(unknown := Outlook(None), 13) == [12]
    unknown.learn(NO_LIMIT_SECONDS)
    assert looks(unknown, HOUR) == []
    assert looks(unknown, 200, lambda second: {"step": 600} if second > 100 else {}) == [112, 130, 154, 190]
    told = Outlook(1000)
    told.told.add("time")
    assert looks(told, 2000) == []


def cancelled(seconds):
    return (
        f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT {stamp(seconds, '%FT%T')} DUE TO TIME LIMIT ***\n"
    )


def verdict_on_file(tmp_path, text):
    (tmp_path / "job.out").write_text(text)
    diagnosis = diagnose(resolve(str(tmp_path / "job.out")))[1]
    assert diagnosis.verdict.kind == "ended"
    return diagnosis


def until(pieces, seconds):
    return "".join(text for at, text in pieces if at < seconds)


@pytest.mark.parametrize("style", STYLES)
def test_after_a_time_limit_a_file_gives_the_advice(style, tmp_path):
    text = until(run(STYLES[style], 3 * HOUR, start_up=300), HOUR) + cancelled(HOUR)
    diagnosis = verdict_on_file(tmp_path, text)
    assert diagnosis.forecasts[0].needed == pytest.approx(3 * HOUR + 300, rel=0.08)
    assert diagnosis.verdict.advice == [time_flag(diagnosis.forecasts[0].needed)]


def test_files_with_little_to_go_by(tmp_path):
    def advice(text):
        return verdict_on_file(tmp_path, text + cancelled(HOUR)).verdict.advice

    assert advice(" 20%|██  | 200/1000 [1:00:00<4:00:00, 18.00s/it]") == ["--time=5:30:00"]
    assert advice("Epoch 3:  20%|██  | 200/1000 [1:00:00<4:00:00, 18.00s/it]") == []
    clocks = "".join(f"{stamp(n * 18 + 22000, '%T')} step {n}/1000\r\n" * 3 for n in range(201))
    assert verdict_on_file(tmp_path, clocks + cancelled(25600)).verdict.advice == ["--time=5:30:00"]
    bare = verdict_on_file(tmp_path, "".join(f"step {n}/1000\n" for n in range(201)) + cancelled(HOUR))
    assert "it needs 5.0 times its time limit" in bare.verdict.evidence[-1]
    assert advice(until(run(STYLES["stamped"], 3 * HOUR), 2400)) == []  # it hung for the rest


def test_a_reader_who_comes_back_gives_lines_their_times():
    sightings = {}
    for done in (10, 10, 20, 30):
        course = Course(
            unit="step", total=99, points=[Point(done, None)], steps=0, places=(0, 0), heard_seconds=0
        )
        course = sighted("7.0", course, done * 2, sightings)
    assert pace_of(course.points).seconds == 2


def test_a_local_job_is_told_once_to_viewers_and_hook_but_not_in_its_output(fabric):
    loop = "for i in $(seq 3000); do echo step $i/3000; sleep 0.1; done"
    job = fabric.out(
        "sbatch", "--parsable", "-t1", "-oout", "--notify=cat >>events", f"--wrap=srun sh -c '{loop}'"
    )
    wait_until(lambda: fabric.read("events").endswith(b"\n"), what="the hook")
    told = json.loads(fabric.read("events"))
    assert (told["event"], told["forecasts"][0]["resource"]) == ("limit", "time")
    assert told["verdict"]["advice"] == told["forecasts"][0]["advice"]
    fabric.run("scancel", job.strip())
    wait_until(lambda: b'"event": "end"' in fabric.read("events"), what="the end")
    logs = fabric.run("logs", job.strip())
    assert (logs.stdout + logs.stderr).count(b"will run out of time") == 1
    assert b"run out" not in fabric.read("out")
