"""A value with CPU tensors, in a sealed memory file from which they are mapped copy-on-write.

The file has the tensors' bytes, then a pickle that refers to them, then where that pickle starts.
"""

import contextlib
import ctypes
import errno
import io
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ...system import procfs
from ...system.cgroup import memory_left
from ...system.syscalls import map_privately, memfd_create, return_free_memory, seal
from ...wire.pickler import Pickler

_ALIGN, _TRAILER = 64, 8
#: Memory is checked before each piece of this size, and this much is left for everything else.
_PIECE, _RESERVE = 32 << 20, 32 << 20


class _Stored(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    is_parameter: bool
    #: Equal for the mentions of one object.
    identity: int


class _TensorPickler(Pickler):
    """Leaves tensors' bytes out. A view gets only its own; equal views, as tied weights, share."""

    def __init__(self, file: io.BytesIO, what: str) -> None:
        super().__init__(file, 5)
        self._what = what
        self._offsets: dict[object, int] = {}
        #: Held, so that no other tensor gets the id of one that was made for pickling.
        self._seen: list[torch.Tensor] = []
        self.tensors: deque[tuple[int, torch.Tensor]] = deque()
        self.size = 0

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if not isinstance(value, torch.Tensor):
            return None
        is_parameter = type(value) is torch.nn.Parameter
        dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
        if not (value.is_cpu and dense and (is_parameter or type(value) is torch.Tensor)):
            found = f"{type(value).__name__} on {value.device} ({value.layout}, {value.dtype})"
            raise TypeError(f"{self._what} holds plain, dense CPU tensors, not a {found}")
        tensor, shape = value.detach().resolve_conj().resolve_neg(), tuple(value.shape)
        if (same := (tensor.data_ptr(), tensor.dtype, shape, tensor.stride())) not in self._offsets:
            self._offsets[same] = self.size
            self.tensors.append((self.size, tensor))
            self.size += tensor.nbytes + _ALIGN - tensor.nbytes % _ALIGN
        place = self._offsets[same], tensor.dtype, shape, _strides(tensor)
        self._seen.append(value)
        return (*place, value.requires_grad, is_parameter, id(value), vars(value))


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, memory: memoryview) -> None:
        start = int.from_bytes(memory[-_TRAILER:])
        super().__init__(io.BytesIO(memory[start:-_TRAILER]))
        self._memory = memory
        self._made: dict[_Stored, torch.Tensor] = {}

    def persistent_load(self, pid: Any) -> torch.Tensor:
        *fields, attributes = pid
        if (stored := _Stored(*fields)) not in self._made:
            self._made[stored] = self._make(stored)
        vars(self._made[stored]).update(attributes)
        return self._made[stored]

    def _make(self, stored: _Stored) -> torch.Tensor:
        offset, dtype, shape, strides, requires_grad, is_parameter, _ = stored
        if count := torch.Size(shape).numel():
            flat = torch.frombuffer(self._memory, dtype=dtype, count=count, offset=offset)
            tensor = flat.as_strided(shape, strides).detach()
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if is_parameter:
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own, less any gaps and overlaps."""
    return tuple(torch.empty_like(tensor, device="meta").stride())


@contextlib.contextmanager
def _lack_of_memory(what: str, size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOMEM, errno.ENOSPC, errno.EFBIG):
            raise
        needs = f"{what} needs {-(-size >> 20)} MiB of memory on this rank"
        raise MemoryError(f"{needs}: {error.strerror}") from None


def _require(size: int) -> None:
    """The kernel would not refuse the memory, but kill some process for it."""
    if memory_left() < size + _RESERVE:
        return_free_memory()
        if (left := memory_left()) < size + _RESERVE:
            raise OSError(errno.ENOMEM, f"its host or container has {left >> 20} MiB left")


def _write_tensors(file: io.BufferedWriter, tensors: deque[tuple[int, torch.Tensor]]) -> None:
    """Each is let go once it is written, so that the weights are not in memory twice."""
    checked_at = -_PIECE
    while tensors:
        offset, tensor = tensors.popleft()
        if tensor.stride() != _strides(tensor):
            _require(tensor.nbytes)
            tensor = torch.empty_like(tensor).copy_(tensor)
        file.seek(offset)
        for start in range(0, tensor.nbytes, _PIECE):
            length = min(_PIECE, tensor.nbytes - start)
            if offset + start + length > checked_at + _PIECE:
                _require(_PIECE)
                checked_at = offset + start
            file.write((ctypes.c_char * length).from_address(tensor.data_ptr() + start))


def write(build: Callable[[], object], what: str) -> int:
    """A descriptor of the file with `build()`'s result."""
    pickler = _TensorPickler(index := io.BytesIO(), what)
    pickler.dump(build())
    size, tensors = pickler.size, pickler.tensors
    del pickler  # It remembers the containers, and so every tensor.
    with _lack_of_memory(what, size), contextlib.ExitStack() as on_error:
        _require(size - procfs.stats(os.getpid()).memory)
        on_error.callback(os.close, fd := memfd_create("coordinator-kept", sealable=True))
        with open(fd, "wb", closefd=False) as file:
            _write_tensors(file, tensors)
            file.seek(size)
            file.write(index.getvalue() + size.to_bytes(_TRAILER))
        seal(fd)
        on_error.pop_all()
    return_free_memory()
    return fd


def read(fd: int, what: str) -> object:
    with _lack_of_memory(what, size := os.fstat(fd).st_size):
        memory = map_privately(fd, size)
    return _TensorUnpickler(memoryview(memory)).load()
