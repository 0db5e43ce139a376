"""Answers the calls whose target returned a future, while the rank goes on to its next step."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..diagnosis.evidence import Failed
from ..protocol.messages import Deferred, Done
from ..wire.exceptions import capture


class LateAnswer(NamedTuple):
    future: Future[Any]
    #: Makes the answer once the future is done. Raises whatever the group can't survive.
    make: Callable[[], Done | Failed]


class DeferredCalls:
    def __init__(self, send: Callable[[object], None]) -> None:
        self._send, self._pid = send, os.getpid()
        self._steps: dict[int, None] = {}

    def oldest(self) -> int | None:
        """From any thread."""
        return next(iter(self._steps.copy()), None)

    def add(self, rank: int, step: int, late: LateAnswer) -> None:
        def answer(_: Future[Any]) -> None:
            if os.getpid() != self._pid:  # A fork has completed its own copy.
                return
            try:
                made = late.make()
            except BaseException as error:
                made = Failed(rank, step, capture(error))
            self._send(tuple(made) if isinstance(made, Done) else made)
            # Only now, so that a view that no longer shows the call arrives after its answer.
            del self._steps[step]

        self._steps[step] = None
        self._send(Deferred(rank, step))
        late.future.add_done_callback(answer)
