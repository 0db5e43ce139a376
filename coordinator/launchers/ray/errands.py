"""Runs Ray's blocking calls away from the coordinator's loop."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Errands:
    """One daemon thread that runs functions in order.

    Ray's calls block while its head is away and can't be interrupted. So a waiter may give up on an
    errand but never cancels it, and a clean-up queued behind it sees whatever it went on to make.
    An executor would not do: its threads hold up the interpreter's exit.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any], bool]]
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._work, name="coordinator-ray", daemon=True).start()

    def submit(self, errand: Callable[[], T], *, last: bool = False) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._queue.put((errand, future, last))
        return future

    def _work(self) -> None:
        last = False
        while not last:
            errand, future, last = self._queue.get()
            try:
                future.set_result(errand())
            except BaseException as error:
                future.set_exception(error)
