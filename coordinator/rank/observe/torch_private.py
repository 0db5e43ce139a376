"""Every private interface of torch that this package uses, each with a fallback.

Nothing here imports torch. These functions also run beside the main thread, perhaps while that is
halfway through the import.
"""

import contextlib
import ctypes
import functools
import operator
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from ...system import log

_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
#: From torch 2.15, what "nccl" builds. A hook records for these, in recorders named after them.
HOOKED = ("nccl2", "nccl-lazy")
_CAPTURE_MODE_RELAXED = 2
_hooks: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_RECORDER_SIZE = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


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


def registry_stamp() -> list[int]:
    """Changes when a group is made or destroyed."""
    return list(map(id, getattr(getattr(_c10d(), "_world", None), "pg_group_ranks", ())))


def default_group() -> Any:
    return getattr(getattr(_c10d(), "_world", None), "default_pg", None)


def default_place() -> tuple[int, int] | None:
    """This process's rank in the default group, and that group's size."""
    group = default_group()
    return None if group is None else (group.rank(), group.size())


class Backend(NamedTuple):
    kind: str
    #: The name under which the flight recorder lists it.
    name: str
    #: Operations issued so far. gloo counts send and recv as well, and NCCL does not.
    operations: int


def backends(group: Any) -> list[Backend]:
    """The gloo and NCCL backends of a process group. Others keep no record that we can read."""
    try:
        parts = [group._get_backend(device) for device in group._device_types]
    except (AttributeError, RuntimeError):
        parts = [group]
    found = {}
    for part in parts:
        with contextlib.suppress(AttributeError, RuntimeError):  # A backend that does not count.
            if (kind := part.name()) in (*_RECORDERS, *HOOKED) and kind not in found:
                count = part._get_sequence_number_for_group()
                found[kind] = Backend(kind, part.options.group_name, count)
    return list(found.values())


def counter(group: Any) -> Callable[[Any], int]:
    """A function of `group` that grows with each operation. It holds no reference to the group."""
    devices = {}
    with contextlib.suppress(AttributeError, RuntimeError):  # A group without backends.
        devices = {group._get_backend(device).name(): device for device in group._device_types}

    with contextlib.suppress(AttributeError, RuntimeError):  # A group that does not count.
        if len(devices) == 1 and group._get_sequence_number_for_group() >= 0:
            return operator.methodcaller("_get_sequence_number_for_group")  # The quick way.

    def count(group: Any) -> int:
        total = 0
        for device in devices.values():
            with contextlib.suppress(RuntimeError):  # A backend that does not count.
                total += group._get_backend(device)._get_sequence_number_for_group()
        return total

    return count


def flight_records(kinds: Iterable[str], *, entries: bool) -> dict[str, dict[str, Any]]:
    """What the flight recorders hold, by backend. Without `entries`, only their counters."""
    records = {}
    for kind in kinds:
        dump = _native(_RECORDERS.get(kind, _RECORDERS["gloo"]))
        which = {"backend": kind} if kind in HOOKED else {}
        queries_events = entries and kind == "nccl"
        with (
            log.ignoring("dump torch's recorder", TypeError, RuntimeError, pickle.UnpicklingError),
            _beside_captures() if queries_events else contextlib.nullcontext(),
        ):
            # With stack traces, the first dump takes seconds.
            records[kind] = pickle.loads(dump(entries, False, False, **which))
    return records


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
    """Has NCCL's recorder note when the GPU reaches each collective, unless the user has chosen."""
    if "TORCH_NCCL_ENABLE_TIMING" not in os.environ and any(
        backend.kind == "nccl" for backend in backends(group)
    ):
        with log.ignoring("time NCCL's collectives", AttributeError, RuntimeError):
            group._enable_collectives_timing()


def limit_gloo_recorder(entries: int) -> None:
    """Makes dumps cheap, unless the user has chosen a size. Works only before the first use."""
    dump = _native(_RECORDERS["gloo"])
    if dump is None or any(name in os.environ for name in _RECORDER_SIZE):
        return
    os.environ[_RECORDER_SIZE[0]] = str(entries)
    try:
        with log.ignoring("size torch's recorder", TypeError, RuntimeError):
            dump(False, False, False)  # The recorder reads its size now, and never again.
    finally:
        del os.environ[_RECORDER_SIZE[0]]


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    """The limit on this group's later collectives."""
    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    else:
        _c10d()._set_pg_timeout(timeout, group)


def wrap(
    owner: Any, name: str, wrapper: Callable[[Any], Callable[..., Any]], undo: contextlib.ExitStack
) -> None:
    """Replace a function of torch's with `wrapper(function)`, if this torch has it."""
    if (original := vars(owner).get(name)) is None:
        return
    replacement = functools.wraps(original)(wrapper(getattr(owner, name)))
    with contextlib.suppress(AttributeError):  # Or torch.compile would try to trace it, and warn.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(replacement.__code__, skip)  # type: ignore[attr-defined]
    setattr(owner, name, replacement)

    @undo.callback
    def unwrap() -> None:
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)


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
        # From torch 2.16 gloo too is recorded by a hook, which lasts as long as its handle.
        if gpu is None and "gloo" not in getattr(_c10d(), "_FR_SELF_RECORDING_BACKENDS", ["gloo"]):
            _hooks[group] = _native("FlightRecorderHook").attach(group, list(ranks))
    except (AttributeError, TypeError) as error:
        message = f'process_group="private" does not work with torch {torch.__version__}: {error}'
        raise RuntimeError(message) from error
    return group
