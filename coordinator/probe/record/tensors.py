"""Describes an operation's tensors for the log."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ...oplog.layout import encode_detail

_MOST_SHOWN = 4
#: As torch's flight recorder spells them, and so our reports.
_NAMES = {
    **{torch.float32: "Float", torch.float64: "Double", torch.float16: "Half"},
    **{torch.bfloat16: "BFloat16", torch.bool: "Bool", torch.uint8: "Byte", torch.int8: "Char"},
    **{torch.int16: "Short", torch.int32: "Int", torch.int64: "Long"},
}
#: By number. The factor of a PREMUL_SUM is each rank's own, so it agrees with a plain sum.
_REDUCTIONS = {
    kind.value: name.removeprefix("PREMUL_")
    for name, kind in ReduceOp.RedOpType.__members__.items()
}
NO_REDUCTION = -1


def _name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


@lru_cache(4096)
def describe_one(
    op: str,
    root: int,
    shape: torch.Size,
    dtype: torch.dtype,
    even: bool,
    reduction: int = NO_REDUCTION,
) -> bytes:
    """`even` says that the other members' tensors must have as many bytes."""
    nbytes = shape.numel() * dtype.itemsize if even else -1
    sizes, dtypes = (tuple(shape),), (_name(dtype),)
    return encode_detail(op, root, sizes, dtypes, nbytes, (), _REDUCTIONS.get(reduction, ""))


def describe(op: str, root: int, tensors: Sequence[Tensor], even: bool, reduction: int) -> bytes:
    shown = tensors[:_MOST_SHOWN]
    sizes, dtypes = tuple(tuple(t.shape) for t in shown), tuple(_name(t.dtype) for t in shown)
    nbytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors) if even else -1
    return encode_detail(op, root, sizes, dtypes, nbytes, (), _REDUCTIONS.get(reduction, ""))
