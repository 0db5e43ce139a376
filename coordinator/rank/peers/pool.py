"""Starts handlers in order, and lets them overlap when one blocks or takes long.

One thread at a time, the leader, takes jobs and runs them one after another. It loses that role
when its handler waits for a reply or is seen to be under way, and another thread takes over.

Past the caps, a sender's queue still moves if it holds a call deeper than any unfinished handler.
So the caps can't deadlock nested calls: the deepest queued call of the group either starts, or
waits for a handler at least as deep, whose own calls are deeper still and so are not queued.
"""

import contextvars
import threading
from collections import Counter

from ...model.errors import CallError
from ...system.executors import call_soon
from ...system.threads import daemon_thread
from . import limits
from .jobs import FairQueue, HandlerJob, discard_one
from .messages import LocalEnd
from .thread_progress import TICK, ThreadClock, ThreadProgress

_MAX_IDLE = 16


def _too_deep(limit: int, what: str) -> CallError:
    return CallError(
        f"peer calls are nested too deeply: {limit} handlers on this rank are {what}, which is the "
        "limit. Look for a recursion that never ends, or chain the work with peers.send."
    )


class _PoolThread:
    def __init__(self) -> None:
        self.job: HandlerJob | None = None
        self.wake = threading.Lock()
        self.wake.acquire()


class _ThreadState(threading.local):
    worker: _PoolThread | None = None
    clock: ThreadClock | None = None


class HandlerPool:
    def __init__(self, local: LocalEnd) -> None:
        self._loop, self._enter_thread, self._fail = local.loop, local.enter_thread, local.fail
        self._lock = threading.Lock()
        self._queue = FairQueue()
        self._open: set[HandlerJob] = set()
        self._depths: Counter[int] = Counter()
        self._leader: _PoolThread | None = None
        self._idle: list[_PoolThread] = []
        self._threads: dict[_PoolThread, threading.Thread] = {}
        self._running = 0
        self._blocked = 0
        self._watching = False
        self._observed: tuple[HandlerJob, ThreadProgress] | None = None
        self._closed = False
        self.here = _ThreadState()

    def submit(self, job: HandlerJob) -> None:
        with self._lock:
            if self._closed:
                return
            if self._leader is None and not self._queue and self._has_room():
                self._start(job)
            else:
                self._queue.add(job)
                self._advance()

    def end(self, job: HandlerJob) -> None:
        """An async handler ends after its `run` has returned, so every job says when it does."""
        with self._lock:
            self._open.remove(job)
            discard_one(self._depths, job.depth)
            if self.here.worker is None:
                self._advance()

    def unfinished(self) -> list[HandlerJob]:
        with self._lock:
            return list(self._open)

    def check_nesting(self) -> None:
        """Before a handler's call. Refusing its wait instead would leave the recursion running."""
        if self._blocked >= limits.BLOCKED:
            raise _too_deep(limits.BLOCKED, "blocked on replies")
        if len(self._open) > limits.OPEN:
            raise _too_deep(limits.OPEN, "unfinished")

    def busy(self) -> bool:
        with self._lock:
            return bool(self._open or self._queue)

    def block(self) -> None:
        """Before a wait for a reply, on any thread. `unblock` follows it."""
        if worker := self.here.worker:
            with self._lock:
                self._running -= 1
                self._blocked += 1
                self._step_down(worker)

    def unblock(self) -> None:
        if self.here.worker:
            with self._lock:
                self._running += 1
                self._blocked -= 1
                self._advance()

    def close(self) -> list[threading.Thread]:
        """Drops what is queued. Returns the threads, each of which ends when its handler does."""
        with self._lock:
            self._closed = True
            self._queue = FairQueue()
            while self._idle:
                self._idle.pop().wake.release()
            return list(self._threads.values())

    def _step_down(self, worker: _PoolThread) -> None:
        if self._leader is worker:
            self._leader = None
        self._advance()

    def _advance(self) -> None:
        if not self._queue:
            return
        if self._leader is None and (job := self._take()):
            self._start(job)
        if self._queue and self._leader is not None and not self._watching:
            self._watching = True
            call_soon(self._loop, self._watch)

    def _start(self, job: HandlerJob) -> None:
        self._open.add(job)
        self._depths[job.depth] += 1
        self._running += 1
        self._leader = worker = self._idle.pop() if self._idle else self._start_thread()
        worker.job = job
        worker.wake.release()

    def _has_room(self) -> bool:
        # New work stops at half of the limit, to leave room for the calls that it waits for.
        roomy = self._blocked < limits.BLOCKED // 2 and len(self._open) < limits.OPEN // 2
        return roomy and self._running < limits.RUNNING

    def _take(self) -> HandlerJob | None:
        if self._has_room():
            return self._queue.take()
        return self._queue.take_toward(deeper_than=max(self._depths, default=-1))

    def _start_thread(self) -> _PoolThread:
        """A worker that gets no thread stays the leader for good, while the group aborts."""
        worker = _PoolThread()
        thread = daemon_thread("peer-handler", self._work, worker)
        try:
            if self._running > limits.BLOCKED:  # They wait in some way that `block` can't see.
                raise _too_deep(limits.BLOCKED, "holding threads")
            thread.start()
        except (CallError, RuntimeError) as error:
            call_soon(self._loop, self._fail, error)
        else:
            self._threads[worker] = thread
        return worker

    def _work(self, worker: _PoolThread) -> None:
        try:
            self.here.worker, self.here.clock = worker, ThreadClock()
            while worker.wake.acquire() and worker.job is not None:
                self._enter_thread()  # Each time: the thread may be older than the device phase.
                contextvars.Context().run(worker.job.run, worker.job)
                if not self._go_idle(worker):
                    return
        except BaseException as error:
            self._fail(error)

    def _go_idle(self, worker: _PoolThread) -> bool:
        """Whether the thread is still wanted. It is the first choice for the next job."""
        with self._lock:
            worker.job = None
            self._running -= 1
            self._idle.append(worker)
            self._step_down(worker)
            if worker.job is None and (self._closed or len(self._idle) > _MAX_IDLE):
                del self._threads[self._idle.pop()]
                return False
        return True

    def _watch(self) -> None:
        with self._lock:
            leader = self._leader
            if leader is None or not self._queue:
                self._watching, self._observed = False, None
                return
            job = leader.job
        if job is not None and self._under_way(job):
            with self._lock:
                if leader.job is job:
                    self._step_down(leader)
        self._loop.call_later(TICK, self._watch)

    def _under_way(self, job: HandlerJob) -> bool:
        clock = job.clock
        if self._observed and self._observed[0] is job and self._observed[1].clock is clock:
            return self._observed[1].under_way() and job.clock is clock
        self._observed = None if clock is None else (job, ThreadProgress(clock))
        return False
