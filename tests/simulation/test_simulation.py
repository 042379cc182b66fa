import random

import msgspec
import pytest

from stepwire.fabric.collector import Collector
from stepwire.fabric.journal import ledger, records
from stepwire.fabric.journal.reader import JournalReader
from stepwire.fabric.publisher import Publisher
from stepwire.fabric.subscriber import Subscriber
from tests.fabric.journals import KEY, RandomJournal, items
from tests.simulation.world import FAULTS, simulate


def test_every_byte_arrives_once_or_is_announced():
    seen = simulate(range(500))
    effects = {
        "collector crashes",
        "stalls at the quota",
        "stalls at a full disk",
        "tails",
        "resumed viewers",
    }
    assert seen.keys() >= {*FAULTS, *effects, "gaps by retention", "gaps by damage", "gaps by cut"}


def test_a_cursor_beyond_a_journal_that_was_cut_back_is_told_so():
    journal = RandomJournal(random.Random(0), 5)
    reader = JournalReader(journal.disk, KEY)
    end = reader.state_at()[1]
    assert items(reader, end) == []
    notice, outcome = items(reader, end + 100)
    assert notice.kind == "damage" and outcome.state == "COMPLETED"


def test_a_late_publication_at_a_cursor_in_removed_records_blames_retention():
    assert simulate([38113])["gaps by retention"]


def test_a_seed_always_plays_out_the_same():
    assert simulate(range(40)) == simulate(range(40))


def test_it_notices_when_nothing_is_resent(monkeypatch):
    real = Publisher.acknowledge
    monkeypatch.setattr(
        Publisher, "acknowledge", lambda self, ack: real(self, msgspec.structs.replace(ack, resend_round=-1))
    )
    with pytest.raises(AssertionError, match="never ended"):
        simulate(range(50))


def test_it_notices_when_duplicates_are_kept(monkeypatch):
    def is_next_or_old(self, step, batch):
        source = step.state.sources[batch.source]
        return batch.number <= source.batches + 1 and source.open

    monkeypatch.setattr(Collector, "is_next", is_next_or_old)
    monkeypatch.setattr(ledger, "may_send", lambda state, batch: True)
    with pytest.raises(AssertionError, match="stored twice"):
        simulate(range(50))


def test_it_notices_when_gaps_are_not_repaired(monkeypatch):
    real = Subscriber.offer

    def offer_whatever_comes(self, payload):
        if header := records.peek(payload):
            self.position = max(self.position, header[0])
        return real(self, payload)

    monkeypatch.setattr(Subscriber, "offer", offer_whatever_comes)
    with pytest.raises(AssertionError, match="needless Gap"):
        simulate(range(50))
