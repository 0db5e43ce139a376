"""Tells a handler that is under way from one whose thread has only not had its turn.

Wall time can't: on a busy host, or beside a thread that computes, a thread may wait many
milliseconds for a core or the GIL just before the handler's first line. Starting the next handler
then would let it overtake.
"""

import threading
import time

from ...system import procfs

#: Seconds between looks at the running handler, while others queue behind it.
TICK = 0.002
_WORKED = 0.002
#: For a handler that polls, which is neither asleep nor working.
_PATIENCE = 100


class ThreadClock:
    """The CPU clock of the thread that makes it, for other threads to read."""

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self.thread = threading.get_native_id()

    def cpu_seconds(self) -> float:
        try:
            return time.clock_gettime(self._clock)
        except OSError:  # The thread has ended.
            return 0.0


class ThreadProgress:
    """One handler's thread, looked at once a tick."""

    def __init__(self, clock: ThreadClock) -> None:
        self.clock = clock
        self._first = self._last = clock.cpu_seconds()
        self._looks = 0

    def under_way(self) -> bool:
        # A thread that wants the GIL is woken whenever the GIL is released, as it was between two
        # looks. So it has used some CPU or wants a core, and one that has done neither is blocked.
        starved = procfs.is_runnable(self.clock.thread)
        previous, self._last = self._last, self.clock.cpu_seconds()
        self._looks += not starved
        blocked = self._last == previous and not starved
        return blocked or self._last - self._first >= _WORKED or self._looks >= _PATIENCE
