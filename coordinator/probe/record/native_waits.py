"""Waits on operations that native code issued, whose handles Python never sees.

Functional collectives, and so DTensor, wait on a tensor. DDP waits inside a few functions, and at
the end of the backward pass.
"""

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor

from ...diagnosis.operations import UNKNOWN_WAIT
from ...oplog.layout import encode_detail
from ...oplog.writer import Entry, LogWriter, without_wait
from .. import torch_private
from ..patches import Function, wrap

_MOST_TENSORS = 1024
_UNKNOWN = encode_detail(UNKNOWN_WAIT)


class _Scope:
    """Native code that does not go on before everything which it has issued is complete."""

    def __init__(self, log: LogWriter) -> None:
        self._log = log
        self.entries: list[Entry] = []
        self._wait: Entry | None = None

    def wait_on(self, entry: Entry) -> None:
        if self._wait:
            self._log.leave(self._wait)
        self._wait = self._log.wait(entry)

    def succeed(self) -> None:
        wait, self._wait = self._wait, None
        for entry in self.entries:
            self._log.end(without_wait(entry))
        if wait:
            self._log.leave(wait)

    def fail(self) -> None:
        wait, self._wait = self._wait, None
        if wait:
            self._log.fail(wait)


class _Backward(_Scope):
    """DDP waits in a callback that it gives the autograd engine after its last all-reduce.

    This one is queued before that and again after it. The engine drops it if DDP's wait raises.
    """

    def __call__(self) -> None:
        self.entries = list(filter(self._log.is_pending, self.entries))
        if self.entries:
            self.wait_on(self.entries[-1])
            torch_private.after_backward(self.succeed)

    def __del__(self) -> None:
        self.fail()


class _Inside(threading.local):
    scope: _Scope | None = None


class NativeWaits:
    def __init__(self, log: LogWriter) -> None:
        self._log, self._inside = log, _Inside()
        #: By the storage of each result, as torch itself files them.
        self._by_storage: dict[int, Entry] = {}
        self._has_dropped = self._uses_ddp = False
        #: The autograd engine's number for a backward pass, and what has been issued in that one.
        self._backward: tuple[int, list[Entry]] = -1, []

    def install(self, undo: contextlib.ExitStack) -> None:
        def preparing(prepare: Function) -> Function:
            def prepare_for_backward(*args: Any, **kwargs: Any) -> Any:
                self._uses_ddp = True
                return prepare(*args, **kwargs)

            return prepare_for_backward

        wrap("torch.distributed._broadcast_coalesced", self._scoped, undo)
        wrap("torch.distributed._verify_params_across_processes", self._scoped, undo)
        wrap("torch.distributed.Reducer._rebuild_buckets", self._scoped, undo)
        wrap("torch.distributed.Reducer._delay_all_reduce", self._scoped, undo)
        wrap("torch.distributed.Reducer.prepare_for_backward", preparing, undo)

    def issued(self, entry: Entry, results: Tensor | list[Any], op: str) -> None:
        if scope := self._inside.scope:
            scope.entries.append(entry)
            scope.wait_on(entry)
            return
        for result in results if isinstance(results, list) else (results,):
            if isinstance(result, Tensor) and result.layout is torch.strided:
                self._by_storage[torch_private.storage_id(result)] = entry
        if len(self._by_storage) > _MOST_TENSORS:  # Not every result is waited on.
            self._by_storage = dict(list(self._by_storage.items())[-_MOST_TENSORS // 2 :])
            self._has_dropped = True
        if op == "all_reduce":
            self.in_backward(entry)

    def in_backward(self, entry: Entry) -> None:
        """DDP may wait for it: it is its own all-reduce, or a hook has taken its future."""
        if self._uses_ddp and (number := torch_private.backward_number()) >= 0:
            if self._backward[0] != number:
                backward = _Backward(self._log)
                self._backward = number, backward.entries
                torch_private.after_backward(backward)
            self._backward[1].append(entry)

    def take_entry(self, tensor: Tensor) -> Entry | None:
        """The operation whose result `tensor` is, if that is known and has not been waited for."""
        plain = tensor.layout is torch.strided and not tensor.is_meta
        return self._by_storage.pop(torch_private.storage_id(tensor), None) if plain else None

    def waiting_for(self, entry: Entry | None) -> contextlib.AbstractContextManager[None]:
        """Without an entry it may be for one that was dropped, and the rank must not seem busy."""
        if entry:
            return self._log.waiting(self._log.wait(entry))
        if self._has_dropped:
            return self._log.waiting(self._log.wait_in(_UNKNOWN))
        return contextlib.nullcontext()

    def _scoped(self, function: Function) -> Function:
        inside = self._inside

        def run(*args: Any, **kwargs: Any) -> Any:
            outer, scope = inside.scope, _Scope(self._log)
            inside.scope = scope
            try:
                result = function(*args, **kwargs)
                scope.succeed()
                return result
            finally:
                scope.fail()
                inside.scope = outer

        return run
