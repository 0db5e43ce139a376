"""Where the caller's threads leave requests for the coordinator's, and get their answers."""

import contextlib
import itertools
from collections.abc import Callable

from ...protocol.commands import Resolve

#: Gets the answer, or None if the group ended first. It must not block.
OnAnswer = Callable[[Resolve | None], None]


class PendingRequests:
    """Every sink that is not forgotten is called exactly once, by whoever takes it out.

    There is no lock: a signal handler may interrupt `take`, and then wait for the group's end.
    """

    def __init__(self) -> None:
        self._request_ids = itertools.count()
        self._callbacks: dict[int, OnAnswer] = {}
        self._shut = self._dismissed = False

    def take(
        self, on_answer: OnAnswer | None, forward: Callable[[int], object] | None = None
    ) -> int:
        request_id = next(self._request_ids)
        if on_answer:
            self._callbacks[request_id] = on_answer
        if forward and not self._shut:
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                forward(request_id)
        if self._dismissed:
            self._answer(request_id, None)
        return request_id

    def forget(self, request_id: int) -> None:
        self._callbacks.pop(request_id, None)

    def answer(self, answer: Resolve) -> None:
        self._answer(answer.request_id, answer)

    def shut(self) -> None:
        self._shut = True

    def dismiss(self) -> None:
        """Tell everyone who still waits that the group has ended."""
        self._shut = self._dismissed = True
        for request_id in self._callbacks.copy():
            self._answer(request_id, None)

    def _answer(self, request_id: int, answer: Resolve | None) -> None:
        if on_answer := self._callbacks.pop(request_id, None):
            on_answer(answer)
