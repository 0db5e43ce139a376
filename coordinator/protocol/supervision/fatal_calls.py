"""Tells a worker that fails every call from a sound one that was sent some bad calls."""

from .calls import CallQueue


class FatalCalls:
    """The calls that have each failed several groups since the worker last answered one."""

    def __init__(self, calls: CallQueue, most: float) -> None:
        self._calls, self._most = calls, most
        self._count = 0
        #: The calls that waited when the count passed `most`. Later ones would never run out.
        self._last_hopes: set[int] = set()

    def add(self) -> None:
        self._count += 1
        if self._count == self._most + 1:
            self._last_hopes = self._calls.unsuspected()

    def clear(self) -> None:
        self._count = 0

    def show_no_hope(self) -> bool:
        """Bad calls may come in a burst, so those that were queued behind it get their turn."""
        return self._count > self._most and self._last_hopes.isdisjoint(self._calls.unsuspected())
