"""Takes all-reduces out of torch's dispatcher, where those of DDP and DTensor pass too.

Whether one takes the fast path depends on nothing that ranks may differ in: not on `async_op`, the
memory layout or the type of tensor. One that goes to the backend still has its turn in the queue,
so that ranks which disagree get an error and not a hang.
"""

import atexit
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...allreduce.reducer import SUMMED
from ...model.errors import PeerLost
from ...oplog.writer import LogWriter
from ...probe import patches, torch_private
from ...probe.patches import Function
from .groups import Introduction, ReroutedGroups
from .queue import PendingSum, finished_work, without_frames

_SUM = dist.ReduceOp.SUM.value


class _Issued(threading.local):
    #: While the thread is in a method of `ProcessGroup`: what the kernel has queued for it.
    sums: list[PendingSum] | None = None


class Rerouter:
    def __init__(self, own: Introduction, log: LogWriter, notice: Callable[[str], None]) -> None:
        self._log, self._issued = log, _Issued()
        #: Those whose error nobody has been given yet.
        self._failures: set[PendingSum] = set()
        #: By handle: the sum that its wait covers, and whether it is that sum's own handle.
        self._sums: weakref.WeakKeyDictionary[Any, tuple[PendingSum, bool]]
        self._sums = weakref.WeakKeyDictionary()
        self.groups = ReroutedGroups(own, notice, self._failures.add)

    def install(self, undo: contextlib.ExitStack) -> None:
        """Before the recorder, which then sees these all-reduces as it sees the backend's."""
        self.groups.install(undo)
        atexit.register(self.groups.finish)
        undo.callback(atexit.unregister, self.groups.finish)
        for name in ("allreduce", "allreduce_coalesced"):
            operator = patches.operators()[f"c10d::{name}_"]
            patches.intercept(operator, self._kernel(operator), undo)
            patches.wrap(f"torch.distributed.ProcessGroup.{name}", self._issuing, undo)
        for operator in patches.functional_waits():
            patches.intercept(operator, self._waiting_for_tensors(operator), undo)
        patches.wrap("torch.distributed.ProcessGroup.barrier", self._following_earlier_sums, undo)
        patches.wrap("torch.distributed.Work.wait", self._waiting, undo)

    def _kernel(self, operator: Any) -> Function:
        at = {argument.name: i for i, argument in enumerate(operator._schema.arguments)}
        async_at, timeout_at = at["async_op"], at["timeout"]
        coalesced = len(operator._schema.returns) == 1
        redispatch, below = patches.redispatcher(operator)
        routes, count = self.groups.routes, self._log.count_all_reduce
        unbox = dist.ProcessGroup.unbox

        def kernel(keys: Any, *args: Any) -> Any:
            tensors, group, op = args[:3]
            if not tensors or torch_private.is_fake(first := tensors[0]):
                return redispatch(keys & below, *args)
            if not first.is_cpu or (route := routes.get(unbox(group))) is None:
                count(False)
                return redispatch(keys & below, *args)
            # The dispatcher leaves out defaults: no timeout of its own, and asynchronous.
            timeout = args[timeout_at] / 1000 if len(args) > timeout_at else 0
            timeout = timeout if timeout > 0 else torch_private.timeout_in(route.options)
            fast = op.op() == _SUM and first.dtype in SUMMED and _are_dense(tensors, coalesced)
            count(fast)
            if not fast:
                result = redispatch(keys & below, *args)
                route.sums.submit(PendingSum(tensors, timeout, takes_fast_path=False))
                return result
            if len(args) > async_at and not args[async_at]:
                pending = route.sums.run(tensors, timeout)
            else:
                pending = route.sums.submit(PendingSum(tensors, timeout, takes_fast_path=True))
            if pending and self._issued.sums is not None:
                self._issued.sums.append(pending)
            work = pending.work if pending else finished_work(tensors)
            return work if coalesced else (tensors, work)

        return kernel

    def _issuing(self, method: Function) -> Function:
        issued = self._issued

        def issue(*args: Any, **kwargs: Any) -> Any:
            sums: list[PendingSum] = []
            outer, issued.sums = issued.sums, sums
            try:
                handle = method(*args, **kwargs)
            finally:
                issued.sums = outer
            if sums:
                self._sums[handle] = sums[-1], True
            return handle

        return issue

    def _following_earlier_sums(self, barrier: Function) -> Function:
        """gloo's barrier ends after everything that was issued before it."""

        def issue_barrier(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            route = self.groups.routes.get(group)
            earlier = route and route.sums.newest
            handle = barrier(group, *args, **kwargs)
            if earlier and handle is not None:
                self._sums[handle] = earlier, False
            return handle

        return issue_barrier

    def _waiting(self, wait: Function) -> Function:
        """torch's handle for a future takes no timeout, and drops the future's error."""
        known = self._sums

        def wait_for_handle(handle: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not known or (found := known.get(handle)) is None:
                return wait(handle, *args, **kwargs)
            pending, is_own = found
            limits = (each for each in (*args, *kwargs.values()) if isinstance(each, timedelta))
            self._wait_for_sum(pending, next(limits, timedelta()).total_seconds())
            return wait(handle) if is_own else wait(handle, *args, **kwargs)

        return wait_for_handle

    def _waiting_for_tensors(self, operator: Any) -> Function:
        """These wait on the handles in native code, which drops a failed sum's error."""
        redispatch, below = patches.redispatcher(operator)

        def wait_for_tensors(keys: Any, awaited: Tensor | list[Tensor]) -> Any:
            result = redispatch(keys & below, awaited)
            for failed in self._failures.copy() if self._failures else ():
                tensors = awaited if isinstance(awaited, list) else [awaited]
                pairs = itertools.product(failed.tensors, tensors)
                if any(itertools.starmap(torch_private.shares_storage, pairs)):
                    self._wait_for_sum(failed, 0)
            return result

        return wait_for_tensors

    def _wait_for_sum(self, pending: PendingSum, limit: float) -> None:
        """A limit of 0 is none."""
        if not pending.ended.wait(min(limit, threading.TIMEOUT_MAX) if limit > 0 else None):
            raise PeerLost(f"Operation timed out! The all-reduce has not ended in {limit:g} s")
        if pending.error:
            self._failures.discard(pending)
            raise without_frames(pending.error)


def _are_dense(tensors: list[Tensor], coalesced: bool) -> bool:
    first = tensors[0]
    if len(tensors) == 1:
        return first.layout is torch.strided and not first.is_nested
    return coalesced and all(
        each.is_cpu and each.dtype is first.dtype and _are_dense([each], False) for each in tensors
    )
