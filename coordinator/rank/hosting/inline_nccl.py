"""Makes a NCCL operation that a hosted rank's owner issues inline raise if the group fails.

NCCL returns once an operation is queued, and an abort only stops its kernel. The owner outlives
the group, and would go on with a tensor that holds no result. So wherever the owner's stream begins
to depend on an operation, its thread waits for the GPU too, as it would for gloo.

This has never run on a GPU.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ...model.errors import PeerLost
from ...probe import patches, torch_private
from ...probe.patches import Function
from ...system import log

#: A wait spins at first, and then naps for a share of the time that it has taken so far.
_SPIN, _NAP_SHARE, _LONGEST_NAP = 0.0005, 0.05, 0.01


class InlineNccl:
    """Every thread but the rank's own counts as the owner's. The abort throws into that one."""

    def __init__(self, rank_thread: threading.Thread, gpu: torch.device, timeout: float) -> None:
        self._rank_thread, self._gpu, self._timeout = rank_thread, gpu, timeout
        self._groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
        #: The handles of the owner's operations that have not been seen to end.
        self._unfinished: set[dist.Work] = set()
        self._in_a_graph = self._aborted = False

    def install(self, undo: contextlib.ExitStack) -> None:
        waits = patches.functional_waits()
        for operator in patches.operators().values():
            if operator in waits:
                patches.intercept(operator, self._waiting_for_tensors(operator), undo)
            elif operator._schema.returns:  # Otherwise it gives no handle.
                patches.intercept(operator, self._issuing(operator), undo)
        patches.wrap("torch.distributed.ProcessGroup._end_coalescing", self._ending_a_batch, undo)
        patches.wrap("torch.distributed.Work.wait", self._waiting, undo)
        patches.wrap("torch._C.Future.wait", self._waiting, undo)
        patches.wrap("torch.cuda.CUDAGraph.replay", self._replaying, undo)

    def guard(self, groups: Iterable[dist.ProcessGroup]) -> None:
        self._groups.update(groups)

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """Around NCCL's abort, so that no kernel that it stops is taken for finished."""
        self._aborted = True
        yield
        # The owner may wait for a handle after our hooks are gone. Once asked, it finds its
        # communicator aborted, and from then on its own `wait` raises.
        for handle in self._unfinished.copy():
            with log.ignoring("fail a NCCL handle", RuntimeError):
                handle.is_completed()

    # The hooks

    def _issuing(self, operator: Any) -> Function:
        names = [argument.name for argument in operator._schema.arguments]
        group_at = names.index("process_group")
        async_at = names.index("async_op") if "async_op" in names else len(names)
        redispatch, below = patches.redispatcher(operator)

        def issue(keys: Any, *args: Any) -> Any:
            result = redispatch(keys & below, *args)
            if self._is_inline() and dist.ProcessGroup.unbox(args[group_at]) in self._groups:
                handle = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
                # The dispatcher leaves out a default, which is to be asynchronous.
                self._issued(handle, blocks=len(args) > async_at and not args[async_at])
            return result

        return issue

    def _ending_a_batch(self, end: Function) -> Function:
        def end_batch(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            handle = end(group, *args, **kwargs)
            if self._is_inline() and group in self._groups:
                self._issued(handle, blocks=handle is None)
            return handle

        return end_batch

    def _waiting(self, wait: Function) -> Function:
        def wait_and_confirm(*args: Any, **kwargs: Any) -> Any:
            result = wait(*args, **kwargs)
            self._after_a_wait()
            return result

        return wait_and_confirm

    def _waiting_for_tensors(self, operator: Any) -> Function:
        redispatch, below = patches.redispatcher(operator)
        return self._waiting(lambda keys, awaited: redispatch(keys & below, awaited))

    def _replaying(self, replay: Function) -> Function:
        def replay_and_confirm(*args: Any, **kwargs: Any) -> Any:
            result = replay(*args, **kwargs)
            if self._in_a_graph and self._is_inline() and not _is_capturing():
                self._wait_for_gpu()
            return result

        return replay_and_confirm

    # What they do

    def _is_inline(self) -> bool:
        return threading.get_ident() != self._rank_thread.ident

    def _issued(self, handle: dist.Work | None, *, blocks: bool) -> None:
        """There is no handle inside a batch, or for an operation on the caller's own stream."""
        if _is_capturing():
            self._in_a_graph = True
            return
        if handle is not None:
            self._unfinished.add(handle)
        if blocks:
            self._wait_for_gpu()
            return
        self._forget_finished()
        if torch_private.backward_number() >= 0:
            # DDP waits natively, in a callback that it has yet to queue. Ours must come after it.
            torch_private.after_backward(lambda: torch_private.after_backward(self._after_a_wait))

    def _after_a_wait(self) -> None:
        if self._unfinished and self._is_inline() and not _is_capturing():
            self._wait_for_gpu()

    def _wait_for_gpu(self) -> None:
        """Polls, since no watchdog limits a hosted rank's operations, and so that Ctrl-C works."""
        stream, began = torch.cuda.current_stream(self._gpu), time.monotonic()
        while not (self._aborted or stream.query()):
            waited = time.monotonic() - began
            if waited > self._timeout:
                raise PeerLost(f"Timed out after {self._timeout:g} s waiting for peers in NCCL")
            if waited > _SPIN:
                time.sleep(min(waited * _NAP_SHARE, _LONGEST_NAP))
        self._forget_finished()

    def _forget_finished(self) -> None:
        """Raises after an abort. That is checked last, since the abort too ends an operation."""
        finished = [handle for handle in self._unfinished.copy() if handle.is_completed()]
        if self._aborted:
            raise PeerLost("The group has failed, so this NCCL operation has no result")
        self._unfinished.difference_update(finished)


def _is_capturing() -> bool:
    """What a CUDA graph captures runs only at its replays."""
    return torch.cuda.is_current_stream_capturing()
