"""From any event, a cursor gives exactly what came after it."""

import random
import sys

import pytest
from msgspec.structs import replace

import stepwire
from stepwire.schemas import limits
from tests.support import wait_until

# Its writes end anywhere in a line. Each waits until the last was read, so that they become separate frames.
RAGGED = """
import fcntl, os, random, termios, time
rng = random.Random(os.environ["SLURM_STEP_ID"] + os.environ["SLURM_PROCID"])
for _ in range(12):
    fd = rng.choice((1, 1, 2))
    os.write(fd, bytes(rng.choices(b"abc\\xff\\n", k=rng.randrange(1, 9))))
    while any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))):
        time.sleep(0.001)
"""


def bare(events):
    return [replace(event, cursor="") for event in events]


def check_resuming(job, places=None, **options):
    everything = list(stepwire.logs(job, events=True, **options))
    for index in places(everything) if places else range(len(everything)):
        rest = stepwire.logs(job, events=True, cursor=everything[index].cursor, **options)
        assert bare(rest) == bare(everything[index + 1 :]), (options, index)
    return everything


def streams(events):
    found = {}
    for each in events:
        if isinstance(each, stepwire.Line | stepwire.Frame):
            data = found.setdefault((each.step, each.task, each.stream), bytearray())
            assert each.offset == len(data)
            data += each.data
    return found


def test_every_cursor_of_a_job_with_overlapping_steps_and_ragged_lines(inside):
    (inside.cwd / "ragged.py").write_text(RAGGED)
    step = f"stepwire srun --overlap -o none -n2 {sys.executable} ragged.py"
    job = stepwire.submit(wrap=f"printf begun; {step} & {step} & wait; {step}; echo ended", ntasks=2)
    assert job.wait().state == "COMPLETED"
    lines = check_resuming(job.id)
    assert len(lines) > 50
    assert streams(lines) == streams(check_resuming(job.id, frames=True))
    check_resuming(job.id, tail=3)
    check_resuming(job.id, task=1, grep="a")

    one_by_one, cursor = [], None
    while True:
        with stepwire.logs(job.id, events=True, cursor=cursor) as events:
            if (event := next(events, None)) is None:
                break
        one_by_one.append(event)
        cursor = event.cursor
    assert bare(one_by_one) == bare(lines)


def test_polling_a_running_step_with_unfinished_lines(inside):
    script = "printf 'one\\ntw'; until [ -e go ]; do sleep 0.02; done; printf 'o\\nthree\\n'"
    step = stepwire.run(["sh", "-c", script], ntasks=2)
    early = wait_until(lambda: len(found := list(step.logs())) == 4 and found)
    assert [(line.text, line.partial) for line in early[2:]] == [("tw", True)] * 2
    assert list(step.logs(cursor=early[-1].cursor)) == []
    inside.touch("go")
    step.wait()
    for count in range(1, 5):
        seen = early[:count] + list(step.logs(cursor=early[count - 1].cursor))
        assert list(streams(seen).values()) == [b"one\ntwo\nthree\n"] * 2


def test_lines_too_long_to_hold_come_in_pieces(inside):
    size = 3 * limits.LINE_BYTES
    step = stepwire.run([sys.executable, "-c", f"print('a\\n' + '€' * {size // 3} + '\\nz')"], ntasks=2)
    step.wait()
    lines = [each for each in check_resuming(step.id) if isinstance(each, stepwire.Line)]
    assert max(len(line.data) for line in lines) < 2 * limits.LINE_BYTES
    assert not any("\ufffd" in line.text for line in lines)
    assert [len(data) for data in streams(lines).values()] == [size + 5] * 2


def test_cursors_around_a_gap(inside, monkeypatch):
    monkeypatch.setenv("STEPWIRE_STEP_QUOTA", str(2**20))
    step = stepwire.run(["seq", "-f", "%0999g", "3000"], ntasks=2)
    step.wait()

    def around_gaps(events):
        gaps = [index for index, each in enumerate(events) if isinstance(each, stepwire.Gap)]
        assert gaps
        return [gap + shift for gap in gaps for shift in (-2, -1, 0, 1)]

    events = check_resuming(step.id, around_gaps)
    sizes = [
        len(each.data) if isinstance(each, stepwire.Line) else getattr(each, "size", 0) for each in events
    ]
    assert sum(sizes) == 2 * 3000 * 1000


def test_wrong_cursors_are_refused(inside):
    first, second = (stepwire.run(["echo", "hello"]) for _ in range(2))
    [line] = first.logs(follow=True)
    with pytest.raises(stepwire.UsageError, match=f"belongs to job {first.key.job}"):
        second.logs(cursor=line.cursor)
    with pytest.raises(stepwire.UsageError, match="reading lines"):
        stepwire.logs(first.id, frames=True, cursor=line.cursor)
    for size in range(len(line.cursor)):
        with pytest.raises(stepwire.UsageError, match="not a cursor"):
            first.logs(cursor=line.cursor[:size])
    rng = random.Random(0)
    for _ in range(300):
        typed = list(line.cursor)
        typed[rng.randrange(len(typed))] = rng.choice("Az09_-.é")
        try:
            list(first.logs(cursor="".join(typed)))
        except stepwire.UsageError:
            pass
