"""Reads the frames of other threads, without disturbing them."""

import contextlib
import dis
import faulthandler
import itertools
import linecache
import os
import threading
from collections.abc import Collection, Mapping
from types import FrameType

from ...diagnosis import stacks
from ...diagnosis.evidence import DUMP_SIGNAL, Frame, Stack, Wait
from ...diagnosis.stacks import WRAPPERS
from ...model.text import shorten
from ...system.syscalls import memfd_create
from . import torch_private

_DEEPEST = 80
#: Nested peer calls can keep thousands of threads. The newest come first, and matter most.
_MOST_HANDLERS = 16
#: Libraries whose own threads never enter a collective.
_PASSIVE_LIBRARIES = tuple(
    f"-packages/{package}/"
    for package in (
        *("tqdm", "anyio", "rich", "ray", "wandb", "sentry_sdk", "huggingface_hub", "tensorboard"),
        *("debugpy", "ipykernel", "torch/_inductor/compile_worker", "torch/utils/data/_utils"),
    )
)
#: The standard library's threads that do nothing until the rank gives them work.
_IDLE_WORKERS = (
    ("/concurrent/futures/thread.py", "_worker"),
    ("/multiprocessing/queues.py", "_feed"),
    ("/logging/handlers.py", "dequeue"),
)
#: Native methods that block until a GPU stream, and so any collective on it, is done.
_SYNCHRONISING = frozenset({"item", "tolist", "cpu", "_cuda_synchronize", "synchronize"})
_ENDS = {"send": "dst", "recv": "src"}
#: Where DDP runs collectives from native code: to check and copy the model, buffers and buckets.
_DDP_FILE = "/torch/nn/parallel/distributed.py"
_DDP_HELPERS = frozenset({"_verify_param_shape_across_processes", "_sync_params_and_buffers"})
_DISPATCHING = frozenset({"__call__", "redispatch"})
_CALLING = frozenset({"CALL", "CALL_KW", "PRECALL"})


def describe_frame(frame: FrameType, with_source: bool) -> Frame:
    code, line = frame.f_code, frame.f_lineno or 0
    source = linecache.getline(code.co_filename, line) if with_source else ""
    return Frame(code.co_filename, line, code.co_name, shorten(source.strip(), 200))


def stack_of(frame: FrameType | None, *, sources: bool) -> Stack:
    """The innermost frame always has its source, which tells what native code it called."""
    found: list[Frame] = []
    while frame is not None and len(found) < _DEEPEST:
        found.append(describe_frame(frame, sources or not found))
        frame = frame.f_back
    return tuple(reversed(found))


def _is_passive(stack: Stack) -> bool:
    foreign = [frame for frame in stack if not stacks.is_standard(frame)]
    if foreign:
        return all(any(name in frame.file for name in _PASSIVE_LIBRARIES) for frame in foreign)
    inner = [frame for frame in stack if not frame.file.endswith(("/threading.py", "/queue.py"))]
    return bool(inner) and any(
        inner[-1].file.endswith(file) and inner[-1].function == function
        for file, function in _IDLE_WORKERS
    )


def other_threads(
    frames: Mapping[int, FrameType], inherited: Collection[threading.Thread], *, sources: bool
) -> dict[str, Stack]:
    """The threads among `frames` that run the user's code, or may come to.

    A timer that has not fired is one. The `inherited` threads belong to whoever hosts the rank,
    and count only while they communicate.
    """
    threads = {thread.ident: thread for thread in threading.enumerate()}
    found: dict[str, Stack] = {}
    handlers = 0
    for ident, frame in frames.items():
        thread = threads.get(ident)
        name = thread.name if thread else f"native-{ident}"
        if name == "coordinator-peer-handler" and handlers >= _MOST_HANDLERS:
            continue
        stack = stack_of(frame, sources=sources)
        if thread in inherited:
            counts = any(map(stacks.is_c10d, stack))
        elif name.startswith("coordinator-"):
            counts = not all(stacks.is_ours(f) or stacks.is_standard(f) for f in stack)
        else:
            counts = not _is_passive(stack)
        if counts:
            handlers += name == "coordinator-peer-handler"
            found[f"{name}-{ident}" if name in found else name] = stack
    return found


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    at = instruction.positions
    return (at.lineno, at.col_offset) if at else (None, None)


def _method_being_called(frame: FrameType) -> str | None:
    """The `m` of an `x.m(...)` in progress. Read from bytecode: a notebook's source is not here."""
    offset = frame.f_lasti
    before = [i for i in dis.get_instructions(frame.f_code) if i.offset <= offset]
    if not before or before[-1].opname not in _CALLING or None in _start(before[-1]):
        return None
    # `x.m` starts where the call does in the source, and the arguments start later.
    for owner, load in reversed(list(itertools.pairwise(before))):
        if load.opname in ("LOAD_METHOD", "LOAD_ATTR") and _start(load) == _start(before[-1]):
            return None if owner.argval == "os" else str(load.argval)  # `os.wait` is for children.
    return None


def _arguments(frame: FrameType | None, *functions: str) -> Mapping[str, object]:
    """Only for torch's frames: reading a frame's locals keeps them alive until it returns."""
    while frame and ("/torch/" in (file := frame.f_code.co_filename) or file.endswith(WRAPPERS)):
        if frame.f_code.co_name in functions:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def _operator(frame: FrameType) -> str:
    """The torch operator that is being called, which is all that a compiled graph's stack shows."""
    code = frame.f_code
    called = code.co_filename.endswith("/torch/_ops.py") and code.co_name in _DISPATCHING
    return str(frame.f_locals.get("self")) if called else ""


def _transfer(frame: FrameType, op: str, rank: int) -> Wait:
    arguments = _arguments(frame, op, f"i{op}")
    group, end = arguments.get("group") or torch_private.default_group(), _ENDS[op]
    members = torch_private.registered_groups().get(group, ())
    if not members or end not in arguments:
        return Wait(op)
    if isinstance(peer := arguments[end], int):
        peers: tuple[int, ...] = (peer,)
    elif isinstance(index := arguments.get(f"group_{end}"), int):
        peers = members[index : index + 1]
    else:
        peers = tuple(member for member in members if member != rank)
    return Wait(op, peers, getattr(group, "group_name", ""))


def _joins_our_world(given: Mapping[str, object], rank: int, world_size: int) -> bool:
    """Whether an `init_process_group` is for our ranks, and not for some of them and outsiders."""
    place = [
        os.environ.get(name.upper()) if given.get(name) == -1 else str(given.get(name))
        for name in ("rank", "world_size")
    ]
    return given.get("init_method") == "env://" and place == [str(rank), str(world_size)]


def _making(frame: FrameType, op: str, rank: int, world_size: int) -> Wait:
    """The members, provided that the group numbers its ranks as we do."""
    helper = _arguments(frame, "_new_process_group_helper")
    name, members = str(helper.get("group_name", "")), helper.get("global_ranks_in_group")
    if helper.get("backend_str", "gloo") not in ("gloo", "nccl"):
        return Wait(op)  # We could not tell which members have made it already.
    if op == "init_process_group":
        ours = _joins_our_world(_arguments(frame, op), rank, world_size)
        return Wait(op, tuple(range(world_size)) if ours else (), name)
    if torch_private.default_place() == (rank, world_size) and isinstance(members, list):
        return Wait(op, tuple(members), name)
    return Wait(op)


def known_wait(frame: FrameType, stack: Stack, rank: int, world_size: int) -> Wait | None:
    """The other end of a transfer or a rendezvous."""
    op = stacks.blocked_in(stack)
    if op in stacks.TRANSFERS and torch_private.default_place() == (rank, world_size):
        return _transfer(frame, op, rank)
    return _making(frame, op, rank, world_size) if op in stacks.MAKING_A_GROUP else None


def possible_wait(frame: FrameType, stack: Stack) -> Wait | None:
    """A native call that waits for a collective, if one is unfinished."""
    top = stack[-1]
    if (
        stacks.blocked_in(stack) == stacks.WORK
        or _method_being_called(frame) == "wait"
        or _operator(frame).startswith("_c10d_functional.wait_tensor")
    ):
        return Wait(stacks.WORK)
    if top.file.endswith(_DDP_FILE) or (stacks.is_torch(top) and top.function in _DDP_HELPERS):
        return Wait(stacks.DDP)
    return Wait(stacks.BACKWARD) if top.function == "_engine_run_backward" else None


def synchronises(frame: FrameType) -> bool:
    """Whether it is in a call that waits for the GPU."""
    return _method_being_called(frame) in _SYNCHRONISING


def enable_stack_dump(undo: contextlib.ExitStack) -> int:
    """Makes a thread write its stack to the returned file on `DUMP_SIGNAL`, GIL or no GIL."""
    fd = memfd_create("coordinator-stack")
    undo.callback(os.close, fd)
    # Other threads keep running during the dump, so walking their frames could crash.
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=False)
    undo.callback(faulthandler.unregister, DUMP_SIGNAL)
    return fd
