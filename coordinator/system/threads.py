"""Threads for work that may block, which the coordinator's own thread must never do."""

import asyncio
import contextlib
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class SerialExecutor:
    """Runs errands in order on a daemon thread, started on first use. Used from one thread.

    An executor would not do: its threads are joined at exit, however long an errand blocks.
    """

    def __init__(self, name: str) -> None:
        self._errands: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"coordinator-{name}", daemon=True)

    @property
    def queued(self) -> int:
        return self._errands.qsize()

    def put(self, errand: Callable[[], object]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._errands.put(errand)

    def close(self, wait: float = 0) -> None:
        """No more errands. Waits up to `wait` seconds for the rest, which run on in any case."""
        self._errands.put(None)
        if wait and self._thread.ident is not None:
            self._thread.join(wait)

    def _run(self) -> None:
        while errand := self._errands.get():
            try:
                errand()
            except BaseException:  # Such as sys.exit() in a callback. Others wait for the rest.
                logging.getLogger("coordinator").exception("a callback raised")
            del errand


async def in_thread(work: Callable[[], T]) -> T:
    """Cancelling abandons the thread."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="coordinator-errand", daemon=True).start()
    return await asyncio.wrap_future(future)


def wake(loop: asyncio.AbstractEventLoop, future: asyncio.Future[T], value: T) -> None:
    """Complete `future` from any thread, unless it was cancelled or its loop has closed."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(lambda: None if future.done() else future.set_result(value))
