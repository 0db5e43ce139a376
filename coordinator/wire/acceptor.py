"""Accepts connections on an asyncio loop, and bounds how many of them strangers can hold open."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from .channel import hang_up


class Acceptor:
    """Owns a listening socket, and runs `serve` for each connection.

    A connection goes to `admit` if its `serve` returns, and is closed otherwise. When `most` are
    being served, the oldest gives way to a new one.
    """

    def __init__(
        self,
        listener: socket.socket,
        most: int,
        serve: Callable[[socket.socket], Coroutine[Any, Any, None]],
        admit: Callable[[socket.socket], None],
    ) -> None:
        listener.setblocking(False)
        self._listener, self._most, self._serve, self._admit = listener, most, serve, admit
        self._served: dict[asyncio.Task[None], socket.socket] = {}
        self._loop = asyncio.get_running_loop()
        self._listen()

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        hang_up(self._listener)
        for task in self._served:
            task.cancel()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors: don't spin on a listener that stays readable.
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.1, self._listen)
            return
        # A cancelled task stays listed for a few turns of the loop, while more strangers arrive.
        waiting = [task for task in self._served if not task.cancelling()]
        if len(waiting) >= self._most:
            waiting[0].cancel()
        sock.setblocking(False)
        task = self._loop.create_task(self._serve(sock))
        self._served[task] = sock
        task.add_done_callback(self._settle)

    def _settle(self, task: asyncio.Task[None]) -> None:
        sock = self._served.pop(task)
        if task.cancelled() or task.exception() or self._listener.fileno() < 0:
            hang_up(sock)
        else:
            self._admit(sock)
