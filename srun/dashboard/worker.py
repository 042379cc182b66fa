"""The thread that does all the reading, so that no disk or link can hold up a key."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from stepwire.schemas.errors import StepwireError
from stepwire.schemas.text import printable

_POLL_SECONDS = 0.2
_UNATTENDED_POLL_SECONDS = 1.0
_ATTENDED_SECONDS = 10.0
"""After the last order. A dashboard may stand open for days, and each poll costs the job's collector."""
_SLICE_SECONDS = 0.015
_REST_PER_SECOND_OF_WORK = 6
_WAITING_ORDERS = 1024


class Model(Protocol):
    def poll(self) -> None:
        """Looks for news."""

    def work(self, until: float) -> None: ...

    def publish(self) -> None:
        """Leaves a picture of itself, which the other thread may read at any time."""

    @property
    def busy(self) -> bool: ...

    @property
    def awaited(self) -> bool:
        """The user waits for the work that is left."""


M = TypeVar("M", bound=Model)


class Worker(Generic[M]):
    """Rests in proportion to its work, so that the cores stay with the job."""

    def __init__(self, create: Callable[[], M], on_news: Callable[[], None]) -> None:
        self.model: M | None = None
        self.trouble = ""
        """Why reading fails. It is tried again and again."""
        self.crash: Exception | None = None
        self._create = create
        self._on_news = on_news
        self._orders: deque[Callable[[M], None]] = deque(maxlen=_WAITING_ORDERS)
        self._wake = threading.Event()
        self._stopped = False
        self._poll_at = self._publish_at = 0.0
        self._ordered_at = time.monotonic()

    def start(self) -> None:
        threading.Thread(target=self._run, name="dashboard", daemon=True).start()

    def order(self, action: Callable[[M], None]) -> None:
        self._orders.append(action)
        self._wake.set()

    def stop(self, last: Callable[[M], None] = lambda model: None) -> None:
        self._orders.append(last)
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        while not self._stopped:
            self._wake.clear()
            try:
                rest = self._turn()
            except (StepwireError, OSError) as error:
                self.trouble, rest = printable(str(error)), 1.0
                self._on_news()
            except Exception as error:
                self.crash = error
                self._on_news()
                return
            self._wake.wait(rest)
        while self.model and self._orders:
            self._orders.popleft()(self.model)

    def _turn(self) -> float:
        """Returns how long to rest."""
        model = self.model = self.model or self._create()
        began = time.thread_time()
        polls, ordered = time.monotonic() >= self._poll_at, bool(self._orders)
        if polls and not (ordered and self._poll_at):
            model.poll()
        else:
            polls = False
        while self._orders:
            self._orders.popleft()(model)
        model.work(time.monotonic() + _SLICE_SECONDS / (2 if ordered else 1))
        now = time.monotonic()
        if ordered or not model.busy or now >= self._publish_at:
            model.publish()
            self.trouble, self._publish_at = "", now + _POLL_SECONDS
            self._on_news()
        spent = time.thread_time() - began
        if ordered:
            self._ordered_at = now
        if polls:
            attended = now < self._ordered_at + _ATTENDED_SECONDS
            interval = _POLL_SECONDS if attended else _UNATTENDED_POLL_SECONDS
            self._poll_at = now + max(interval, spent * _REST_PER_SECOND_OF_WORK)
        if model.busy:
            return min(spent, _SLICE_SECONDS) * (0.2 if model.awaited else 3)
        return self._poll_at - time.monotonic()
