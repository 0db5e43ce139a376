"""Backends that are written in Python. Their methods replace those that reach the dispatcher."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...diagnosis.operations import ANY, FROM_ROOT, RECV, SEND, TO_ROOT, family
from ...oplog.writer import LogWriter
from ..patches import Function, replace
from ..torch_private import stream_of
from .groups import RecordedGroup
from .handles import METHODS, Handles
from .tensors import NO_REDUCTION, describe

_EVEN = ("all_reduce", "broadcast", "reduce")


def _reduction(op: str, arguments: list[Any]) -> int:
    """A backend may be given options, a bare `ReduceOp`, or neither."""
    if "reduce" not in op:
        return NO_REDUCTION
    given = (getattr(each, "reduceOp", each) for each in arguments)
    kinds = (getattr(each, "op", each) for each in given)
    return int(next((each.value for each in kinds if type(each) is dist.ReduceOp.RedOpType), 0))


class PythonBackends:
    def __init__(
        self, log: LogWriter, groups: Callable[[Any], RecordedGroup], handles: Handles
    ) -> None:
        self._log, self._groups, self._handles = log, groups, handles
        #: Grows as backends appear. Closing it takes the wrappers off their classes.
        self.patches = contextlib.ExitStack()
        self._seen: set[type] = set()

    def adopt(self, group: Any) -> None:
        for kind in self._new_classes(group, dist.ProcessGroup):
            for name, op in METHODS.items():
                replace(kind, name, partial(self._issuing, name, op), self.patches)

    def _new_classes(self, instance: object, base: type) -> list[type]:
        classes = (kind for kind in type(instance).__mro__ if issubclass(kind, base))
        new = [kind for kind in classes if kind is not base and kind not in self._seen]
        self._seen.update(new)
        return new

    def _issuing(self, name: str, op: str, method: Function) -> Function:
        log, inside = self._log, self._handles.current

        def issue(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            if inside.backend is group:  # One of its methods is written in terms of another.
                return method(group, *args, **kwargs)
            given = [*args, *kwargs.values()]
            data = (given[0] if isinstance(given[0], list) else given[:1]) if given else []
            tensors = [each for each in data if isinstance(each, Tensor)]
            on_cpu = not tensors or tensors[0].is_cpu
            recorded = self._groups(group)
            counter = recorded.collectives[on_cpu]
            if op in (SEND, RECV):
                peer = ANY if name == "recv_anysource" else given[1]
                tag = given[-1] if len(given) > 2 or peer == ANY else 0
                counter = recorded.transfers(on_cpu, op, peer, tag)
            rooted = family(op) in FROM_ROOT | TO_ROOT
            root = getattr(given[-1], "rootRank", ANY) if rooted else ANY
            queue = 0 if on_cpu else stream_of(tensors[0].device)
            detail = describe(op, root, tensors, op in _EVEN, _reduction(op, given))
            entry = log.begin(counter, detail, queue, recorded.limits[on_cpu])
            outer, inside.backend = inside.backend, group
            try:
                handle = method(group, *args, **kwargs)
            except BaseException:
                log.fail(entry)
                raise
            finally:
                inside.backend = outer
            log.accept(entry)
            log.leave(entry)
            for kind in self._new_classes(handle, dist.Work):
                replace(kind, "wait", self._handles.waiting, self.patches)
            self._handles.give(handle, entry)
            return handle

        return issue
