from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from stepwire.srun.dashboard import worker


def test_an_unattended_dashboard_polls_less_until_the_next_order(monkeypatch):
    clock = SimpleNamespace(now=100.0, thread_time=lambda: 0.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(worker, "time", clock)
    reader = worker.Worker(lambda: Mock(busy=False), lambda: None)

    def rest_after(seconds):
        clock.now += seconds
        return reader._turn()

    assert rest_after(1) == pytest.approx(0.2)
    assert rest_after(60) == pytest.approx(1)
    reader.order(lambda model: None)
    rest_after(0.5)
    assert rest_after(0.5) == pytest.approx(0.2)
