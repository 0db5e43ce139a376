"""Puts vLLM's own collectives, which torch never sees, into the operation log.

Each hook lies inside an operator, where `torch.compile` does not look and compiled code still
passes. So the compiled graphs, and their cache, are the same as without the hooks.
"""

import contextlib
import threading
from typing import Any, NamedTuple

import torch

from .. import patches
from ..patches import Function
from .blocks import Blocks, record_method

#: Of a device communicator. The others go through torch, or some ranks may leave them early.
_METHODS = ("all_reduce", "all_gather", "reduce_scatter")
#: vLLM's shared-memory operators on CPU. Each takes its group's handle first.
_OPERATORS = {
    "shm_allreduce": "all_reduce",
    "shm_all_gather": "all_gather",
    "shm_gather": "gather",
    "shm_send_tensor_list": "send",
    "shm_recv_tensor_list": "recv",
}


class _VllmGroup(NamedTuple):
    #: Such as "tp".
    kind: str
    ranks: tuple[int, ...]
    blocks: Blocks


class VllmCollectives:
    def __init__(self, rank: int, world_size: int, undo: contextlib.ExitStack) -> None:
        self._rank, self._world_size, self._undo = rank, world_size, undo
        #: By their handles, the groups that meet in shared memory.
        self._shared: dict[int, _VllmGroup] = {}

    def record(self, group: Any, blocks: Blocks) -> None:
        """Takes one of vLLM's `GroupCoordinator`s."""
        # With data parallelism, torch's ranks may run on through the other engines' groups.
        ranks = tuple(rank - group.rank + self._rank for rank in group.ranks)
        communicator, kind = group.device_communicator, group.unique_name.partition(":")[0]
        if communicator is None or not all(0 <= rank < self._world_size for rank in ranks):
            return
        if group.use_custom_op_call:  # Compiled code reaches these through `torch.ops.vllm`.
            for op in _METHODS:
                record_method(communicator, op, blocks, f"{kind}.{op}", ranks, threading.local())
        elif group.use_cpu_custom_send_recv:
            handle = communicator.dist_module.handle
            for name, op in () if self._shared else _OPERATORS.items():
                operator = getattr(torch.ops._C, name).default
                patches.intercept(operator, self._kernel(operator, op), self._undo)
            self._shared[handle] = _VllmGroup(kind, ranks, blocks)

    def _kernel(self, operator: Any, op: str) -> Function:
        redispatch, below = patches.redispatcher(operator)
        shared, own = self._shared, self._rank

        def kernel(keys: Any, handle: int, *args: Any) -> Any:
            if handle not in shared or getattr(args[0], "is_meta", False):  # As when it is traced.
                return redispatch(keys & below, handle, *args)
            kind, ranks, blocks = shared[handle]
            name = f"{kind}.{op}"
            if op in ("send", "recv"):  # The two ends of a transfer enter one block.
                ranks = (own, ranks[args[-1]])[:: 1 if op == "send" else -1]
                name = f"{kind}.transfer {ranks[0]}>{ranks[1]}"
            with blocks(name, ranks):
                return redispatch(keys & below, handle, *args)

        return kernel
