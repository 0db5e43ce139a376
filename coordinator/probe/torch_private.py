"""The private interfaces of torch that this package calls. `patch_table.py` has those it patches.

Nothing here imports torch. These functions also run beside the main thread, perhaps while that is
halfway through the import.
"""

import contextlib
import ctypes
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from ..diagnosis.evidence import OnGpu
from ..diagnosis.operations import GPU_SHIFT, STREAM
from ..system import log
from ..wire.gpu_tensors import has_started_cuda

_CAPTURE_MODE_RELAXED = 2


def _c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def _native(name: str) -> Any:
    return getattr(sys.modules.get("torch._C._distributed_c10d"), name, None)


def group_count() -> int | None:
    """The counter from which torch names its next process group."""
    return getattr(getattr(_c10d(), "_world", None), "group_count", None)


def set_group_count(count: int | None) -> None:
    if count is not None and group_count() is not None:
        _c10d()._world.group_count = count


def registered_groups() -> dict[Any, tuple[int, ...]]:
    """The process groups in torch's registry, with their ranks in the default group."""
    try:
        table = dict(_c10d()._world.pg_group_ranks)
        # `new_group` also files what it gives to a rank that is no member, which is an int.
        return {group: tuple(ranks) for group, ranks in table.items() if not isinstance(group, int)}
    except (AttributeError, TypeError):
        return {}


def default_group() -> Any:
    return getattr(getattr(_c10d(), "_world", None), "default_pg", None)


def default_place() -> tuple[int, int] | None:
    """This process's rank in the default group, and that group's size."""
    group = default_group()
    return None if group is None else (group.rank(), group.size())


def backend_names(group: Any) -> dict[str, str]:
    """By the type of device. Empty for a group that is its own backend."""
    try:
        return {device.type: group._get_backend(device).name() for device in group._device_types}
    except (AttributeError, RuntimeError):
        return {}


def unfinished_on_gpu() -> list[OnGpu]:
    """From NCCL's flight recorder, oldest first. Takes milliseconds."""
    if not has_started_cuda():
        return []
    entries = []
    names = {name for group in registered_groups() for name in backend_names(group).values()}
    # From torch 2.15 a hook records for what "nccl" builds, in a recorder named after that.
    hooked = [("_dump_fr_trace", {"backend": name}) for name in names & {"nccl2", "nccl-lazy"}]
    for dump, which in [("_dump_nccl_trace", {}), *hooked]:
        with (
            log.ignoring("dump torch's recorder", TypeError, RuntimeError, pickle.UnpicklingError),
            _beside_captures(),
        ):
            # With stack traces, the first dump takes seconds.
            entries += pickle.loads(_native(dump)(True, False, False, **which)).get("entries", ())
    return [
        OnGpu(
            entry["process_group"][0], entry["collective_seq_id"], entry.get("state") == "started"
        )
        for entry in sorted(entries, key=lambda entry: entry["time_created_ns"])
        # NCCL never retires the transfers of a batch.
        if not (entry["retired"] or entry["is_p2p"] or entry.get("state") == "completed")
    ]


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Lets this thread query CUDA events without spoiling a graph that another is capturing."""
    try:
        exchange = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuThreadExchangeStreamCaptureMode
    except OSError:  # ROCm.
        yield
        return
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    exchange(mode)
    try:
        yield
    finally:
        exchange(mode)


def record_starts(group: Any) -> None:
    """Has NCCL's recorder note when the GPU reaches each collective, unless the user has chosen.

    Only the older backend can. The recorder of "nccl2" never learns of a start.
    """
    if "TORCH_NCCL_ENABLE_TIMING" not in os.environ and "nccl" in backend_names(group).values():
        with log.ignoring("time NCCL's collectives", AttributeError, RuntimeError):
            group._enable_collectives_timing()


def store_of(group: Any) -> Any:
    """The store at which the members of a group in torch's registry met, or None."""
    return _c10d()._world.pg_map.get(group, (None, None))[1]


def communicating_operators() -> dict[str, Any]:
    """By name, the dispatcher's operators that take a process group."""
    torch, found = sys.modules["torch"], {}
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::"):
            name = qualified.removeprefix("c10d::")
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.c10d, packet), overload or "default")
            if any(str(each.type).endswith("ProcessGroup") for each in operator._schema.arguments):
                found[name] = operator
    return found


def stream_of(device: Any) -> int:
    """A number for the current stream of a GPU. 0 for a device of another kind."""
    if device.type != "cuda":
        return 0
    native = sys.modules["torch"]._C
    index = native._cuda_getDevice() if device.index is None else device.index
    return current_stream(STREAM | index << GPU_SHIFT)


def current_stream(stream: int) -> int:
    """The number of the stream that is now current on the GPU of `stream`."""
    gpu = stream >> GPU_SHIFT << GPU_SHIFT
    address = sys.modules["torch"]._C._cuda_getCurrentRawStream((gpu - STREAM) >> GPU_SHIFT)
    return gpu | int(address)


def storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def shares_storage(one: Any, other: Any) -> bool:
    return bool(sys.modules["torch"]._C._is_alias_of(one, other))


def is_fake(tensor: Any) -> bool:
    """It has no data, as when `torch.compile` traces."""
    return bool(tensor.is_meta or hasattr(tensor, "fake_mode"))


def gloo_of(group: Any) -> Any:
    """The group's backend for CPU tensors."""
    backend = group._get_backend(sys.modules["torch"].device("cpu"))
    return getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.


def timeout_in(options: Any) -> float:
    return float(options._timeout.total_seconds())


def work_from(future: Any) -> Any:
    """What a kernel returns as the handle of an operation that ends with `future`."""
    return _native("_create_work_from_future")(future).boxed()


def backward_number() -> int:
    """Negative outside a backward pass."""
    return int(sys.modules["torch"]._C._current_graph_task_id())


def after_backward(callback: Callable[[], None]) -> None:
    sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(callback)


def run_while_tracing(function: Any) -> None:
    """As `torch.compiler.assume_constant_result`, which takes seconds to import the compiler."""
    function._dynamo_marked_constant = True


def never_compile(function: Any) -> None:
    """Keeps torch.compile from tracing the function, at which it would warn."""
    with contextlib.suppress(AttributeError):  # It is no Python function.
        _skip_frames(function.__code__)


@functools.cache
def _skip_frames(code: object) -> None:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(code, skip)


def private_group(
    gpu: Any,
    store: Any,
    rank: int,
    ranks: tuple[int, ...],
    timeout: timedelta,
    name: str,
    interface: str,
) -> Any:
    """A process group that torch's registry does not know: NCCL's on `gpu`, or without one gloo's.

    torch has no public way to make one. Where it has two NCCL classes this is the older, which
    keeps its own record of collectives.
    """
    torch = sys.modules["torch"]
    try:
        group = _native("ProcessGroup")(store, rank, len(ranks))
        if gpu is None:
            maker, device, kind = _native("ProcessGroupGloo"), "cpu", group.BackendType.GLOO
            options = maker._Options()
            options._devices = [maker.create_device(interface=interface)]
        else:
            maker, device, kind = _native("ProcessGroupNCCL"), "cuda", group.BackendType.NCCL
            options = maker.Options()
            group.bound_device_id = gpu
        options._timeout, options.group_name = timeout, name
        options.global_ranks_in_group = list(ranks)
        group._set_default_backend(kind)
        group._register_backend(torch.device(device), kind, maker(store, rank, len(ranks), options))
        group._set_group_name(name)
    except (AttributeError, TypeError) as error:
        message = f'process_group="private" does not work with torch {torch.__version__}: {error}'
        raise RuntimeError(message) from error
    return group
