"""Where the caller's threads leave requests for the coordinator's, and get their answers."""

import contextlib
import itertools
from collections.abc import Callable

from ..protocol.commands import Resolve

#: Gets the answer, or None if the group ended first. It must not block.
Sink = Callable[[Resolve | None], None]


class Desk:
    """Every sink that is not forgotten is called exactly once, by whoever takes it out.

    There is no lock: a signal handler may interrupt `take`, and then wait for the group's end.
    """

    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._sinks: dict[int, Sink] = {}
        self._shut = self._dismissed = False

    def take(self, sink: Sink | None, forward: Callable[[int], object] | None = None) -> int:
        ticket = next(self._tickets)
        if sink:
            self._sinks[ticket] = sink
        if forward and not self._shut:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                forward(ticket)
        if self._dismissed:
            self._answer(ticket, None)
        return ticket

    def forget(self, ticket: int) -> None:
        self._sinks.pop(ticket, None)

    def answer(self, answer: Resolve) -> None:
        self._answer(answer.ticket, answer)

    def shut(self) -> None:
        self._shut = True

    def dismiss(self) -> None:
        """Tell everyone who still waits that the group has ended."""
        self._shut = self._dismissed = True
        for ticket in self._sinks.copy():
            self._answer(ticket, None)

    def _answer(self, ticket: int, answer: Resolve | None) -> None:
        if sink := self._sinks.pop(ticket, None):
            sink(answer)
