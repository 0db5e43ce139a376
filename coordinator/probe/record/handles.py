"""Ties the handles that Python code is given to their operations, and records waits on them."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch.distributed as dist

from ...diagnosis.operations import UNKNOWN_WAIT
from ...oplog.layout import encode_detail
from ...oplog.writer import Entry, LogWriter, without_wait
from ..patches import Function, wrap
from .stores import limit_among

#: `ProcessGroup`'s methods that give a handle, under every name that they have had.
METHODS = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), "all_reduce"),
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "barrier")},
    **dict.fromkeys(("allgather", "allgather_coalesced"), "all_gather"),
    **dict.fromkeys(
        (
            *("_allgather_base", "allgather_into_tensor_coalesced"),
            *("all_gather_single", "all_gather_single_coalesced"),
        ),
        "all_gather_into_tensor",
    ),
    **dict.fromkeys(("gather_single", "gather_into_tensor"), "gather_into_tensor"),
    "reduce_scatter": "reduce_scatter",
    **dict.fromkeys(
        (
            *("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
            *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
        ),
        "reduce_scatter_tensor",
    ),
    "alltoall": "all_to_all",
    **dict.fromkeys(("alltoall_base", "all_to_all_single"), "all_to_all_single"),
    **{"send": "send", "recv": "recv", "recv_anysource": "recv"},
}
_UNKNOWN = encode_detail(UNKNOWN_WAIT)


class _Current(threading.local):
    #: While the thread is in a method of `ProcessGroup`: its last argument, and the entry that its
    #: kernel has made.
    method: list[Any] | None = None
    #: The operations since `_start_coalescing`, which share one handle.
    batch: list[Entry] | None = None
    #: The group in whose Python method the thread is. That method has recorded the operation.
    backend: object = None


class Handles:
    def __init__(self, log: LogWriter, on_future: Callable[[Entry], None]) -> None:
        self._log, self._on_future = log, on_future
        self.current = _Current()
        #: A `WeakKeyDictionary` would do, but runs three Python functions for each operation.
        self._entries: dict[ref[Any], tuple[Entry, ...]] = {}
        self._forget = self._entries.pop

    def install(self, undo: contextlib.ExitStack) -> None:
        for name in METHODS:
            wrap(f"torch.distributed.ProcessGroup.{name}", self._issuing, undo)
        wrap("torch.distributed.ProcessGroup._start_coalescing", self._starting_a_batch, undo)
        wrap("torch.distributed.ProcessGroup._end_coalescing", self._ending_a_batch, undo)
        wrap("torch.distributed.Work.wait", self.waiting, undo)
        wrap("torch.distributed.Work.get_future", self._giving_a_future, undo)
        wrap("torch._C.Future.wait", self._waiting_on_a_future, undo)

    def give(self, handle: Any, entry: Entry) -> None:
        """`handle` is None where the backend has put the operation on the caller's own stream."""
        if (batch := self.current.batch) is not None:
            batch.append(entry)
        elif handle is None:
            self._log.end(without_wait(entry))
        if handle is not None:
            self._entries[ref(handle, self._forget)] = (entry,)

    def completed(self) -> set[int]:
        """The numbers of the operations that a handle which is still held says have run."""
        held = filter(None, (each() for each in list(self._entries)))
        done = (each for each in held if isinstance(each, dist.Work) and each.is_completed())
        return {entry[0] for handle in done for entry in self._entries[ref(handle)]}

    def _issuing(self, method: Function) -> Function:
        current, give = self.current, self.give

        def issue(*args: Any, **kwargs: Any) -> Any:
            current.method = call = [args[-1], None]
            try:
                handle = method(*args, **kwargs)
            finally:
                current.method = None
            if entry := call[1]:
                give(handle, entry)
            return handle

        return issue

    def _starting_a_batch(self, start: Function) -> Function:
        def start_batch(*args: Any, **kwargs: Any) -> None:
            start(*args, **kwargs)
            self.current.batch = []

        return start_batch

    def _ending_a_batch(self, end: Function) -> Function:
        def end_batch(*args: Any, **kwargs: Any) -> Any:
            batch, self.current.batch = self.current.batch or [], None
            if (handle := end(*args, **kwargs)) is not None:
                self._entries[ref(handle, self._forget)] = tuple(batch)
            for entry in batch if handle is None else ():
                self._log.end(without_wait(entry))
            return handle

        return end_batch

    def waiting(self, wait: Function) -> Function:
        log, known = self._log, self._entries.get

        def wait_for_handle(handle: Any, /, *args: Any, **kwargs: Any) -> Any:
            limit = limit_among(args, kwargs) if args or kwargs else 0.0
            entries = known(ref(handle))
            entry = log.wait(entries[-1], limit) if entries else log.wait_in(_UNKNOWN, limit)
            try:
                result = wait(handle, *args, **kwargs)
            except BaseException:
                log.fail(entry)
                raise
            if limit and result is False:
                log.leave(entry)
                return result
            log.end(entry)
            for earlier in entries[:-1] if entries else ():
                log.end(without_wait(earlier))
            return result

        return wait_for_handle

    def _giving_a_future(self, get_future: Function) -> Function:
        def give_future(handle: Any) -> Any:
            future = get_future(handle)
            if entries := self._entries.get(ref(handle)):
                self._entries[ref(future, self._forget)] = entries
                self._on_future(entries[-1])
            return future

        return give_future

    def _waiting_on_a_future(self, wait: Function) -> Function:
        recorded = self.waiting(wait)

        def wait_for_future(future: Any) -> Any:
            """Any other future may have nothing to do with other ranks."""
            return recorded(future) if ref(future) in self._entries else wait(future)

        return wait_for_future
