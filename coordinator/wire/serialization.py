"""Serializes the user's values, which only the two ends deserialize."""

import importlib
import io
import marshal
import pickle
import sys
from types import CodeType
from typing import Any, Literal

from ..protocol.messages import Payload
from ..system import log
from .frames import Buffer
from .large_payloads import LargePayload, MemfdCache, PayloadRef, SharedPayload
from .pickler import Pickler

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_INLINE = 1 << 15
_WORTH_SHARING = 1 << 20


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    torch = importlib.import_module("torch")
    return torch.frombuffer(data, dtype=dtype).view(shape).requires_grad_(requires_grad)


class _Bytes:
    """A dense tensor's memory. `Tensor.numpy()` would forbid the user ever to resize it."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        memory = {"shape": (tensor.nbytes,), "data": (tensor.data_ptr(), False)}
        self.__array_interface__ = {"version": 3, "typestr": "|u1", **memory}


class _PayloadPickler(Pickler):
    """Sends a plain CPU tensor's own bytes, where torch would copy its whole storage twice."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file name, which reports need.
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")
        if torch and type(value) is getattr(torch, "Tensor", None) and _is_plain(torch, value):
            flat = value.detach().resolve_conj().resolve_neg().contiguous().view(-1)
            data = importlib.import_module("numpy").asarray(_Bytes(flat))
            shape = tuple(value.shape)
            return _tensor, (pickle.PickleBuffer(data), value.dtype, shape, value.requires_grad)
        return super().reducer_override(value)


def _is_plain(torch: Any, tensor: Any) -> bool:
    special = tensor.is_quantized or tensor.is_nested or vars(tensor)
    if special or not (tensor.is_cpu and tensor.layout is torch.strided and tensor.numel()):
        return False
    try:  # A storage may have been shrunk under its tensor, as FSDP does.
        spans = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in spans)
        fits = (last + 1) * tensor.itemsize <= tensor.untyped_storage().nbytes()
        return bool(fits and tensor.data_ptr())
    except RuntimeError:  # It has no storage, as inside vmap.
        return False


def _is_atomic(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) < 16 and (
            _ATOMS.issuperset(map(type, value)) or all(map(_is_atomic, value))
        )
    return type(value) in _ATOMS or (type(value) is dict and not value)


def serialize(value: object, buffers: Literal["copy", "borrow"] | MemfdCache = "copy") -> Payload:
    """Pickle `value`: to bytes if it is small, else to a `LargePayload`.

    "copy" takes a snapshot of large buffers. "borrow" refers to them, for a sender that writes the
    frame before it returns. With a `MemfdCache` the snapshot is shared with this host's ranks.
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
        _PayloadPickler(file, 5, in_band).dump(value)
        data = file.getvalue()
    if not large and len(data) < _INLINE:
        return data
    if isinstance(buffers, MemfdCache) and len(data) + sum(map(len, large)) >= _WORTH_SHARING:
        with log.ignoring("share an argument", OSError):  # The socket still works.
            return SharedPayload([data, *large], buffers)
    return LargePayload(data, *(large if buffers == "borrow" else map(bytearray, large)))


def deserialize(payload: Payload) -> Any:
    if type(payload) is bytes:
        return pickle.loads(payload)
    data, *buffers = payload.map() if isinstance(payload, PayloadRef) else payload.parts
    return pickle.loads(data, buffers=buffers)
