"""Where the caller's threads leave requests for the coordinator's, and get their answers."""

import itertools
import threading
from collections.abc import Callable

from ..protocol.commands import Resolve

#: Gets the answer, or None if the group ended first. It must not block.
Sink = Callable[[Resolve | None], None]


class Desk:
    """Every sink that is not forgotten is called exactly once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A stream's finaliser may interrupt its holder.
        self._tickets = itertools.count()
        self._sinks: dict[int, Sink] = {}
        self._shut = False

    def take(self, sink: Sink | None, forward: Callable[[int], object] | None = None) -> int:
        """Under the lock, so that requests are forwarded in order and none after `shut`."""
        with self._lock:
            ticket = next(self._tickets)
            if not self._shut:
                if sink:
                    self._sinks[ticket] = sink
                if forward:
                    forward(ticket)
                return ticket
        if sink:
            sink(None)
        return ticket

    def forget(self, ticket: int) -> None:
        with self._lock:
            self._sinks.pop(ticket, None)

    def answer(self, answer: Resolve) -> None:
        if sink := self._sinks.pop(answer.ticket, None):
            sink(answer)

    def shut(self) -> None:
        with self._lock:
            self._shut = True

    def dismiss(self) -> None:
        """Tell everyone who still waits that the group has ended."""
        with self._lock:
            self._shut = True
            sinks, self._sinks = self._sinks, {}
        for sink in sinks.values():
            sink(None)
