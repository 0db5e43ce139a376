"""Reads the frames of other threads, without disturbing them."""

import contextlib
import faulthandler
import linecache
import os
import threading
from collections.abc import Collection, Mapping
from types import FrameType

from ...diagnosis import stacks
from ...diagnosis.evidence import DUMP_SIGNAL
from ...diagnosis.operations import Frame, Stack
from ...model.text import shorten
from ...system.syscalls import memfd_create

#: Of a deeper stack the middle is left out. The user's code may be at either end, as in an import.
_INNERMOST, _OUTERMOST = 56, 24
#: Nested peer calls can keep thousands of threads. The newest come first, and matter most.
_MOST_HANDLERS = 16
#: Libraries whose own threads never enter a collective.
_PASSIVE_PACKAGES = (
    *("tqdm", "anyio", "rich", "ray", "wandb", "sentry_sdk", "huggingface_hub", "tensorboard"),
    *("debugpy", "ipykernel", "torch/_inductor/compile_worker", "torch/utils/data/_utils"),
)
_PASSIVE_LIBRARIES = (
    *(f"-packages/{package}/" for package in _PASSIVE_PACKAGES),
    *("/vllm/usage/", "/vllm/utils/watch_dog.py"),  # vLLM is often run from its source tree.
)
#: The standard library's threads that do nothing until the rank gives them work.
_IDLE_WORKERS = (
    ("/concurrent/futures/thread.py", "_worker"),
    ("/multiprocessing/queues.py", "_feed"),
    ("/logging/handlers.py", "dequeue"),
)


def describe_frame(frame: FrameType, with_source: bool) -> Frame:
    code, line = frame.f_code, frame.f_lineno or 0
    source = linecache.getline(code.co_filename, line) if with_source else ""
    return Frame(code.co_filename, line, code.co_name, shorten(source.strip(), 200))


def stack_of(frame: FrameType | None, *, sources: bool) -> Stack:
    found: list[FrameType] = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    del found[_INNERMOST:-_OUTERMOST]
    return tuple(describe_frame(each, sources) for each in reversed(found))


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
) -> dict[int, tuple[str, Stack]]:
    """The threads among `frames` that run the user's code, or may come to, with their names.

    A timer that has not fired is one. The `inherited` threads belong to whoever hosts the rank,
    and count only while they communicate.
    """
    threads = {thread.ident: thread for thread in threading.enumerate()}
    found: dict[int, tuple[str, Stack]] = {}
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
            found[ident] = name, stack
    return found


def enable_stack_dump(undo: contextlib.ExitStack) -> int:
    """Makes a thread write its stack to the returned file on `DUMP_SIGNAL`, GIL or no GIL."""
    fd = memfd_create("coordinator-stack")
    undo.callback(os.close, fd)
    # Other threads keep running during the dump, so walking their frames could crash.
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=False)
    undo.callback(faulthandler.unregister, DUMP_SIGNAL)
    return fd
