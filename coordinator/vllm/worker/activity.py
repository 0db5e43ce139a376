"""Reports progress for a rank that loads or compiles, which vLLM does without a word."""

import contextlib
import math
import threading
import time
from typing import NamedTuple

import psutil

from ...rank.context import RankContext
from ...system.threads import daemon_thread

_LOOKS_PER_LIMIT = 4
#: More than a rank uses to poll a lock file, and to answer its agent.
_BUSY_SHARE, _BUSY_BYTES = 0.05, 1 << 20


class _Usage(NamedTuple):
    """Of the rank and its descendants, such as compilers."""

    cpu_seconds: float
    #: Read and written, also through a mapping.
    moved: int
    memory: int


def _usage() -> _Usage:
    own, found = psutil.Process(), [_Usage(-time.thread_time(), 0, 0)]  # Looking is no work.
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):  # It has ended, and counts for its parent.
            found.append(_Usage(sum(process.cpu_times()[:4]), 0, process.memory_info().rss))
            with contextlib.suppress(AttributeError):  # This kernel does not count I/O.
                io = process.io_counters()
                found.append(_Usage(0, io.read_chars + io.write_chars + io.read_bytes, 0))
    return _Usage(*map(sum, zip(*found, strict=True)))


class ActivityWatch:
    def __init__(self, ctx: RankContext, limit: float) -> None:
        self._ctx, self._stopped = ctx, threading.Event()
        if math.isfinite(limit):
            period = min(limit / _LOOKS_PER_LIMIT, threading.TIMEOUT_MAX)
            daemon_thread("activity", self._watch, period).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, period: float) -> None:
        before = _usage()
        while not self._stopped.wait(period):
            now = _usage()
            cpu, moved = now.cpu_seconds - before.cpu_seconds, now.moved - before.moved
            grown, before = abs(now.memory - before.memory), now
            computes = cpu > _BUSY_SHARE * period and not self._ctx._is_waiting()  # A wait spins.
            if computes or max(moved, grown) > _BUSY_BYTES:
                self._ctx.progress(f"used {cpu:.1f} s of CPU and moved {moved >> 20} MiB")
