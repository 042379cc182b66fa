"""Several ranks that print the same steps into one log, without labels."""

import math
import random

import pytest

from stepwire.schemas.frames import Output
from stepwire.schemas.ids import StepKey
from stepwire.srun.progress.scanning import SampleScanner
from stepwire.srun.progress.series import RunProgress

ORDERS = ["in step", "live", "late", "blocks", "any blocks", "at exit"]


def mixed(order, lines_of, ranks=4, seed=0):
    """`lines_of` gives a rank's lines."""
    rng = random.Random(seed)
    timed = []
    for rank in range(ranks):
        lines, block, clock = lines_of(rank), rng.randrange(60, 70), 0
        for n, line in enumerate(lines):
            if order == "any blocks":
                clock += rng.random() * (n % block == 0)
            else:
                clock = max(
                    clock,
                    {
                        "in step": n,
                        "live": n + rng.random() * 2.5,
                        "late": n + rng.random() + 9 * (rank == 2),
                        "blocks": (n // block + 1) * block,
                        "at exit": 0,
                    }[order],
                )
            timed.append((clock, rank, n, line))
    return [line for *_, line in sorted(timed)]


def loss_at(step, rank):
    return round(3 / (1 + step / 50) + rank / 1000, 4)


def training(steps):
    return lambda rank: [f"step {step} loss={loss_at(step, rank)}" for step in steps]


def everyones(steps, ranks=4):
    return {(step, loss_at(step, rank)) for step in steps for rank in range(ranks)}


def has_steps(series, steps, ranks=4):
    return set(series.points) <= everyones(steps, ranks) and {x for x, _ in series.points} == {*steps}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("ranks, steps", [(2, range(1, 201)), (8, range(0, 2000, 10))])
def test_each_step_stays_the_printed_one(read, order, ranks, steps):
    run = read(mixed(order, training(steps), ranks))
    series = run.series["loss"]
    assert has_steps(series, steps, ranks)
    assert not series.borders and run.position.step == steps[-1]
    assert len(series.warnings) == 1 and "several ranks" in series.warnings[0]


@pytest.mark.parametrize("order", ["live", "blocks", "at exit"])
def test_a_long_run_keeps_its_steps(read, order):
    steps = range(1, 6001)
    points = read(mixed(order, training(steps))).series["loss"].points
    assert set(points) <= everyones(steps) and points[-1][0] == 6000


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("form", ["own line", "heading", "whole steps", "heading, whole steps"])
def test_epochs_join(read, order, form):
    def lines_of(rank):
        lines = []
        for n in range(200):
            epoch, step = n // 50 + 1, n + 1 if "whole" in form else n % 50 + 1
            lines += [f"Epoch {epoch}/4"] * ("heading" in form and n % 50 == 0)
            lines += [
                f"epoch {epoch} " * ("heading" not in form) + f"step {step} loss={loss_at(n + 1, rank)}"
            ]
        return lines

    assert has_steps(read(mixed(order, lines_of)).series["loss"], range(1, 201))


@pytest.mark.parametrize("order", ORDERS)
def test_epochs_alone_stay_epochs(read, order):
    lines = mixed(order, lambda rank: [each.replace("step", "epoch") for each in training(range(90))(rank)])
    series = read(lines).series["loss"]
    assert series.axis == "epoch" and has_steps(series, range(90))


@pytest.mark.parametrize("order", ["in step", "live", "blocks", "at exit"])
def test_a_resume_replaces_the_steps_that_all_do_again(read, order):
    lost = mixed(
        order, lambda rank: training(range(1, 101))(rank) + [f"step {n} loss=9" for n in range(101, 131)]
    )
    series = read(lost + mixed(order, training(range(101, 301)))).series["loss"]
    assert set(series.points) == everyones(range(1, 301))
    assert [(each.x, each.kind) for each in series.borders] == [(101, "restart")]


@pytest.mark.parametrize("order", ["in step", "live"])
def test_a_new_start_of_all_is_counted_on(read, order):
    series = read(mixed(order, training(range(1, 81))) + mixed(order, training(range(1, 201)))).series["loss"]
    assert {x for x, _ in series.points} == {*range(1, 281)}


@pytest.mark.parametrize("order", ORDERS)
def test_the_first_nan_has_its_step(read, order):
    lines = mixed(
        order, lambda rank: training(range(150))(rank) + [f"step {n} loss=nan" for n in range(150, 200)]
    )
    assert read(lines).remarks == ["loss became nan at step 150"]


def test_ranks_whose_loss_is_only_noise_keep_their_steps(read):
    rng = random.Random(0)
    lines = mixed("at exit", lambda rank: [f"step {n} loss={rng.random():.3f}" for n in range(1, 201)])
    assert read(lines).position.step == read(lines).series["loss"].points[-1][0] == 200


@pytest.mark.parametrize(
    "parts, end",
    [
        ([(1, 120), (1, 200)], 320),
        ([(1, 120), (1, 120), (1, 200)], 440),
        ([(1, 50), (1, 300), (201, 400)], 450),
        ([(1, 40), (21, 60), (41, 80), (61, 99)], 99),
        ([(1, 120), (101, 120), (101, 200)], 200),
    ],
)
def test_one_writer_that_goes_back_is_no_ranks(read, parts, end):
    series = read(training([n for first, last in parts for n in range(first, last + 1)])(0)).series["loss"]
    assert [x for x, _ in series.points] == [*range(1, end + 1)] and len(series.borders) == len(parts) - 1


def test_a_loss_that_goes_on_where_steps_start_again_is_no_ranks(read):
    rng = random.Random(0)
    lines = (f"step {n % 50 + 1} loss={math.exp(-n / 200) + rng.random() / 20:.3f}" for n in range(200))
    assert [x for x, _ in read(lines).series["loss"].points] == [*range(1, 201)]


@pytest.mark.parametrize("line", ["step {0} loss={1}", "step {0} reward=-{1}", "Step {0}/200\n  loss: {1}"])
def test_whole_outputs_keep_their_steps_though_ranks_differ(read, line):
    run = read(line.format(step, loss_at(step, 0) + rank) for rank in range(4) for step in range(1, 201))
    assert [each.points[-1][0] for each in run.series.values()] == [200]


def test_bars_of_several_ranks_keep_their_steps(read):
    steps = [2, 4, 3, 3, 6, 5, 7, 6, 8, 9, 9, 10, 11, 12, 12, 12]
    series = read(f"9%|█ | {n}/12 [00:01<00:02, 2.00it/s, loss={at}.5]" for at, n in enumerate(steps)).series[
        "loss"
    ]
    assert {x for x, _ in series.points} == {*steps} and not series.borders


@pytest.mark.parametrize("size", [983, 1501, 1896, 2048, 2643])
def test_blocks_that_end_within_a_line_are_no_resumes(read, size):
    texts = ["".join(f"{line}\n" for line in training(range(1, 401))(rank)) for rank in range(4)]
    text = "".join(each[at : at + size] for at in range(0, 9000, size) for each in texts)
    series = read(text.encode()).series["loss"]
    assert not series.borders and series.points[-1][0] == 400 and series.count > 1500


@pytest.mark.parametrize("order", ORDERS)
def test_a_requeue_of_all_joins(order):
    scanner, progress = SampleScanner(), RunProgress()
    for attempt, steps in enumerate([range(1, 151), range(101, 301)]):
        text = "".join(f"{line}\n" for line in mixed(order, training(steps))).encode()
        progress.add(scanner.feed(StepKey(1, 0, attempt), Output(0, 0, 0, memoryview(text), None)))
    series = progress.curves().series["loss"]
    assert has_steps(series, range(1, 301))
    assert [(each.x, each.kind) for each in series.borders] == [(101, "attempt")]
