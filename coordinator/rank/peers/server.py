"""The receiving end: admits proven peers, drops duplicates and acknowledges."""

import asyncio
import socket
import threading
from collections.abc import Callable
from typing import Any

from ...protocol.delivery import Inbox
from ...system.executors import call_soon
from ...wire.auth import AuthListener
from ...wire.channel import Channel
from . import limits
from .messages import PeerMessage, cost

#: Acknowledgements wait this long, so that one covers many messages and none delays a reply.
_ACK_DELAY = 0.02


class _Inbound:
    """One sender. It outlives the sender's connections."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._inbox = Inbox()
        self._channel: Channel | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._lock = threading.Lock()
        self._charged = 0
        self._freed = 0
        self._freed_at_last_hurry = 0
        self._told: tuple[int, int] | None = None

    def attach(self, channel: Channel) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel, self._told = channel, None
        self.acknowledge()

    def accept(self, number: int, message: PeerMessage) -> bool:
        if not self._inbox.accept(number):
            return False
        self._charged += (amount := cost(message[-1]))
        if amount >= limits.UNCOPIED:  # Its sender is waiting, to be spared a copy.
            self.acknowledge()
        if self._timer is None:
            self._timer = self._loop.call_later(_ACK_DELAY, self._tick)
        return True

    def free(self, amount: int) -> None:
        with self._lock:
            self._freed += amount
            if self._freed - self._freed_at_last_hurry < limits.WINDOW // 4:
                return
            self._freed_at_last_hurry = self._freed
        call_soon(self._loop, self.acknowledge)

    def acknowledge(self) -> None:
        news = (self._inbox.received, self._freed)
        if news != self._told and self._channel is not None:
            self._told = news
            self._channel.send(news)

    def close(self) -> None:
        self.acknowledge()  # Or the sender would dial a rank that has left.
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        # Read first: what is freed during the acknowledgement needs another tick.
        settled = self._freed == self._charged
        self.acknowledge()
        self._timer = None if settled else self._loop.call_later(_ACK_DELAY, self._tick)


class PeerServer:
    """Lives on the loop. Only `free` may be called from other threads."""

    def __init__(
        self, listener: socket.socket, secret: bytes, deliver: Callable[[int, PeerMessage], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._deliver = deliver
        self._sources: dict[int, _Inbound] = {}
        self._channels: list[Channel] = []
        self._gate = AuthListener(listener, secret, self._admit)

    def free(self, sender: int, amount: int) -> None:
        """Give back the credit of a message that has left the queue."""
        self._sources[sender].free(amount)

    def close(self) -> None:
        for source in self._sources.values():
            source.close()
        for channel in self._channels:
            channel.close()
        self._gate.close()

    def _admit(self, sock: socket.socket) -> None:
        sender = -1

        def receive(message: Any) -> None:
            nonlocal sender
            if sender < 0:  # A connection starts with the dialler's rank.
                sender = message
                self._sources.setdefault(sender, _Inbound(self._loop)).attach(channel)
            elif self._sources[sender].accept(*message):
                self._deliver(sender, message[1])

        # Reopening is the sender's job.
        channel = Channel(sock, receive, on_close=lambda: None)
        self._channels = [*(other for other in self._channels if not other.closed), channel]
