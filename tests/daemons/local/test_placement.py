"""Where jobs and tasks go. Layouts of plain requests are those that Slurm 22.05 gives."""

import random
import time

import pytest

from stepwire.daemons.local.placement import place_job, place_step, step_cpus
from stepwire.schemas.errors import NotFound, UsageError
from stepwire.schemas.jobs import Share
from stepwire.schemas.specs import Shape

NODES = {f"n{number}": 8 for number in range(1, 5)}
SHARES = [Share("n1", 4, 4), Share("n2", 1, 1), Share("n3", 1, 1)]


def on(count, **fields):
    return Shape(min_nodes=count, max_nodes=count, **fields)


def layout(placements):
    nodes = {task: placement.node for placement in placements for task in placement.tasks}
    return "".join(nodes[task][1:] for task in range(len(nodes)))


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        (Shape(), "1"),
        (on(3), "123"),
        (on(3, ntasks=2), "12"),
        (on(2, ntasks=5), "11112"),
        (on(2, ntasks=5, exclusive=True), "11122"),
        (Shape(ntasks=10, distribution="cyclic"), "1212111111"),
        (Shape(min_nodes=1, max_nodes=4, ntasks=6), "111234"),
        (Shape(ntasks=5, ntasks_per_node=2), "11223"),
        (Shape(ntasks=3, cpus_per_task=4), "112"),
        (Shape(nodelist=("n3", "n1")), "13"),
        (Shape(nodelist=("n3", "n4"), ntasks=1), "3"),
        (on(2, exclude=("n1", "n3")), "24"),
        (on(1, ntasks=10, overcommit=True), "1" * 10),
        (Shape(nodelist=("n3", "n1", "n3", "n2"), distribution="arbitrary"), "3132"),
        (Shape(ntasks=2, cpus_per_task=96), "12"),
        (on(2, ntasks_per_node=4, cpus_per_task=12), "11112222"),
    ],
)
def test_standalone_layouts(shape, nodes):
    assert layout(place_step(shape, place_job(shape, NODES, NODES), {})) == nodes


def test_jobs_wait_for_cpus():
    free = {"n1": 1, "n2": 0, "n3": 7, "n4": 7}
    assert place_job(on(4), NODES, free) is None
    assert place_job(Shape(exclusive=True), NODES, free) is None
    assert place_job(Shape(cpus_per_task=96), NODES, free) is None
    assert place_job(on(2, ntasks=12), NODES, free) == (Share("n3", 7, 7), Share("n4", 5, 5))


@pytest.mark.parametrize(
    "shape",
    [on(5), Shape(ntasks=33), on(2, ntasks=3, ntasks_per_node=1), Shape(nodelist=("n1",), exclude=("n1",))],
)
def test_jobs_that_never_fit(shape):
    with pytest.raises(UsageError):
        place_job(shape, NODES, NODES)


def test_unknown_nodes():
    with pytest.raises(NotFound, match=r"n\[1-4\]"):
        place_job(Shape(nodelist=("nowhere",)), NODES, NODES)
    with pytest.raises(NotFound):
        place_step(Shape(nodelist=("n4",)), SHARES, {})


def test_steps_share_a_job():
    assert layout(place_step(on(3, ntasks=6), SHARES, {})) == "111123"
    assert layout(place_step(on(3, nodelist=("n2",)), SHARES, {})) == "123"
    assert layout(place_step(on(1, relative=1), SHARES, {})) == "2"
    assert layout(place_step(on(1), SHARES, {"n1": 4})) == "2"
    assert place_step(on(3), SHARES, {"n2": 1}) is None
    for shape in (on(4), on(1, ntasks=6), Shape(relative=3)):
        with pytest.raises(UsageError):
            place_step(shape, SHARES, None)


def test_a_granted_job_always_holds_its_own_step():
    rng = random.Random(3)
    for _ in range(3000):
        capacity = {f"n{number}": rng.randint(1, 8) for number in range(rng.randint(1, 5))}
        free = {node: rng.choice([cpus, rng.randint(0, cpus)]) for node, cpus in capacity.items()}
        fewest = rng.choice([None, 1, 2, 3])
        shape = Shape(
            min_nodes=fewest,
            max_nodes=fewest and fewest + rng.choice([0, 0, 2]),
            ntasks=rng.choice([None, 1, 2, 5, 9]),
            ntasks_per_node=rng.choice([None, None, 1, 3]),
            cpus_per_task=rng.choice([None, 2, 3, 20]),
            nodelist=tuple(rng.sample(list(capacity), rng.randint(0, 1))),
            exclusive=rng.random() < 0.2,
            overcommit=rng.random() < 0.1,
        )
        try:
            shares = place_job(shape, capacity, free)
        except UsageError:
            continue
        assert place_job(shape, capacity, capacity)
        if shares:
            assert all(0 < share.cpus <= free[share.node] for share in shares)
            placements = place_step(shape, shares, {})
            held = {share.node: share for share in shares}
            if all(share.cpus >= share.tasks * (shape.cpus_per_task or 1) for share in shares):
                assert [placement.node for placement in placements] == list(held)
            assert len(layout(placements)) == sum(share.tasks for share in shares)
            for placement in placements:
                assert 0 < step_cpus(shape, placement, held[placement.node]) <= held[placement.node].cpus


def test_a_thousand_nodes_are_quick():
    nodes = {f"n{number}": 64 for number in range(1000)}
    shape = on(1000, ntasks_per_node=8, cpus_per_task=12)
    began = time.process_time()
    assert len(place_step(shape, place_job(shape, nodes, nodes), {})) == 1000
    assert time.process_time() - began < 0.5
