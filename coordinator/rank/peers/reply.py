"""The future that `peers.call` returns."""

import asyncio
import pickle
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

from ...model.errors import CallError
from ...protocol.messages import Payload
from ...system.executors import call_soon
from ...wire.exceptions import rebuild
from .handlers import Handlers, add_note
from .jobs import current, waiting
from .messages import RESULT, unpack


class _Unopened(Exception):
    """Marks a reply as failed until its exception is unpickled."""


class Reply(Future[Any]):
    """A `concurrent.futures.Future` that can also be awaited. It can't be cancelled.

    An exception in a done-callback aborts the group, like one in the handler of a `send`.
    """

    # It is settled on the side loop, where none of the user's code may run. So whoever asks first
    # unpickles the outcome, and the user's callbacks are kept apart from the base class's.

    def __init__(self, handlers: Handlers, name: str) -> None:
        super().__init__()
        self._handlers = handlers
        self._name = name
        self._settling = threading.Lock()
        self._opening = threading.Lock()
        # Held until the outcome is set. A bare lock wakes its waiter faster than a condition does.
        self._arrived = threading.Lock()
        self._arrived.acquire()
        self._callbacks: list[Callable[[Future[Any]], object]] | None = []
        self._message: tuple[int, Payload] = RESULT, None
        self._outcome: tuple[Any, BaseException | None, Payload] | None = None

    def cancel(self) -> bool:
        """Always False: the peer may be running it."""
        return False

    def running(self) -> bool:
        return not self.done()

    def result(self, timeout: float | None = None) -> Any:
        value, error = self._open(timeout)
        if error is not None:
            raise error
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._open(timeout)[1]

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        with self._settling:
            if self._callbacks is not None:
                self._callbacks.append(fn)
                return
        fn(self)

    def __await__(self) -> Generator[Any, None, Any]:
        if not self.done():
            loop, arrived = asyncio.get_running_loop(), asyncio.Event()
            with waiting():
                super().add_done_callback(lambda _: call_soon(loop, arrived.set))
                yield from arrived.wait().__await__()
        return self.result()

    def _settle(self, kind: int, body: Payload) -> Callable[[], None] | None:
        """Returns what runs the callbacks, if there are any. `body` may be a local exception."""
        with self._settling:
            callbacks, self._callbacks = self._callbacks or [], None
            self._message = kind, body
            # For `done()` and `concurrent.futures.wait`, which look only at the base class's state.
            if kind == RESULT:
                self.set_result(None)
            else:
                self.set_exception(_Unopened())
        self._arrived.release()

        def run() -> None:
            for callback in callbacks:
                callback(self)

        return run if callbacks else None

    def _open(self, timeout: float | None) -> tuple[Any, BaseException | None]:
        if self._callbacks is not None or not self.done():  # The first test is the quicker.
            wait_for_reply(self._arrived, self._handlers, timeout)
        with self._opening:
            if self._outcome is None:
                self._outcome = self._unpack()
        value, error, body = self._outcome
        if error is not None and body is not None and (job := current.get()):
            job.received_error = error, body
        return value, error

    def _unpack(self) -> tuple[Any, BaseException | None, Payload]:
        kind, body = self._message
        if kind == RESULT:
            try:
                return unpack(body, "result", self._name), None, None
            except CallError as failure:
                return None, failure, None
        if isinstance(body, Exception):
            return None, body, None
        rank, name, captured = pickle.loads(body)
        rebuilt = rebuild(captured)
        add_note(rebuilt, f"raised on rank {rank}, in {name}")
        return None, rebuilt, body


def wait_for_reply(arrived: "threading.Lock", handlers: Handlers, timeout: float | None) -> None:
    """Reports know a thread that waits for a peer by this function's name."""
    limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
    if not handlers.wait(arrived, limit):
        raise TimeoutError(f"no reply in {limit:g} s")
    arrived.release()  # For the next waiter.
