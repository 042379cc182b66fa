"""The steps of the dictionaries that Hugging Face's Trainer prints. No I/O.

For each of them it wipes its bar and draws it again, at the exact step. The two go to different streams,
and buffers may part them widely. So they are paired in order, and each pair is checked against its epoch.
"""

import math
from collections import deque

from stepwire.srun.progress.samples import Sample

_WAITING_RECORDS = 4096
_WAITING_REDRAWS = 100_000


class Pairing:
    def __init__(self) -> None:
        self._records: deque[Sample] = deque()
        self._redraws: deque[tuple[float, float | None]] = deque(maxlen=_WAITING_REDRAWS)
        self._steps_per_epoch = 0.0, math.inf
        self._epoch = 0.0

    def add_record(self, record: Sample, done: list[Sample]) -> None:
        self._records.append(record)
        self._pair(done)
        if len(self._records) > _WAITING_RECORDS:
            self._give_up(done)

    def add_redraw(self, step: float, total: float | None, done: list[Sample]) -> None:
        self._redraws.append((step, total))
        self._pair(done)

    def finish(self, done: list[Sample]) -> None:
        while self._records:
            self._give_up(done)

    def _give_up(self, done: list[Sample]) -> None:
        """It keeps the step at which the bar stood when it came, if that fits."""
        record = self._records.popleft()
        if record.step is None or self._compare(record, record.step):
            record.step = None
        done.append(record)

    def _pair(self, done: list[Sample]) -> None:
        while self._records and self._redraws:
            record = self._records[0]
            order = self._compare(record, self._redraws[0][0])
            if order < 0:  # it was drawn again for some other line
                self._redraws.popleft()
                continue
            record.step, record.total = (None, None) if order else self._redraws.popleft()
            record.is_lent = False
            done.append(self._records.popleft())

    def _compare(self, record: Sample, step: float) -> int:
        """Negative if the step is too early for the record's epoch. One that fits narrows what will."""
        epoch = record.epoch or 0
        if epoch < self._epoch:
            self._steps_per_epoch = 0, math.inf  # another training
        self._epoch = epoch
        rounding, slack = max(0.005, epoch * 5e-4), 1 + step / 100
        least = (step - slack) / (epoch + rounding)
        most = (step + slack) / (epoch - rounding) if epoch > rounding else math.inf
        low, high = self._steps_per_epoch
        if most < low or least > high:
            return -1 if most < low else 1
        self._steps_per_epoch = max(low, least), min(high, most)
        return 0
