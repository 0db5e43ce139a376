"""Blocking work off an event loop, and calls into a loop from other threads."""

import asyncio
import contextlib
import logging
import os
import queue
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from .syscalls import pidfd_open
from .threads import daemon_thread

T = TypeVar("T")


class SerialExecutor:
    """Runs blocking work in order on one thread, started on first use. Used from one thread."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = daemon_thread(name, self._run)

    @property
    def queued(self) -> int:
        return self._queue.qsize()

    def put(self, work: Callable[[], object]) -> None:
        """For work whose result nobody wants. What it raises is logged."""
        if self._thread.ident is None:
            self._thread.start()
        self._queue.put(work)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """A waiter may give up but can't cancel, so a clean-up queued behind it sees its effect."""
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self.put(partial(_complete, future, work))
        return future

    def close(self, wait: float = 0) -> None:
        """No more work. Waits up to `wait` seconds for the rest, which runs on in any case."""
        self._queue.put(None)
        if wait and self._thread.ident is not None:
            self._thread.join(wait)

    def _run(self) -> None:
        while work := self._queue.get():
            try:
                work()
            except BaseException:  # Such as sys.exit() in a callback. Others wait for the rest.
                logging.getLogger("coordinator").exception("a callback raised")
            del work


def _complete(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def run_in_thread(name: str, work: Callable[[], T]) -> Future[T]:
    with contextlib.closing(SerialExecutor(name)) as executor:
        return executor.submit(work)


async def in_thread(name: str, work: Callable[[], T]) -> T:
    """Cancelling abandons the thread."""
    return await asyncio.wrap_future(run_in_thread(name, work))


def call_soon(loop: asyncio.AbstractEventLoop, work: Callable[..., object], *args: object) -> None:
    """From any thread."""
    with contextlib.suppress(RuntimeError):  # The loop has closed, so whoever would care has gone.
        loop.call_soon_threadsafe(work, *args)


def wake(loop: asyncio.AbstractEventLoop, future: asyncio.Future[T], value: T) -> None:
    """Complete `future` from any thread, unless it was cancelled."""
    call_soon(loop, lambda: None if future.done() else future.set_result(value))


async def until_readable(sock: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock)


async def until_set(event: asyncio.Event, seconds: float) -> None:
    """Waits at most that long. Python 3.11's `wait_for` would lose a cancellation at the set."""
    with contextlib.suppress(TimeoutError):  # The caller looks at the event, if it cares.
        async with asyncio.timeout(seconds):
            await event.wait()


@contextlib.contextmanager
def on_exit(pid: int, report: Callable[[], None]) -> Iterator[None]:
    """During the block, the running loop calls `report` once if that process has ended."""

    def exited() -> None:
        loop.remove_reader(pidfd)
        report()

    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as watching:
        try:
            pidfd = pidfd_open(pid)
        except ProcessLookupError:
            report()
        else:
            watching.callback(os.close, pidfd)
            loop.add_reader(pidfd, exited)
            watching.callback(loop.remove_reader, pidfd)
        yield


def on_loop_error(loop: asyncio.AbstractEventLoop, report: Callable[[BaseException], None]) -> None:
    """A bug of ours in a callback must end the group rather than leave it waiting."""
    loop.set_exception_handler(
        lambda _, context: report(context.get("exception") or RuntimeError(context["message"]))
    )
