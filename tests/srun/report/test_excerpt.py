"""What is kept of a log, whatever the sizes of its writes and of the page."""

import random

import pytest

from stepwire.daemons.host.masking import Masker
from stepwire.srun.report.excerpt import Excerpt, room_for


@pytest.mark.parametrize("seed", range(12))
def test_pieces_are_the_logs_own_and_hold_its_errors_and_no_part_of_a_secret(seed):
    rng = random.Random(seed)
    lines = [b"%d %s hf_%s\n" % (n, b"." * rng.choice([0, 50, 900]), b"Z" * 30) for n in range(3000)]
    errors = {rng.randrange(3000): b"%sError: bad\n" % name for name in (b"Key", b"Value", b"OS")}
    lines = [errors.get(n, line) for n, line in enumerate(lines)]
    excerpt, room, done = Excerpt(), 200_000, 0
    while done < len(lines):
        excerpt.add(b"".join(lines[done : (done := done + rng.choice([1, 20, 400]))]), 0)
        if rng.random() < 0.3:
            excerpt.thin(room := max(600, int(room * 0.6)))
    excerpt.thin(room)
    excerpt.mask(Masker().mask)
    pieces, whole = excerpt.shown(rng.randint(400, room)), Masker().mask(b"".join(lines))
    for piece in pieces:
        assert piece.data == whole[piece.offset : piece.end] and b"Z" not in piece.data
        assert piece.line == whole.count(b"\n", 0, piece.offset)
    assert (pieces[0].offset, pieces[-1].end) == (0, len(whole)) and not excerpt.lacks_errors(pieces)
    assert all(any(error in piece.data for piece in pieces) for error in errors.values())


def test_of_a_flood_of_errors_each_kind_is_kept_and_the_rest_is_owned_up_to():
    excerpt = Excerpt()
    for n in range(400):
        excerpt.add(b"ERROR: retry %d\n" % n * 500 + b"KeyError: 'labels'\n" * (n == 200), 0)
    excerpt.thin(room := room_for([excerpt], 50_000, 10**7))
    pieces = excerpt.shown(room)
    assert 30_000 < sum(len(each.data) for each in pieces) <= 50_000
    assert any(b"KeyError" in each.data for each in pieces) and excerpt.lacks_errors(pieces)
