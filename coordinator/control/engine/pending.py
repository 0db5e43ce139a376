"""Where the caller's threads leave requests for the coordinator's, and get their answers."""

import itertools
from collections.abc import Callable

from ...protocol.commands import Resolve

#: Gets the answer, or None if the group ended first. It must not block.
OnAnswer = Callable[[Resolve | None], None]


class PendingRequests:
    """Every callback that is not forgotten is called exactly once, by whoever takes it out.

    There is no lock: a signal handler may interrupt `add`, and then wait for the group's end.
    """

    def __init__(self) -> None:
        self._request_ids = itertools.count()
        self._callbacks: dict[int, OnAnswer] = {}
        self._stopped = self._ended = False

    def add(self, callback: OnAnswer | None, forward: Callable[[int], object] | None = None) -> int:
        request_id = next(self._request_ids)
        if callback:
            self._callbacks[request_id] = callback
        if forward and not self._stopped:
            forward(request_id)
        if self._ended:
            self.answer(request_id, None)
        return request_id

    def forget(self, request_id: int) -> None:
        self._callbacks.pop(request_id, None)

    def stop_forwarding(self) -> None:
        self._stopped = True

    def end_all(self) -> None:
        """Tell everyone who still waits that the group has ended."""
        self._stopped = self._ended = True
        for request_id in self._callbacks.copy():
            self.answer(request_id, None)

    def answer(self, request_id: int, answer: Resolve | None) -> None:
        if callback := self._callbacks.pop(request_id, None):
            callback(answer)
