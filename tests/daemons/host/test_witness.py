"""Telling a signal for one process from one for its whole family."""

import os
import signal

import psutil
import pytest

from stepwire.daemons.host.stand_in import Witness


@pytest.fixture
def watched():
    before = set(psutil.Process().children())
    witness = Witness()

    def family():
        return [each.pid for each in set(psutil.Process().children()) - before]

    yield witness, family
    witness.close()
    assert not family()


def send(pids, number):
    for pid in pids:
        os.kill(pid, number)


def test_each_signal_for_the_family_counts_once(watched):
    witness, family = watched
    for _ in range(3):
        assert not witness.also_got(signal.SIGUSR1)
        send(family(), signal.SIGUSR1)
        assert witness.also_got(signal.SIGUSR1)


def test_a_sender_may_have_listed_the_family_before_the_last_signal_was_handled(watched):
    witness, family = watched
    listed = family()
    send(listed, signal.SIGCONT)
    assert witness.also_got(signal.SIGCONT)
    send(listed, signal.SIGTERM)
    assert witness.also_got(signal.SIGTERM)
    assert not witness.also_got(signal.SIGTERM)
