"""Puts SGLang's own collectives, which torch never sees, into the operation log."""

import threading
from typing import Any

from .blocks import Blocks, record_method

#: By collective, the methods of a `GroupCoordinator` that run it. Eager code calls the first.
#: Compiled code reaches the others through operators, inside which nothing is traced.
_METHODS = {
    "all_reduce": "all_reduce _all_reduce_in_place _all_reduce_out_place _flashinfer_allreduce",
    "all_reduce_rmsnorm": "fused_allreduce_rmsnorm fused_allreduce_rmsnorm_quant_per_group",
    "all_gather": "all_gather all_gather_into_tensor _all_gather_into_tensor",
    "all_gatherv": "all_gatherv _all_gatherv",
    "reduce_scatter": "reduce_scatter_tensor _reduce_scatter_tensor",
    "reduce_scatterv": "reduce_scatterv _reduce_scatterv",
    "all_to_all": "all_to_all_single _all_to_all_single",
}


def record_sglang_group(group: Any, blocks: Blocks) -> None:
    """Raises `AttributeError`, and records nothing, if the group lacks one of those methods."""
    kind, ranks, inside = group.unique_name.partition(":")[0], tuple(group.ranks), threading.local()
    methods = {name: op for op, names in _METHODS.items() for name in names.split()}
    if lacking := [name for name in methods if not hasattr(group, name)]:
        raise AttributeError(f"GroupCoordinator has no {lacking[0]}")
    for name, op in methods.items():
        record_method(group, name, blocks, f"{kind}.{op}", ranks, inside)
