"""Awaiting blocking calls."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from stepwire.srun.api.waiting import caller

T = TypeVar("T")


async def in_thread(call: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Runs a call in a thread of its own, which has ended when this returns or is cancelled.

    A cancelled call gives up at its next wait. If it succeeds all the same, `undo` gets its result.
    """
    gone = threading.Event()
    outcome: Future[T] = Future()
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def work() -> None:
        caller.gone = gone
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(ended.set)

    thread = threading.Thread(target=work, name="stepwire", daemon=True)
    thread.start()
    cancelled = None
    while not ended.is_set():
        try:
            await ended.wait()
        except asyncio.CancelledError as error:
            cancelled = error
            gone.set()
    thread.join()
    if cancelled is None:
        return outcome.result()
    if undo and outcome.exception() is None:
        with suppress(Exception):
            await in_thread(lambda: undo(outcome.result()))
    raise cancelled
