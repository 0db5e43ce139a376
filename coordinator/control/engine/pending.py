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
        #: For the requests whose caller has a future, and so may not be waiting yet.
        self._is_awaited: dict[int, Callable[[], bool]] = {}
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

    def ask_if_awaited(self, request_id: int, is_awaited: Callable[[], bool]) -> None:
        self._is_awaited[request_id] = is_awaited
        if request_id not in self._callbacks:  # It has been answered already.
            self._is_awaited.pop(request_id, None)

    def is_awaited(self, request_id: int) -> bool:
        is_awaited = self._is_awaited.get(request_id)
        return is_awaited() if is_awaited else request_id in self._callbacks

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
        callback = self._callbacks.pop(request_id, None)
        self._is_awaited.pop(request_id, None)
        if callback:
            callback(answer)
