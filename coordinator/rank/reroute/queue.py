"""One process group's all-reduces, which run in the order of their issue.

As on gloo, an asynchronous one never blocks its caller and goes on without being waited for.
"""

import copy
import queue
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...allreduce.reducer import Reducer
from ...model.errors import Diagnosis, PeerLost
from ...probe import torch_private
from ...system.threads import daemon_thread

#: As many as gloo has. A future's callback runs on one, and may wait for another all-reduce.
_THREADS = 2


class PendingSum:
    """An all-reduce from its issue on. `work` is the handle that torch passes to its caller."""

    def __init__(self, tensors: list[Tensor], timeout: float, *, takes_fast_path: bool) -> None:
        self.tensors, self.timeout, self.takes_fast_path = tensors, timeout, takes_fast_path
        self.error: BaseException | None = None
        self.ended = threading.Event()
        self._future: Any = torch.futures.Future()
        self.work = torch_private.work_from(self._future.then(_result_or_raise))

    def end(self) -> None:
        """Runs the callbacks of the handle's future."""
        self.ended.set()
        # Not the error itself: once raised it leads here, in a cycle that the collector can't see.
        kind = PeerLost if isinstance(self.error, PeerLost) else RuntimeError
        self._future.set_result(partial(kind, str(self.error)) if self.error else self.tensors)


def finished_work(tensors: list[Tensor]) -> Any:
    """The handle for an all-reduce that ended before it returned."""
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    return torch_private.work_from(future)


def _result_or_raise(future: Any) -> object:
    """Only a callback's exception is one that native code sees."""
    if callable(outcome := future.value()):
        raise outcome()
    return outcome


def without_frames(error: BaseException) -> BaseException:
    """A copy of one of ours. A traceback would keep the group's memory and connections open."""
    return copy.copy(error) if isinstance(error, PeerLost | Diagnosis) else error


class SumQueue:
    def __init__(self, reducer: Reducer, failed: Callable[[PendingSum], None]) -> None:
        """`failed` hears of an error before anyone who waits does."""
        self._reducer: Reducer | None = reducer
        self._failed = failed
        self._pending: deque[PendingSum] = deque()
        #: True for each pending sum, and at the end False for each thread.
        self._wake_ups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._turn = threading.Lock()
        self._caller_inside: int | None = None
        self._closing = False

    @property
    def newest(self) -> PendingSum | None:
        return next(reversed(self._pending.copy()), None)

    @property
    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def run(self, tensors: list[Tensor], timeout: float) -> PendingSum | None:
        """For a caller that will only wait: it does the work itself if none is ahead of it.

        Returns None if that has succeeded.
        """
        if self._pending or self._caller_inside:
            return self.submit(PendingSum(tensors, timeout, takes_fast_path=True))
        with self._turn:
            try:
                self._caller_inside = threading.get_ident()
                error = self._attempt(_add, tensors, timeout)
            finally:
                self._caller_inside = None
        if error is None:
            return None
        failed = PendingSum(tensors, timeout, takes_fast_path=True)
        failed.error = error
        self._end(failed)
        return failed

    def submit(self, pending: PendingSum) -> PendingSum:
        if self._caller_inside == threading.get_ident():
            raise RuntimeError(
                "a signal handler can't all-reduce while it interrupts an all-reduce"
            )
        while len(self._threads) < _THREADS:
            (thread := daemon_thread("all-reduce", self._serve)).start()
            self._threads.append(thread)
        self._pending.append(pending)
        self._wake_ups.put(True)
        return pending

    def interrupt(self) -> None:
        if reducer := self._reducer:
            reducer.interrupt()

    def close(self) -> None:
        """Leaves the group once what has been issued is done, without waiting for that."""
        self._closing = True
        for _ in self._threads:
            self._wake_ups.put(False)
        self._leave_if_done()

    def join(self) -> None:
        """After `close`. Each sum ends when its peers arrive or leave, or at its timeout."""
        for thread in self._threads:
            thread.join()

    def _leave_if_done(self) -> None:
        if self._closing and not self._pending and (reducer := self._reducer):
            reducer.close()
            self._reducer = None  # It holds gloo's connections open.

    def _serve(self) -> None:
        while self._wake_ups.get():
            self._run_oldest()

    def _run_oldest(self) -> None:
        with self._turn:
            pending = self._pending[0]
            if pending.takes_fast_path:
                pending.error = self._attempt(_add, pending.tensors, pending.timeout)
            else:  # The backend has it, and reports what goes wrong.
                self._attempt(_decline, pending.tensors, pending.timeout)
            self._pending.popleft()
            self._leave_if_done()
        self._end(pending)

    def _end(self, pending: PendingSum) -> None:
        if pending.error:
            self._failed(pending)
        pending.end()

    def _attempt(
        self, action: Callable[[Reducer, list[Tensor]], None], tensors: list[Tensor], timeout: float
    ) -> BaseException | None:
        if (reducer := self._reducer) is None:
            return PeerLost("The process group has been destroyed")
        try:
            reducer.set_timeout(timeout)
            action(reducer, tensors)
        except BaseException as error:
            if not isinstance(error, Diagnosis):  # After a mismatch the ranks are still in step.
                reducer.give_up(error)
            return without_frames(error)
        return None


def _add(reducer: Reducer, tensors: list[Tensor]) -> None:
    # Like gloo's, the sum must not count as a change that autograd would complain of.
    plain = [(each if type(each) is Tensor else each.as_subclass(Tensor)).data for each in tensors]
    if len(plain) == 1:
        reducer.reduce(plain[0])
        return
    with torch.inference_mode():
        total = reducer.reduce(torch.cat([each.reshape(-1) for each in plain]))
        for each, part in zip(plain, total.split([each.numel() for each in plain]), strict=True):
            each.copy_(part.view(each.shape))


def _decline(reducer: Reducer, tensors: list[Tensor]) -> None:
    reducer.decline(sum(each.numel() for each in tensors), tensors[0].dtype)
