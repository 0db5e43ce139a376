"""Puts vLLM's own collectives, which torch never sees, into the operation log.

Each hook lies inside an operator, where `torch.compile` does not look and compiled code still
passes. So the compiled graphs, and their cache, are the same as under any other executor.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.distributed import parallel_state

from ...probe import patches
from ...probe.patches import Function
from ...rank.context import RankContext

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
#: The hooks last as long as the process.
_installed = contextlib.ExitStack()


class _VllmGroup(NamedTuple):
    #: Such as "tp".
    kind: str
    ranks: tuple[int, ...]


def vllm_groups() -> Iterator[Any]:
    return filter(None, (reference() for reference in list(parallel_state._groups.values())))


def record(ctx: RankContext) -> None:
    shared: dict[int, _VllmGroup] = {}
    for group in vllm_groups():
        # With data parallelism, torch's ranks run on through the other engines' groups.
        ranks = tuple(rank - group.rank + ctx.rank for rank in group.ranks)
        communicator = group.device_communicator
        if communicator is None or not all(0 <= rank < ctx.world_size for rank in ranks):
            continue
        members = _VllmGroup(group.unique_name.partition(":")[0], ranks)
        if group.use_custom_op_call:
            _wrap_methods(ctx, communicator, members)
        elif group.use_cpu_custom_send_recv:
            shared[communicator.dist_module.handle] = members
    for name, op in _OPERATORS.items() if shared else ():
        operator = getattr(torch.ops._C, name).default
        patches.intercept(operator, _kernel(ctx, operator, op, shared), _installed)


def torch_groups(worker: Any) -> list[Any]:
    """The groups of torch's that carry a step's own data, and so no other thread's."""
    tensor, pipeline = parallel_state.get_tp_group(), parallel_state.get_pp_group()
    groups = [pipeline.device_group]
    if not (tensor.use_custom_op_call or tensor.use_cpu_custom_send_recv):
        groups.append(tensor.device_group)
    sampled = getattr(getattr(worker, "model_runner", None), "pp_handler", None)
    groups.append(getattr(sampled, "broadcast_group", None))
    return [group for group in groups if hasattr(group, "group_name")]


def _wrap_methods(ctx: RankContext, communicator: Any, members: _VllmGroup) -> None:
    """Compiled code reaches these through `torch.ops.vllm`."""

    def recorded(name: str, method: Function) -> Function:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return method(*args, **kwargs)
            with ctx.collective(name, members.ranks):
                return method(*args, **kwargs)

        return call

    for op in _METHODS:
        setattr(communicator, op, recorded(f"{members.kind}.{op}", getattr(communicator, op)))


def _kernel(ctx: RankContext, operator: Any, op: str, shared: dict[int, _VllmGroup]) -> Function:
    redispatch, below = patches.redispatcher(operator)

    def kernel(keys: Any, handle: int, *args: Any) -> Any:
        if handle not in shared or getattr(args[0], "is_meta", False):  # As when it is traced.
            return redispatch(keys & below, handle, *args)
        kind, ranks = shared[handle]
        name = f"{kind}.{op}"
        if op in ("send", "recv"):  # The two ends of a transfer enter one block.
            ranks = (ctx.rank, ranks[args[-1]])[:: 1 if op == "send" else -1]
            name = f"{kind}.transfer {ranks[0]}>{ranks[1]}"
        with ctx.collective(name, ranks):
            return redispatch(keys & below, handle, *args)

    return kernel
