"""Knows when NCCL only simulates operations, as it does when Inductor estimates their time.

Ranks need not estimate alike, since one may have its compiled code in a cache.
"""

import contextlib
from threading import get_ident
from typing import Any

from ...oplog.counters import SeriesCounter
from ..patches import Function, wrap


class Estimates:
    def __init__(self) -> None:
        #: The threads that are estimating. NCCL simulates all that they issue, on any group.
        self.threads: set[int] = set()

    def simulates(self, counter: SeriesCounter) -> bool:
        """Whether an operation that this thread issues now will not run."""
        used = counter.communicator
        return get_ident() in self.threads and not (used and used.blocking)

    def install(self, undo: contextlib.ExitStack) -> None:
        def starting(start: Function) -> Function:
            def start_estimate(backend: Any) -> None:
                start(backend)
                self.threads.add(get_ident())

            return start_estimate

        def ending(end: Function) -> Function:
            def end_estimate(backend: Any) -> Any:
                self.threads.discard(get_ident())
                return end(backend)

            return end_estimate

        wrap("torch._C._distributed_c10d.*._start_time_estimate", starting, undo)
        wrap("torch._C._distributed_c10d.*._end_time_estimate", ending, undo)
