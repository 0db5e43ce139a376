"""A rank's side thread, which answers its observer while the main thread is busy."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..system.executors import call_soon
from ..system.threads import daemon_thread
from ..wire.channel import Channel

_PAUSE_LIMIT = 5.0


class SideThread:
    """A thread with a loop and one connection. It never runs the user's code."""

    def __init__(self, sock: socket.socket, on_lost: Callable[[], None]) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self._sock, self._on_lost = sock, on_lost
        self._stopping = asyncio.Event()
        self._channel: Channel | None = None
        #: Sees each message first, and says whether it has dealt with it.
        self.intercept: Callable[[object], bool] = lambda message: False

    def start(self, hello: object, answer: Callable[[Any], object]) -> None:
        """Sends `hello`, and then whatever `answer` gives for each message, unless that is None."""
        self._answer = answer
        daemon_thread("side", self._run, hello).start()

    def send(self, message: object, wait: float = 0) -> None:
        """From any thread. Waits up to `wait` seconds for the message to have left."""
        sent = threading.Event()

        def send_now() -> None:
            if self._channel is None:  # The thread has only just started.
                self.loop.call_soon(send_now)
            else:
                self._channel.send(message)
                sent.set()

        if not self._stopping.is_set():
            call_soon(self.loop, send_now)
            sent.wait(wait)

    def stop(self) -> None:
        call_soon(self.loop, self._stopping.set)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Holds the thread at a moment when none of its messages is half sent."""
        held, released = threading.Event(), threading.Event()

        def hold() -> None:
            if self._channel is None or self._channel.backlog:
                self.loop.call_later(0.001, hold)
            else:
                held.set()
                released.wait()

        try:
            call_soon(self.loop, hold)
            held.wait(_PAUSE_LIMIT)
            yield
        finally:
            released.set()

    def _run(self, hello: object) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve(hello))

    async def _serve(self, hello: object) -> None:
        def heard(message: object) -> None:
            if not self.intercept(message) and (reply := self._answer(message)) is not None:
                channel.send(reply)

        self._channel = channel = Channel(self._sock, heard, self._on_lost)
        channel.send(hello)
        try:
            await self._stopping.wait()
        finally:
            channel.close()
