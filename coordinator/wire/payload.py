"""Seals the user's values for travel, and opens them."""

import contextlib
import importlib
import io
import marshal
import pickle
import sys
from types import CodeType
from typing import Any, Literal

import cloudpickle

from ..protocol.messages import Sealed
from .frames import Buffer
from .parcel import Lent, Loan, Parcel

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_INLINE = 1 << 15
_WORTH_LENDING = 1 << 20


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    torch = importlib.import_module("torch")
    return torch.frombuffer(data, dtype=dtype).view(shape).requires_grad_(requires_grad)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a plain CPU tensor's own bytes, where torch would copy its whole storage twice."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file name, which reports need.
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")
        if torch and type(value) is getattr(torch, "Tensor", None) and _is_plain(torch, value):
            flat = value.detach().resolve_conj().resolve_neg().contiguous().view(-1)
            data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
            shape = tuple(value.shape)
            return _tensor, (pickle.PickleBuffer(data), value.dtype, shape, value.requires_grad)
        return super().reducer_override(value)


def _is_plain(torch: Any, tensor: Any) -> bool:
    special = tensor.is_quantized or tensor.is_nested or vars(tensor)
    return bool(tensor.is_cpu and tensor.layout is torch.strided and not special and tensor.numel())


def _is_atomic(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < 16 and all(map(_is_atomic, value))
    return type(value) in _ATOMS or (type(value) is dict and not value)


def seal(value: object, buffers: Literal["copy", "borrow", "lend"] = "copy") -> Sealed:
    """Pickle `value`: to bytes if it is small, else to a parcel.

    "copy" takes a snapshot of large buffers. "borrow" refers to them, for a sender that writes the
    frame before it returns. "lend" takes the snapshot in a memory file, for receivers on this host.
    """
    large: list[Buffer] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _INLINE:
            large.append(view)
        return view.nbytes < _INLINE

    if _is_atomic(value):
        data = pickle.dumps(value, 5)
    else:
        file = io.BytesIO()
        _Pickler(file, 5, in_band).dump(value)
        data = file.getvalue()
    if not large and len(data) < _INLINE:
        return data
    if buffers == "lend" and len(data) + sum(map(len, large)) >= _WORTH_LENDING:
        with contextlib.suppress(OSError):  # Out of descriptors: the socket still works.
            return Loan([data, *large])
    return Parcel(data, *(large if buffers == "borrow" else map(bytearray, large)))


def unseal(sealed: Sealed) -> Any:
    if type(sealed) is bytes:
        return pickle.loads(sealed)
    data, *buffers = sealed.map() if isinstance(sealed, Lent) else sealed.parts
    return pickle.loads(data, buffers=buffers)
