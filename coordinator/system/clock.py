"""Time: the clock that deadlines run on, and times as a log and as torch take them."""

import time
from collections.abc import Callable
from datetime import timedelta


class AwakeClock:
    """Stands still while its reader is stopped or lacks the GIL.

    It is read at least every `longest_gap`, so a longer gap is time in which the reader could
    neither ask a question nor read an answer. That time is not held against any rank or host.
    """

    def __init__(self, longest_gap: float, source: Callable[[], float] = time.monotonic) -> None:
        self._longest_gap, self._source = longest_gap, source
        self._read_at = source()
        self._now = 0.0

    def __call__(self) -> float:
        real = self._source()
        self._now += min(real - self._read_at, self._longest_gap)
        self._read_at = real
        return self._now


def dated(text: str, on_terminal: bool) -> str:
    """For a log, the first line ends with the time, so that it still begins as readers expect."""
    first, newline, rest = text.partition("\n")
    return text if on_terminal else f"{first} [{time.strftime('%F %T %z')}]{newline}{rest}"


def as_timeout(seconds: float) -> timedelta:
    """A limit in the form that torch takes, which has no "never" and overflows on much more."""
    return timedelta(seconds=min(seconds, 20 * 86400))
