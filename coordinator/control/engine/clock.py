"""The clock that deadlines run on."""

import time
from collections.abc import Callable

from ...protocol.machine import SLOW_TICK


class AwakeClock:
    """Stands still while the caller is stopped or holds the GIL.

    It is read at least every `SLOW_TICK`, so a longer gap is time in which the coordinator could
    neither send a step nor read an answer. That time is not held against any rank or host.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source = source
        self._read_at = source()
        self._now = 0.0

    def __call__(self) -> float:
        real = self._source()
        self._now += min(real - self._read_at, SLOW_TICK)
        self._read_at = real
        return self._now
