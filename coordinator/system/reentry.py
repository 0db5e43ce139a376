"""Lets a signal handler or a finaliser send, though it may interrupt a send on its own thread."""

import threading
from collections import deque
from collections.abc import Callable


class Reentry(threading.local):
    """Work that comes while this thread is in other such work runs right after that."""

    def __init__(self) -> None:
        #: This thread may hold a lock that messages need, so it must not wait for one.
        self.inside = False
        self._queued: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()

    def run(self, work: Callable[..., None], *args: object) -> None:
        self._queued.append((work, args))
        while self._queued and not self.inside:
            try:
                self.inside = True
                if self._queued:
                    work, args = self._queued.popleft()
                    work(*args)
            finally:
                self.inside = False
