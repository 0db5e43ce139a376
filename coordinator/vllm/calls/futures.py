"""A call's future, as vLLM's engine uses one. It needs no vLLM."""

import math
import threading
import time
from collections.abc import Callable, Sized
from concurrent.futures import Future
from typing import Any

#: How long a new request may wait for the engine to notice it during a step.
_LOOK_EVERY = 0.002


class RpcFuture(Future[Any]):
    def __init__(
        self,
        call: Future[Any],
        name: str,
        release: Callable[[Any], Any],
        timeout: float | None = None,
        combine: Callable[[Any], Any] | None = None,
    ) -> None:
        """`release` turns the ranks' replies into the result, or raises `GroupError`.

        It runs as soon as they have come, since the engine never reads some results. `combine`
        runs once, when the result is first read: on the engine's thread, in order.
        """
        super().__init__()
        self.set_running_or_notify_cancel()
        self._name, self._release, self._combine = name, release, combine
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._combined: list[Any] = []
        self._pending = threading.Lock()
        self._pending.acquire()
        self._ending = threading.Lock()
        call.add_done_callback(self._complete)

    def _complete(self, call: Future[Any]) -> None:
        try:
            value = self._release(call.result())
        except Exception as error:
            self.fail(error)
        else:
            self._end(self.set_result, value)

    def fail(self, error: BaseException) -> None:
        """From any thread, unless it has ended already."""
        self._end(self.set_exception, error)

    def _end(self, complete: Callable[[Any], None], outcome: Any) -> None:
        if self._ending.acquire(blocking=False):
            complete(outcome)
            self._pending.release()

    def poll(self) -> bool:
        return self.done()

    def wait_briefly(self, pending: Sized, deadline: float) -> None:
        """Until the result comes, `pending` has a request, or `time.monotonic()` is `deadline`.

        It sleeps. Spinning would take the GIL from the thread that delivers the result.
        """
        while not pending and (left := deadline - time.monotonic()) > 0:
            if self._pending.acquire(timeout=min(left, _LOOK_EVERY)):
                self._pending.release()
                return

    def result(self, timeout: float | None = None) -> Any:
        left = min(self._deadline - time.monotonic(), math.inf if timeout is None else timeout)
        try:
            value = super().result(None if left > threading.TIMEOUT_MAX else left)
        except TimeoutError:
            raise TimeoutError(f"RPC call to {self._name} timed out, and still runs") from None
        if self._combine is None:
            return value
        if not self._combined:
            self._combined.append(self._combine(value))
        return self._combined[0]
