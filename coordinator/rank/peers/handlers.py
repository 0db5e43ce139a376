"""Runs the user's code for a message, and turns its outcome into a reply or a failure."""

import asyncio
import contextlib
import inspect
import pickle
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from ...protocol.errors import CallError, PeerLost
from ...wire.exceptions import capture
from .coroutines import Coroutines
from .jobs import Job, current, waiting
from .letters import ERROR, RESULT, Letter, cost, pack, unpack_request
from .pool import Pool
from .reentry import reentry

#: Spares the commonest results a slow check.
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(Exception):  # A frozen dataclass takes none.
        error.add_note(note)


class Office(Protocol):
    """What handlers need of their rank's `Post`."""

    rank: int

    def dispatch(self, receiver: int, letter: Letter) -> None: ...
    def free(self, sender: int, amount: int) -> None: ...
    def finished(self, sender: int) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class Handlers:
    def __init__(
        self,
        office: Office,
        pool: Pool,
        resolve: Callable[[Any], Callable[..., Any]],
        enter_thread: Callable[[], None],
    ) -> None:
        self._office = office
        self._pool = pool
        self._resolve = resolve
        self._enter_thread = enter_thread
        self._lock = threading.Lock()
        self._coroutines: Coroutines | None = None
        self._closed = False

    def submit(self, sender: int, letter: Letter) -> None:
        _, ticket, depth, name, body = letter
        self._pool.submit(Job(self._handle, sender, depth, name, ticket, body))

    def submit_callbacks(self, sender: int, letter: Letter, callbacks: Callable[[], None]) -> None:
        """They are the handler of a reply."""

        def run(job: Job) -> None:
            current.set(job)
            job.clock = self._pool.here.clock
            try:
                callbacks()
            except BaseException as error:
                self._failed(job, error)
            else:
                self._end(job)

        _, _, depth, name, _ = letter
        self._pool.submit(Job(run, sender, depth, f"a done-callback of {name}"))

    def wait(self, arrived: "threading.Lock", timeout: float) -> bool:
        """Acquire the lock, and let other handlers start meanwhile."""
        if reentry.inside:
            raise CallError(
                "a signal handler or a finaliser can't wait for a reply while it interrupts a send"
            )
        if self._coroutines is not None and threading.current_thread() is self._coroutines.thread:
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
        if self._coroutines is not None:
            self._coroutines.close()
            threads.append(self._coroutines.thread)
        return threads

    def _handle(self, job: Job) -> None:
        current.set(job)
        self._office.free(job.sender, cost(job.body))
        try:
            target, args = unpack_request(job.body, job.name)
            job.body = None
            function = self._resolve(target)
            job.clock = self._pool.here.clock
            value = function(*args)
            job.clock = None
            if type(value) not in _PLAIN and inspect.isawaitable(value):
                self._shared_loop().start(job, self._finish(job, value))
            else:
                self._succeeded(job, value)
        except BaseException as error:
            self._failed(job, error)

    async def _finish(self, job: Job, awaitable: Awaitable[object]) -> None:
        try:
            self._succeeded(job, await awaitable)
        except BaseException as error:
            self._failed(job, error)

    def _shared_loop(self) -> Coroutines:
        with self._lock:
            if self._coroutines is None:
                if self._closed:
                    raise PeerLost("the group has ended")
                self._coroutines = Coroutines(self._enter_thread, self._office.fail)
            return self._coroutines

    def _succeeded(self, job: Job, value: object) -> None:
        if job.ticket:
            self._reply(job, RESULT, pack(value, "result", job.name))
        self._end(job)

    def _failed(self, job: Job, error: BaseException) -> None:
        if self._closed:
            self._pool.end(job)
        elif job.ticket and isinstance(error, Exception):
            self._reply(job, ERROR, self._describe(job, error))
            self._end(job)
        elif job.ticket and isinstance(error, asyncio.CancelledError):
            # Raised as it is, it would look to the caller like its own cancellation.
            failure = CallError(f"{job.name} was cancelled")
            failure.__cause__ = error
            self._failed(job, failure)
        else:
            # It never counts as handled, so no drain can end before the failure is known.
            add_note(error, f"in {job.name}, for a message from rank {job.sender}")
            self._office.fail(error)

    def _describe(self, job: Job, error: Exception) -> object:
        # Passed on as it came: a traceback that grew at each level would soon fail to pickle.
        if job.received_error is not None and job.received_error[0] is error:
            return job.received_error[1]
        return pickle.dumps((self._office.rank, job.name, capture(error)))

    def _reply(self, job: Job, kind: int, body: object) -> None:
        with contextlib.suppress(PeerLost):  # The group has ended, and the caller knows.
            self._office.dispatch(job.sender, (kind, job.ticket, job.depth, job.name, body))

    def _end(self, job: Job) -> None:
        job.received_error = None
        self._pool.end(job)
        self._office.finished(job.sender)
