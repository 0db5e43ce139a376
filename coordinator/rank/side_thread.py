"""A rank's side thread, which answers the agent while the main thread is busy."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable
from typing import Any

from ..wire.channel import Channel


class SideThread:
    """Its loop also carries the messages between ranks. It never runs the user's code."""

    def __init__(
        self,
        sock: socket.socket,
        answer: Callable[[Any], object],
        on_lost: Callable[[], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.loop = asyncio.SelectorEventLoop()
        self.loop.set_exception_handler(
            lambda _, context: on_error(
                context.get("exception") or RuntimeError(context["message"])
            )
        )
        self._sock, self._answer, self._on_lost = sock, answer, on_lost
        self._stopping = asyncio.Event()

    def start(self, hello: object) -> None:
        threading.Thread(
            target=self._run, args=(hello,), name="coordinator-side", daemon=True
        ).start()

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has stopped already.
            self.loop.call_soon_threadsafe(self._stopping.set)

    def _run(self, hello: object) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve(hello))

    async def _serve(self, hello: object) -> None:
        def heard(message: object) -> None:
            if (reply := self._answer(message)) is not None:
                channel.send(reply)

        channel = Channel(self._sock, heard, self._on_lost)
        channel.send(hello)
        try:
            await self._stopping.wait()
        finally:
            channel.close()
