"""Which of vLLM's groups a rank records, and which of them carry a step's data."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.distributed import parallel_state

from ...probe.engines.vllm import VllmCollectives
from ...rank.context import RankContext

#: The hooks last as long as the process.
_installed = contextlib.ExitStack()


def vllm_groups() -> Iterator[Any]:
    return filter(None, (reference() for reference in list(parallel_state._groups.values())))


def record(ctx: RankContext) -> None:
    collectives = VllmCollectives(ctx.rank, ctx.world_size, _installed)
    for group in vllm_groups():
        collectives.record(group, ctx.collective)


def torch_groups(worker: Any) -> list[Any]:
    """The groups of torch's that carry a step's own data, and so no other thread's."""
    tensor, pipeline = parallel_state.get_tp_group(), parallel_state.get_pp_group()
    groups = [pipeline.device_group]
    if not (tensor.use_custom_op_call or tensor.use_cpu_custom_send_recv):
        groups.append(tensor.device_group)
    sampled = getattr(getattr(worker, "model_runner", None), "pp_handler", None)
    groups.append(getattr(sampled, "broadcast_group", None))
    return [group for group in groups if hasattr(group, "group_name")]
