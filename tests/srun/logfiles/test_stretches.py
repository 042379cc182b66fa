"""Lines are gathered by writer only where their order tells nothing."""

import random

from stepwire.srun.logfiles.labels import LabelReader
from stepwire.srun.logfiles.stretches import stretches


def by_author(parts):
    found = {}
    for author, data in parts:
        found[author] = found.get(author, b"") + data
    return found


def test_gathering_gives_each_author_what_splitting_does():
    rng, labels = random.Random(0), LabelReader()
    labels.learn(b"0: a\n1: a\n0: a\n")
    usual = [b"0: a: b\n", b" 1: \rbar\r\n", b"12: \n"]
    odd = [
        b"3\n",
        b"\n",
        b"4:\n",
        b"05: a\n",
        b"note: a\n",
        b"2027-01-01 10:00:00 6: a\n",
        b"7: " + b"a" * 1024 + b"\n",
    ]
    for _ in range(200):
        text = b"".join(rng.choices(usual + rng.sample(odd, rng.randrange(2)), k=9)) + rng.choice(
            [b"", b"0: cut"]
        )
        assert by_author(labels.gather(text)) == by_author(labels.split(text))


def test_errors_nans_and_last_lines_keep_their_order():
    lines = [b"%d: step %d loss=0.5\n" % (n % 4 if n < 40_000 else n % 3, n) for n in range(100_000)]
    lines[15_000], lines[70_000] = b"1: KeyError: 'labels'\n", b"2: step 7 loss=NaN\n"
    labels = LabelReader()
    labels.learn(text := b"".join(lines))
    found = stretches(labels, [text])
    exact = b"".join(text for text, parts in found if parts is None)
    assert b"".join(text for text, _ in found) == text and len(exact) < len(text) / 3
    assert all(lines[n] in exact for n in (15_000, 39_999, 70_000, 99_999))
