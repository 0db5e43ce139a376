"""Sees each of torch.distributed's operations where all pass, whoever calls: in the dispatcher.

A kernel at the `BackendSelect` key runs after autograd, tensor subclasses and dispatch modes have
had their turn, and just before the backend.
"""

import contextlib
import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import AllreduceOptions, ProcessGroup

from ...diagnosis.operations import ANY, COLLECTIVE, RECV, SEND
from ...oplog.layout import encode_detail
from ...oplog.writer import Entry, LogWriter
from .. import patches, torch_private
from ..patches import Function
from ..torch_private import is_fake
from .cuda_graphs import GraphCounter
from .estimates import Estimates
from .groups import RecordedGroups
from .handles import Handles
from .native_waits import NativeWaits
from .stores import own_limit
from .tensors import NO_REDUCTION, describe, describe_one

_OPTIONS: Any = AllreduceOptions


class _Even(enum.IntEnum):
    """Where all members' tensors must be equally large."""

    NOWHERE = 0
    ON_CPU = 1
    ALWAYS = 2
    WITHOUT_SPLITS = 3


class _Meaning(NamedTuple):
    """How the log describes an operator."""

    #: As users call it.
    op: str
    #: The position of the tensors to describe. The results are always first.
    data: int = 0
    even: _Even = _Even.ALWAYS
    role: str = COLLECTIVE


_MEANINGS = {
    "allreduce_": _Meaning("all_reduce"),
    "allreduce_coalesced_": _Meaning("all_reduce_coalesced"),
    "broadcast_": _Meaning("broadcast"),
    "reduce_": _Meaning("reduce"),
    "allgather_": _Meaning("all_gather", 1, _Even.ON_CPU),
    "_allgather_base_": _Meaning("all_gather_into_tensor", 1),
    "allgather_coalesced_": _Meaning("all_gather_coalesced", 1),
    "allgather_into_tensor_coalesced_": _Meaning("all_gather_into_tensor", 1),
    "reduce_scatter_": _Meaning("reduce_scatter", 0, _Even.NOWHERE),
    "_reduce_scatter_base_": _Meaning("reduce_scatter_tensor"),
    "reduce_scatter_tensor_coalesced_": _Meaning("reduce_scatter_tensor"),
    "gather_": _Meaning("gather", 1, _Even.ON_CPU),
    "gather_into_tensor_": _Meaning("gather_into_tensor", 1),
    "scatter_": _Meaning("scatter", 0, _Even.ON_CPU),
    "alltoall_": _Meaning("all_to_all", 1, _Even.NOWHERE),
    "alltoall_base_": _Meaning("all_to_all_single", 1, _Even.WITHOUT_SPLITS),
    "barrier": _Meaning("barrier"),
    "monitored_barrier_": _Meaning("monitored_barrier"),
    "send": _Meaning("send", role=SEND),
    "recv_": _Meaning("recv", role=RECV),
    "recv_any_source_": _Meaning("recv", role=RECV),
}


class DispatchKernels:
    def __init__(
        self,
        log: LogWriter,
        groups: RecordedGroups,
        handles: Handles,
        native: NativeWaits,
        graphs: GraphCounter,
        on_unknown: Callable[[str], None],
    ) -> None:
        """`on_unknown` gets the name of an operator that we don't know, when it is first used."""
        self._log, self._groups, self._handles = log, groups, handles
        self._native, self._graphs, self._on_unknown = native, graphs, on_unknown
        self._estimates = Estimates()

    def install(self, undo: contextlib.ExitStack) -> None:
        patches.require_operators()
        self._estimates.install(undo)
        for name, operator in patches.operators().items():
            patches.intercept(operator, self._kernel_for(name, operator), undo)
        patches.on_replaced_kernel(self._replaced, undo)

    def _kernel_for(self, name: str, operator: Any) -> Function:
        if name == "_c10d_functional::wait_tensor":
            return self._waiting(operator)
        if name == "_c10d_functional::wait_tensors":
            return self._waiting_for_several(operator)
        known = _MEANINGS.get(name.removeprefix("c10d::"))
        return self._kernel(operator, known) if known else self._unknown(operator, name)

    def _replaced(self, operator: str) -> None:
        self._log.lose_all_counts(f"another tool has replaced our kernel for {operator}")

    def _waiting(self, operator: Any) -> Function:
        redispatch, below = patches.redispatcher(operator)
        native = self._native

        def wait_tensor(keys: Any, tensor: Tensor) -> Any:
            with native.waiting_for(native.take_entry(tensor)):
                return redispatch(keys & below, tensor)

        return wait_tensor

    def _waiting_for_several(self, operator: Any) -> Function:
        """Waits for one operation at a time, as torch does, so that the log shows for which."""
        redispatch, below = patches.redispatcher(operator)
        native = self._native

        def wait_tensors(keys: Any, tensors: list[Tensor]) -> Any:
            if not tensors:
                return redispatch(keys & below, tensors)
            results = []
            for entry, part in itertools.groupby(tensors, native.take_entry):
                with native.waiting_for(entry):
                    results += redispatch(keys & below, list(part))
            return results

        return wait_tensors

    def _unknown(self, operator: Any, name: str) -> Function:
        """For an operator of a newer torch. No member counts it, so their counts stay in line."""
        redispatch, below = patches.redispatcher(operator)
        log, detail, told = self._log, encode_detail(name.removeprefix("c10d::").strip("_")), False

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal told
            if not told:
                told = True
                self._on_unknown(name)
            with log.waiting(log.begin(log.uncounted, detail)):
                return redispatch(keys & below, *args, **kwargs)

        return kernel

    def _kernel(self, operator: Any, meaning: _Meaning) -> Function:
        """One flat function, since it runs for every operation."""
        redispatch, below = patches.redispatcher(operator)
        at = {argument.name: i for i, argument in enumerate(operator._schema.arguments)}
        group_at, root_at, tag_at = at["process_group"], at.get("root_rank"), at.get("tag")
        peer_at, timeout_at = at.get("dst") or at.get("src"), at.get("timeout", len(at))
        reduction_at = at.get("reduce_op")
        op, data_at, evenness, role = meaning
        monitored, splits = op == "monitored_barrier", evenness == _Even.WITHOUT_SPLITS
        on_cpu_only, uneven = evenness == _Even.ON_CPU, evenness == _Even.NOWHERE
        bare = encode_detail(op) if op.endswith("barrier") else b""
        log, groups, graphs, native = self._log, self._groups, self._graphs, self._native
        estimating, simulates = self._estimates.threads, self._estimates.simulates
        begin, accept, leave = log.begin, log.accept, log.leave
        current, unbox = self._handles.current, ProcessGroup.unbox

        def kernel(keys: Any, *args: Any) -> Any:
            data = args[data_at]
            tensors = data if type(data) is list else (data,)
            if not tensors or is_fake(first := tensors[0]):
                return redispatch(keys & below, *args)
            if (given := unbox(args[group_at])) is current.backend:
                return redispatch(keys & below, *args)
            on_cpu, group, method = first.is_cpu, groups[given], current.method
            if tag_at is None:
                counter = group.collectives[on_cpu]
            else:
                peer = ANY if peer_at is None else args[peer_at]
                counter = group.transfers(on_cpu, role, peer, args[tag_at])
            if not (detail := bare):
                root = ANY if root_at is None else args[root_at]
                even = not (
                    uneven
                    or (on_cpu_only and not on_cpu)
                    or (splits and (args[group_at + 1] or args[group_at + 2]))
                    or first.is_sparse
                )
                if reduction_at is None:
                    reduction = NO_REDUCTION
                elif method and type(options := method[0]) is _OPTIONS:
                    reduction = int(options.reduceOp.op)  # A third of what the boxed one costs.
                else:
                    reduction = args[reduction_at].op()
                if len(tensors) == 1:
                    detail = describe_one(op, root, first.shape, first.dtype, even, reduction)
                else:
                    detail = describe(op, root, tensors, even, reduction)
            if estimating and simulates(counter):
                return redispatch(keys & below, *args)
            if graphs.capturing and graphs.capture(counter, detail):
                return redispatch(keys & below, *args)
            queue = 0 if on_cpu else torch_private.stream_of(first.device)
            limit = group.limits[on_cpu]
            # The dispatcher leaves out a default.
            if len(args) > timeout_at and group.raises_timeouts[on_cpu]:
                limit = own_limit(args[timeout_at] / 1000) or limit
            entry: Entry = begin(counter, detail, queue, limit)
            try:
                result = redispatch(keys & below, *args)
            except BaseException:
                log.fail(entry, refused=not monitored)
                raise
            accept(entry)
            if monitored:  # It has no handle, and has done its waiting.
                log.end(entry)
                return result
            leave(entry)
            if method:
                method[1] = entry
            else:
                native.issued(entry, args[0], op)
            return result

        return kernel
