from stepwire.schemas.ids import BATCH, StepKey
from stepwire.srun.reading.events import Line
from stepwire.srun.views.fold import WAIT_SECONDS, Folder, authors_text

KEY = StepKey(12, 0)


def folder_into(printed, **options):
    return Folder(
        lambda group: printed.append(f"{authors_text(group.authors, None)} {group.line.text}"), **options
    )


def line(task, text, stream="stdout"):
    return Line(KEY, "n1", task, stream, None, 0, 0, f"{text}\n".encode(), "")


def fold(*lines):
    folder = folder_into(printed := [])
    for each in lines:
        folder.add(line(*each), 0)
    folder.flush()
    return printed


def test_lines_that_differ_in_a_number_or_a_stream_stay_apart():
    lines = [(task, "loss 2" if task == 7 else "loss 1") for task in range(64)]
    assert fold(*lines, (7, "loss 1", "stderr")) == ["0-6,8-63 loss 1", "7 loss 2", "7 loss 1"]


def test_repeats_stay_visible():
    assert fold((0, "a"), (0, "a"), (0, "a"), (1, "a"), (1, "a")) == ["0-1 a", "0-1 a", "0 a"]


def test_each_task_keeps_its_order():
    printed = fold((0, "first 0"), (0, "ready"), (0, "last 0"), (1, "first 1"), (1, "ready"))
    assert sorted(printed[:2]) == ["0 first 0", "1 first 1"]
    assert printed[2:] == ["0-1 ready", "0 last 0"]


def test_opposite_orders_lose_nothing():
    assert sorted(fold((0, "a"), (0, "b"), (1, "b"), (1, "a"))) == ["0-1 a", "0-1 b"]


def test_a_live_line_waits_only_a_moment():
    folder = folder_into(printed := [])
    folder.add(line(0, "a"), 10)
    folder.flush(10 + WAIT_SECONDS / 2)
    folder.add(line(1, "a"), 10 + WAIT_SECONDS / 2)
    folder.flush(10 + WAIT_SECONDS)
    assert printed == ["0-1 a"]


def test_the_window_is_bounded():
    folder = folder_into(printed := [], window_bytes=100_000)
    for number in range(5000):
        folder.add(line(0, number), 0)
        folder.add(line(1, number), 0)
        assert number - len(printed) < 200
    folder.flush()
    assert printed == [f"0-1 {number}" for number in range(5000)]


def test_steps_and_files_fold_too():
    authors = [(StepKey(12, step), 0, "n1", None) for step in (BATCH, 0, 1, 2)]
    authors += [(KEY, None, node, "a.log") for node in ("n2", "n1")]
    assert authors_text(authors, str) == "12.batch:0 12.0-2:0 n[1-2]:a.log"
