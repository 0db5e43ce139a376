"""Reports progress for a rank that loads or compiles, which vLLM does without a word."""

import contextlib
import math
import os
import sys
import threading
import time
from typing import NamedTuple

import psutil

from ...diagnosis.operations import Stack
from ...probe.view.frames import stack_of
from ...rank.context import RankContext
from ...system.overrides import no_collection
from ...system.procfs import children_of
from ...system.threads import daemon_thread

_LOOKS_PER_LIMIT = 4
#: Computing at one line counts for this many looks. A wait for a GPU spins, and looks the same.
_MOST_AT_ONE_LINE = 2 * _LOOKS_PER_LIMIT
#: More than a rank uses to poll, and to answer its agent.
_BUSY_SHARE, _BUSY_BYTES = 0.05, 1 << 20


class _Usage(NamedTuple):
    #: Of its descendants, such as compilers. They count in the other two as well.
    helpers_seconds: float = 0.0
    #: Read and written, also through a mapping.
    moved: int = 0
    memory: int = 0


def _usage() -> _Usage:
    """Not by a scan of /proc: beside a busy thread, each read must win the GIL back."""
    own, found = os.getpid(), []
    for pid in (family := [own]):
        family += children_of(pid)
        with contextlib.suppress(psutil.Error):  # It has ended, and counts for its parent.
            process = psutil.Process(pid)
            times = process.cpu_times()
            helpers = times.children_user + times.children_system
            helpers += 0 if pid == own else times.user + times.system
            found.append(_Usage(helpers, 0, process.memory_info().rss))
            with contextlib.suppress(AttributeError):  # This kernel does not count I/O.
                io = process.io_counters()
                found.append(_Usage(moved=io.read_chars + io.write_chars + io.read_bytes))
    return _Usage(*map(sum, zip(*found, strict=True)))


def _cpu_seconds() -> float:
    """Less this thread's, since looking is no work."""
    return time.process_time() - time.thread_time()


class ActivityWatch:
    """Made on the thread that loads."""

    def __init__(self, ctx: RankContext, limit: float) -> None:
        self._ctx, self._stopped, self._thread = ctx, threading.Event(), threading.get_ident()
        self._period = min(limit / _LOOKS_PER_LIMIT, threading.TIMEOUT_MAX)
        self._stack: Stack = ()
        self._looks_at_stack = 0
        if math.isfinite(limit):
            self._usage = _usage()
            daemon_thread("activity", self._watch).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        before = _cpu_seconds()
        while not self._stopped.wait(self._period):
            with no_collection():
                stack = stack_of(sys._current_frames().get(self._thread), sources=False)
            self._looks_at_stack = self._looks_at_stack + 1 if stack == self._stack else 0
            self._stack, now = stack, _cpu_seconds()
            spins = self._ctx._probe.log.is_waiting or self._looks_at_stack >= _MOST_AT_ONE_LINE
            computes = now - before > _BUSY_SHARE * self._period and not spins
            if work := "computes" if computes else self._other_work():
                self._ctx.progress(work)
            before = now

    def _other_work(self) -> str | None:
        before, now = self._usage, _usage()
        self._usage = now
        if (moved := max(now.moved - before.moved, abs(now.memory - before.memory))) > _BUSY_BYTES:
            return f"has moved {moved >> 20} MiB"
        if now.helpers_seconds - before.helpers_seconds > _BUSY_SHARE * self._period:
            return "waits for a process that computes"
        if any("/filelock/" in frame.file for frame in self._stack):
            return "waits for a lock file, as while another engine downloads the model"
        return None
