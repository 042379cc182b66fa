import random

from stepwire.fabric.journal.reader import END, JournalReader
from stepwire.fabric.journal.tail import find_tail
from tests.fabric.journals import KEY, RandomJournal, items, shown


def last_lines(journal, count, before):
    """The naive way: list every line of a task by when its last byte came, and keep the last ones."""
    frames = [frame for _, position, _, frames in journal.records if position < before for frame in frames]
    sizes = {frame.stream: frame.offset + len(frame.data) for frame in frames}
    lines, starts = {0: [], 1: []}, dict.fromkeys(sizes, 0)
    for frame in frames:
        for end, byte in enumerate(frame.data, frame.offset + 1):
            if byte == 10 or end == sizes[frame.stream]:
                lines[frame.stream >> 1].append((frame.stream, starts[frame.stream]))
                starts[frame.stream] = end
    for each in lines.values():
        for stream, start in each[max(0, len(each) - count) :]:
            starts[stream] = min(starts[stream], start)
    return starts


def test_a_tail_is_the_last_lines_of_each_task_and_all_that_follows():
    for seed in range(400):
        rng = random.Random(seed)
        journal = RandomJournal(rng, rng.randint(1, 50))
        count, before = rng.choice((0, 1, 2, 7, 40, 5000)), rng.choice((END, rng.choice(journal.records)[2]))
        reader = JournalReader(journal.disk, KEY)
        tail = find_tail(reader, count, before=before)
        starts = last_lines(journal, count, before)
        assert tail.starts == starts, seed
        rest = {stream: data[starts.get(stream, 0) :] for stream, data in journal.streams.items()}
        assert shown(items(reader, tail)) == {stream: data for stream, data in rest.items() if data}, seed


def test_a_tail_keeps_within_its_bytes():
    for seed in range(100):
        rng = random.Random(seed)
        journal, most = RandomJournal(rng, 40), rng.randint(1, 200)
        reader = JournalReader(journal.disk, KEY)
        found = shown(items(reader, find_tail(reader, 5000, max_bytes=most)))
        assert all(journal.streams[stream].endswith(data) for stream, data in found.items()), seed
        for pair in ((0, 1), (2, 3)):
            written = sum(len(journal.streams[stream]) for stream in pair)
            assert sum(len(found.get(stream, b"")) for stream in pair) == min(most, written), seed


def test_a_tail_reads_only_the_last_segments():
    journal = RandomJournal(random.Random(1), 2000)
    paths, read = set(), journal.disk.read
    journal.disk.read = lambda path, *where: paths.add(path) or read(path, *where)
    reader = JournalReader(journal.disk, KEY)
    assert shown(items(reader, find_tail(reader, 2)))
    assert len(paths) < 6 and len(journal.disk.files) > 200
