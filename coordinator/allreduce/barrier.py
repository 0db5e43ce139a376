"""A barrier between processes, made of POSIX semaphores in shared memory.

Whatever data one member writes before a post, another reads only after the matching wait, and POSIX
makes both calls synchronise memory, so weakly ordered processors such as Arm need no fence of ours.
The words that say where a member runs and whether it has left decide only how others wait.
"""

import ctypes
import errno
import mmap
import os
import time
from collections.abc import Callable

from ..model.errors import PeerLost
from .segment import ABANDONED, WORD, Layout

# Calls that cannot block keep the GIL: giving it up could cost a whole switch interval.
_quick = ctypes.PyDLL(None, use_errno=True)
_post, _try_wait, _init = _quick.sem_post, _quick.sem_trywait, _quick.sem_init
_current_cpu = ctypes.PyDLL(None).sched_getcpu
_timed_wait = ctypes.CDLL(None, use_errno=True).sem_timedwait

#: About 50 microseconds: several times what sleeping and waking cost.
_SPINS = range(250)
#: `sem_timedwait` follows the wall clock, so the real deadline is checked between short naps.
_NAP_NS = 200_000_000
_Timespec = ctypes.c_long * 2
_PID = 1


def _semaphores(memory: mmap.mmap, layout: Layout) -> list[object]:
    """Pointers that keep `memory` mapped."""
    offsets = map(layout.semaphore, range(layout.members))
    return [ctypes.byref(ctypes.c_char.from_buffer(memory, offset)) for offset in offsets]


def initialise(memory: mmap.mmap, layout: Layout) -> None:
    """Done once, by the owner, before any peer attaches."""
    for semaphore in _semaphores(memory, layout):
        if _init(semaphore, 1, 0):
            raise OSError(ctypes.get_errno(), "cannot share a semaphore between processes")


def _exists(pid: int) -> bool:
    """Not by /proc, which may hide a rank that has changed its user. 0 stands for none."""
    return pid != 0 and (_quick.kill(pid, 0) == 0 or ctypes.get_errno() != errno.ESRCH)


class Barrier:
    """Each member waits on its own semaphore only. Member 0 is the leader."""

    def __init__(self, memory: mmap.mmap, layout: Layout, member: int, timeout: float) -> None:
        self.timeout = timeout
        #: Is called when a wait has outlasted its spinning.
        self.before_sleep: Callable[[], None] | None = None
        self._memory = memory
        self._others = _semaphores(memory, layout)
        self._leader = self._others[0]
        self._own = self._others.pop(member)
        self._leads = member == 0
        self._direct = layout.direct
        self._interrupted = False
        self._member, self._cpu, self._arrivals = member, -1, 0
        self._cpus = memoryview(memory)[layout.cpus].cast("q")
        self._words = memoryview(memory).cast("q")
        self._presences = [layout.presence(each) // WORD for each in range(layout.members)]
        self._presence = self._presences[member]
        self._words[self._presence + _PID] = os.getpid()

    def meet(self, action: Callable[[], object] | None = None) -> None:
        """Returns once every member has arrived.

        Where the layout is not direct, the leader runs `action` then, before anyone leaves.
        """
        self._words[self._presence] = self._arrivals = self._arrivals + 1
        if (cpu := _current_cpu()) != self._cpu:
            self._cpus[self._member] = self._cpu = cpu
        if self._direct:
            # A quick peer's post for the next barrier may be taken in place of a slow peer's for
            # this one. That is sound: the quick peer has passed this one, so everyone has arrived.
            for semaphore in self._others:
                _post(semaphore)
            self.wait_for_peers(len(self._others))
        elif self._leads:
            self.wait_for_peers(len(self._others))
            if action is not None:
                action()
            for semaphore in self._others:
                _post(semaphore)
        else:
            _post(self._leader)
            self.wait_for_peers(1)

    def wait_for_peers(self, posts: int) -> None:
        own = self._own
        for _ in range(posts):
            if _try_wait(own):
                # A peer that was last on this CPU can't arrive for as long as we spin on it.
                for _ in _SPINS if self._cpus.tolist().count(self._cpu) == 1 else ():
                    if not _try_wait(own):
                        break
                else:
                    self._sleep()
            # The post may have been a wake-up call rather than an arrival.
            if self._interrupted:
                raise PeerLost("The all-reduce was interrupted")
            if self._memory[ABANDONED]:
                raise PeerLost("A peer gave up in the middle of an all-reduce")

    def _sleep(self) -> None:
        if self.before_sleep:
            self.before_sleep()
        # Naps are counted, not timed, so time spent stopped or suspended is not held against peers.
        left = self.timeout
        while left > 0:
            nap = int(min(_NAP_NS, left * 1e9)) + 1
            began = time.monotonic()
            if not _timed_wait(self._own, _Timespec(*divmod(time.time_ns() + nap, 10**9))):
                return
            code = ctypes.get_errno()
            if code not in (errno.ETIMEDOUT, errno.EINTR):
                raise OSError(code, f"sem_timedwait: {os.strerror(code)}")
            if any(map(self._will_never_arrive, self._presences)):
                raise PeerLost("A peer has left the group without joining this all-reduce")
            left -= min(time.monotonic() - began, nap / 1e9)
        raise PeerLost(f"Timed out after {self.timeout:g} s waiting for peers in an all-reduce")

    def _will_never_arrive(self, presence: int) -> bool:
        if self._words[presence] >= self._arrivals:
            return False
        gone = not _exists(self._words[presence + _PID])
        return gone and self._words[presence] < self._arrivals  # It may have arrived, then gone.

    def leave(self) -> None:
        """Ends the others' waits at the barriers that this member has not reached."""
        self._words[self._presence + _PID] = 0

    def interrupt(self) -> None:
        """From any thread: ends this member's wait."""
        self._interrupted = True
        _post(self._own)

    def abandon(self) -> None:
        """Ends every member's wait, now and later."""
        self._memory[ABANDONED] = 1
        for semaphore in [self._own, *self._others]:
            _post(semaphore)
