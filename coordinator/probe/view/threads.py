"""What the threads beside a rank's main one may yet do for it."""

import concurrent.futures.thread
import os
import signal
import threading
import time
from collections.abc import Collection, Mapping
from types import FrameType
from typing import NamedTuple

from ...diagnosis import stacks
from ...diagnosis.operations import Stack
from ...oplog.writer import LogWriter
from ...system import procfs
from .authors import Author, author_of
from .frames import stack_of
from .reach import may_communicate

#: Nested peer calls can keep thousands of threads. The newest come first, and matter most.
_MOST_HANDLERS = 16
#: The threads of a rank whose main one has waited for this long are searched.
_LONG_WAIT = 0.2
#: A search is not repeated for so many times what it has cost, where its result can be kept.
_THRIFT = 30
#: A thread is busy if it has used this share of a CPU since the last look, and this many seconds.
_BUSY, _LEAST_BUSY = 0.1, 0.025
_IDLE_IN_A_POOL = vars(concurrent.futures.thread)["_worker"].__code__
#: By a thread's ident.
_Frames = Mapping[int, FrameType]


class OtherThreads(NamedTuple):
    #: Those that are worth showing, with their names.
    shown: dict[int, tuple[str, Stack]]
    #: Some may communicate, other than in the operations that they now wait in.
    may_act: bool
    #: As in `RankView`.
    is_parked: bool


def _runs_the_application(frame: FrameType | None) -> bool:
    while frame and author_of(frame.f_globals, frame.f_code.co_filename) is not Author.APPLICATION:
        frame = frame.f_back
    return frame is not None


def _has_signal_handlers() -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(callable(each) and each is not signal.default_int_handler for each in handlers)


def _wakes(main: FrameType | None, waiting: Collection[int]) -> object:
    """What the main thread sleeps on with no limit: a lock, or else one of the `waiting` threads.

    None if it does something else, or if a signal's handler of the application's might wake it.
    """
    if not (main and main.f_globals is vars(threading)) or _has_signal_handlers():
        return None
    name, known = main.f_code.co_qualname, main.f_locals
    if name == "_shutdown":
        return next((t for t in threading.enumerate() if t.ident in waiting and not t.daemon), None)
    if known.get("timeout") not in (None, -1):
        return None
    if name == "Condition.wait":
        return known.get("waiter")
    joins = name in ("Thread.join", "Thread._wait_for_tstate_lock")
    return known["self"] if joins and known["self"].ident in waiting else None


class ThreadSurvey:
    def __init__(self, log: LogWriter, inherited: Collection[threading.Thread]) -> None:
        """The `inherited` threads are those of whoever hosts the rank."""
        self._log, self._inherited = log, inherited
        #: The last search: what it was about, until when it holds, and its result.
        self._searched: tuple[object, float, bool] = None, 0.0, True
        #: When the threads were last timed, and each one's CPU time by its native id.
        self._cpu_seconds: tuple[float, dict[int, float]] = 0.0, {}

    def take(
        self, main: FrameType | None, others: _Frames, *, is_idle: bool, deep: bool
    ) -> OtherThreads:
        """Threads are searched only beside a main one that stands still. Any other may act."""
        waiting = self._log.waiting_threads() & others.keys()
        found, ours = self._candidates(others, sources=deep)
        running = {ident: others[ident] for ident in found if ident not in waiting}
        # An inherited thread could wake the main one, and is not searched.
        wakes = _wakes(main, waiting) if waiting and not self._inherited else None
        has_waited = 0 < self._log.main_wait_began() <= time.monotonic() - _LONG_WAIT
        stands_still = is_idle or has_waited or wakes is not None
        is_searched = stands_still and ours.isdisjoint(running) and not self._may_be_saving(running)
        may_act = bool(running) and (not is_searched or self._search(running, wakes))
        shown = {
            ident: known
            for ident, known in found.items()
            if ident in waiting or ident in ours or _runs_the_application(others[ident])
        }
        if may_act and stands_still and not shown:  # Then a library's thread is why.
            shown = found
        return OtherThreads(shown, may_act, wakes is not None and not may_act)

    def _candidates(
        self, others: _Frames, *, sources: bool
    ) -> tuple[dict[int, tuple[str, Stack]], set[int]]:
        """Threads of ours and of our host count only while they work for the rank. The second
        result has those.
        """
        threads = {thread.ident: thread for thread in threading.enumerate()}
        found, ours = dict[int, tuple[str, Stack]](), set[int]()
        handlers = 0
        for ident, frame in others.items():
            thread = threads.get(ident)
            name = thread.name if thread else f"native-{ident}"
            if name == "coordinator-peer-handler" and handlers >= _MOST_HANDLERS:
                continue
            stack = stack_of(frame, sources=sources)
            if thread in self._inherited:
                counts = any(map(stacks.is_c10d, stack))
            elif name.startswith("coordinator-"):
                counts = not all(stacks.is_ours(f) or stacks.is_standard(f) for f in stack)
            else:
                found[ident] = name, stack
                continue
            if counts:
                handlers += name == "coordinator-peer-handler"
                found[ident] = name, stack
                ours.add(ident)
        return found, ours

    def _may_be_saving(self, running: _Frames) -> bool:
        """Whether a thread does work that the job's end would lose, such as writing a checkpoint.

        That is any which Python waits for at exit, less a pool's idle ones, and any that is busy.
        """
        threads = [each for each in threading.enumerate() if each.ident in running]
        lasting = (running[each.ident or 0].f_code for each in threads if not each.daemon)
        (before, used), now, pid = self._cpu_seconds, time.monotonic(), os.getpid()
        ids = [each.native_id or 0 for each in threads]
        self._cpu_seconds = now, {id: procfs.thread_cpu_seconds(pid, id) for id in ids}
        most = max((cpu - used.get(id, cpu) for id, cpu in self._cpu_seconds[1].items()), default=0)
        is_busy = most > max(_BUSY * (now - before), _LEAST_BUSY)
        return is_busy or any(code is not _IDLE_IN_A_POOL for code in lasting)

    def _search(self, running: _Frames, wakes: object) -> bool:
        """The application's threads may hand each other work, so they are searched as one."""
        (earlier, until, result), now = self._searched, time.monotonic()
        places = {ident: frame.f_code for ident, frame in running.items()}
        situation = self._log.issued, self._log.main_wait_began(), places
        # Only a main thread that is still in the same wait has handed them nothing new.
        if now < until and (result or (situation[1] and situation == earlier)):
            return result
        began = time.thread_time()
        own = [frame for frame in running.values() if _runs_the_application(frame)]
        parts = [own, *([frame] for frame in running.values() if frame not in own)]
        result = any(may_communicate(part, wakes) for part in parts if part)
        self._searched = situation, now + _THRIFT * (time.thread_time() - began), result
        return result
