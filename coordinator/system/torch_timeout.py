"""Our limits in the form that torch takes."""

from datetime import timedelta

#: torch has no "never", and overflows on much more than this many seconds.
_LONGEST = 20 * 86400.0


def as_timeout(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, _LONGEST))
