"""Runs the user's code for a message, and turns its outcome into a reply or a failure."""

import asyncio
import contextlib
import inspect
import pickle
import threading
from collections.abc import Awaitable, Callable
from typing import Protocol

from ...model.errors import CallError, PeerLost
from ...wire.exceptions import capture
from .async_loop import AsyncHandlerLoop
from .jobs import HandlerJob, current, reentry, waiting
from .messages import ERROR, RESULT, LocalEnd, PeerMessage, cost, pack, unpack_request
from .pool import HandlerPool

#: Spares the commonest results a slow check.
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(Exception):  # A frozen dataclass takes none.
        error.add_note(note)


class Router(Protocol):
    """What handlers need of their rank's `Messenger`."""

    def dispatch(self, receiver: int, message: PeerMessage) -> None: ...
    def free(self, sender: int, amount: int) -> None: ...
    def finished(self, sender: int) -> None: ...


class Handlers:
    def __init__(self, router: Router, pool: HandlerPool, local: LocalEnd) -> None:
        self._router, self._pool, self._local = router, pool, local
        self._lock = threading.Lock()
        self._async_loop: AsyncHandlerLoop | None = None
        self._closed = False

    def submit(self, sender: int, message: PeerMessage) -> None:
        _, call_id, depth, name, body = message
        self._pool.submit(HandlerJob(self._handle, sender, depth, name, call_id, body))

    def submit_callbacks(
        self, sender: int, message: PeerMessage, callbacks: Callable[[], None]
    ) -> None:
        """They are the handler of a reply."""

        def run(job: HandlerJob) -> None:
            current.set(job)
            job.clock = self._pool.here.clock
            try:
                callbacks()
            except BaseException as error:
                self._failed(job, error)
            else:
                self._end(job)

        _, _, depth, name, _ = message
        self._pool.submit(HandlerJob(run, sender, depth, f"a done-callback of {name}"))

    def wait(self, arrived: "threading.Lock", timeout: float) -> bool:
        """Acquire the lock, and let other handlers start meanwhile."""
        if reentry.inside:
            raise CallError(
                "a signal handler or a finaliser can't wait for a reply while it interrupts a send"
            )
        if self._async_loop is not None and threading.current_thread() is self._async_loop.thread:
            raise CallError(
                "an async handler must await a reply: result() would block the event loop that "
                "all async handlers on this rank share"
            )
        if current.get() is None and self._pool.here.worker is None:
            return arrived.acquire(timeout=timeout)
        self._pool.block()
        try:
            with waiting():
                return arrived.acquire(timeout=timeout)
        finally:
            self._pool.unblock()

    def close(self) -> list[threading.Thread]:
        with self._lock:
            self._closed = True
        threads = self._pool.close()
        if self._async_loop is not None:
            self._async_loop.close()
            threads.append(self._async_loop.thread)
        return threads

    def _handle(self, job: HandlerJob) -> None:
        current.set(job)
        self._router.free(job.sender, cost(job.body))
        try:
            target, args = unpack_request(job.body, job.name)
            job.body = None
            function = self._local.resolve(target)
            job.clock = self._pool.here.clock
            value = function(*args)
            job.clock = None
            if type(value) not in _PLAIN and inspect.isawaitable(value):
                self._shared_loop().start(job, self._finish(job, value))
            else:
                self._succeeded(job, value)
        except BaseException as error:
            self._failed(job, error)

    async def _finish(self, job: HandlerJob, awaitable: Awaitable[object]) -> None:
        try:
            self._succeeded(job, await awaitable)
        except BaseException as error:
            self._failed(job, error)

    def _shared_loop(self) -> AsyncHandlerLoop:
        with self._lock:
            if self._async_loop is None:
                if self._closed:
                    raise PeerLost("the group has ended")
                self._async_loop = AsyncHandlerLoop(self._local)
            return self._async_loop

    def _succeeded(self, job: HandlerJob, value: object) -> None:
        if job.call_id:
            self._reply(job, RESULT, pack(value, "result", job.name))
        self._end(job)

    def _failed(self, job: HandlerJob, error: BaseException) -> None:
        if self._closed:
            self._pool.end(job)
        elif job.call_id and isinstance(error, Exception):
            self._reply(job, ERROR, self._describe(job, error))
            self._end(job)
        elif job.call_id and isinstance(error, asyncio.CancelledError):
            # Raised as it is, it would look to the caller like its own cancellation.
            failure = CallError(f"{job.name} was cancelled")
            failure.__cause__ = error
            self._failed(job, failure)
        else:
            # It never counts as handled, so no drain can end before the failure is known.
            add_note(error, f"in {job.name}, for a message from rank {job.sender}")
            self._local.fail(error)

    def _describe(self, job: HandlerJob, error: Exception) -> object:
        # Passed on as it came: a traceback that grew at each level would soon fail to pickle.
        if job.received_error is not None and job.received_error[0] is error:
            return job.received_error[1]
        return pickle.dumps((self._local.identity.rank, job.name, capture(error)))

    def _reply(self, job: HandlerJob, kind: int, body: object) -> None:
        with contextlib.suppress(PeerLost):  # The group has ended, and the caller knows.
            self._router.dispatch(job.sender, (kind, job.call_id, job.depth, job.name, body))

    def _end(self, job: HandlerJob) -> None:
        job.received_error = None
        self._pool.end(job)
        self._router.finished(job.sender)
