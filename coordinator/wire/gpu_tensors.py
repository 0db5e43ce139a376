"""How a CUDA tensor travels: as a copy in host memory.

torch's own pickle would start CUDA in the reader, on the GPU that has the writer's index. Here it
goes to the reader's current GPU if the reader has started CUDA, and otherwise stays on the CPU.
"""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

#: The GPU of the thread that the reader acts for, or None for the CPU.
_gpu: ContextVar[int | None] = ContextVar("gpu")


def has_started_cuda() -> bool:
    """Whether torch has. It imports nothing: another thread may be halfway through that import."""
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())


def current_gpu() -> int | None:
    """This thread's. None if CUDA has not been started."""
    return sys.modules["torch"].cuda.current_device() if has_started_cuda() else None


@contextlib.contextmanager
def arriving_on(gpu: int | None) -> Iterator[None]:
    """For a thread that reads on another's behalf. Its own current GPU is always the first."""
    token = _gpu.set(gpu)
    try:
        yield
    finally:
        _gpu.reset(token)


def _arrive(tensor: Any, requires_grad: bool) -> Any:
    try:
        gpu = _gpu.get()
    except LookupError:
        gpu = current_gpu()
    return (tensor if gpu is None else tensor.cuda(gpu)).requires_grad_(requires_grad)


def _as_storage(data: Any, dtype: Any) -> Any:
    storage, typed = data.untyped_storage(), sys.modules["torch"].TypedStorage
    return storage if dtype is None else typed(wrap_storage=storage, dtype=dtype, _internal=True)


def reduce_from_gpu(value: Any) -> tuple[Any, ...] | None:
    """What to pickle in place of `value`, if it holds GPU memory itself."""
    if not has_started_cuda():
        return None
    torch = sys.modules["torch"]
    if type(value) is torch.Tensor and value.is_cuda and not vars(value):
        return _arrive, (value.detach().cpu(), value.requires_grad)
    # Subclasses, and tensors with attributes, come down to one of these.
    typed = type(value) is torch.TypedStorage
    storage = value._untyped_storage if typed else value
    if type(storage) is torch.UntypedStorage and storage.is_cuda:
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return _as_storage, (data, value.dtype if typed else None)
    return None
