"""A rank on a thread of someone else's process: the caller's, or a Ray actor's.

Nobody may kill such a process to end its rank. So a second thread waits for the rank to leave or
lose its agent, frees it if it is blocked, and puts back what it changed. That thread is the only
one to clean up, and no exception is ever thrown into it.
"""

import asyncio
import contextlib
import ctypes
import gc
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Self

import torch
import torch.distributed as dist

from ...model.errors import unplaceable
from ...probe.torch_private import group_count, set_group_count
from ...probe.view.frames import enable_stack_dump
from ...protocol.messages import Identity, Setup
from ...system.executors import run_in_thread
from ...system.overrides import variables
from ...system.threads import daemon_thread
from ...wire import frames
from ...wire.auth import Endpoint, dial
from ..hosting_interface import Hosting
from ..runtime import Runtime
from ..startup import environment
from .gloo_sockets import GlooSockets
from .inline_nccl import InlineNccl

_DIAL_LIMIT = 10.0
#: How long an aborted rank's thread has to unwind before it is interrupted, and then abandoned.
_INTERRUPT_AFTER = 0.1
_ABANDON_AFTER = 1.0
#: How long a new rank waits for an ending one to make room.
_HANDOVER_LIMIT = 5.0
_NEWS_LIMIT = 0.5
#: With either on, torch aborts the process when NCCL fails. A hosted rank's is not ours to end.
_ENDS_THE_PROCESS = ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_MONITORING")

_lock = threading.Lock()
_current: "HostedRank | None" = None


class GroupEnded(BaseException):
    """Thrown into a hosted rank that runs on after its group has ended."""


class HostedRank(Hosting):
    """The rank that this process hosts."""

    is_hosted = True
    #: If `GlooSockets.dial_as_peers` fails to free it, gloo waits five times this for a dead peer.
    setup_timeout = 30.0
    first_store_attempt = 1.0

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._gloo_sockets = GlooSockets()
        self._ending, self._released = threading.Event(), threading.Event()
        self._thread = daemon_thread("rank", self._run)
        self._leaving = False
        self._inline_nccl: InlineNccl | None = None
        #: The size of the gloo group that is connecting, or 0.
        self._connecting = 0

    @classmethod
    def attach(cls, endpoint: Endpoint, secret: bytes, rank: int, worker: object = None) -> Self:
        """Become `rank` of the group that the agent at `endpoint` is launching."""
        global _current
        with _lock:
            if not is_vacant():
                raise unplaceable(
                    f"process {os.getpid()} can't be rank {rank}: it is a rank of another group, "
                    "and a process hosts one rank at a time",
                    (rank,),
                )
            with contextlib.ExitStack() as on_error:
                steps = on_error.enter_context(_connect(endpoint, secret, "steps", rank))
                side = on_error.enter_context(_connect(endpoint, secret, "side", rank))
                hosted = cls()
                hosted._start(Runtime(steps, side, hosted, worker))
                on_error.pop_all()
            _current = hosted
            return hosted

    def wait_released(self, timeout: float) -> bool:
        """Whether the process is as we found it, and free to host another rank."""
        return self._released.wait(timeout)

    def agent_lost(self) -> None:
        self._ending.set()

    def other_threads(self) -> frozenset[threading.Thread]:
        return frozenset(threading.enumerate())

    def apply_environment(self, identity: Identity, setup: Setup) -> None:
        self._gloo_sockets.store = setup.store
        self._timeout = setup.settings.spec.timeouts.collective
        private = setup.settings.spec.process_group == "private"
        environment.apply(identity, setup, self.runtime.undo, private=private)

    @contextlib.contextmanager
    def around_phase(self, name: str) -> Iterator[None]:
        before = _TorchGlobals()
        if name == "process_group" and not self.runtime.groups.private:
            self.runtime.undo.callback(before.restore)
        with self._gloo_sockets.window():
            yield
        if self.runtime.groups.teams():
            before.unowned = False
        self._guard_inline_nccl()

    def _guard_inline_nccl(self) -> None:
        if not (groups := self.runtime.groups.on_nccl()):
            return
        if self._inline_nccl is None:
            self._inline_nccl = InlineNccl(self._thread, self.runtime.ctx.device, self._timeout)
            self._inline_nccl.install(self.runtime.undo)
        self._inline_nccl.guard(groups)

    @contextlib.contextmanager
    def around_connect(self, backend: str, size: int) -> Iterator[None]:
        harmless = {name: os.environ.get(name, "0") for name in _ENDS_THE_PROCESS}
        self._connecting = size if backend == "gloo" else 0
        with variables(harmless if backend == "nccl" else {}):
            yield
        self._connecting = 0

    def synchronize(self, gpu: torch.device) -> None:
        torch.cuda.current_stream(gpu).synchronize()  # Other streams are the owner's.

    def leave(self) -> None:
        self._leaving = True
        if self.runtime.groups.on_nccl():  # NCCL waits for the CUDA graphs that these may hold.
            self.runtime.ctx.worker = None
            self.runtime.ctx.state.clear()
            gc.collect()
        self.runtime.groups.destroy()

    def _start(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._thread.start()
        daemon_thread("cleanup", self._clean_up).start()

    def _run(self) -> None:
        with contextlib.suppress(GroupEnded):  # `_free` throws it to end this thread.
            try:
                self.runtime.run()
            finally:
                self._ending.set()

    def _clean_up(self) -> None:
        self._ending.wait()
        try:
            self._free()
            with self.runtime.undo:
                self.runtime.groups.destroy(exiting=True)
            # An operation that gloo never gives up holds its destructor, so this may be abandoned.
            last = daemon_thread("cleanup", self.runtime.groups.destruct)
            last.start()
            last.join(_ABANDON_AFTER)
        finally:
            self._released.set()

    def _free(self) -> None:
        """Wake whoever waits on the group: the rank's thread, or the owner's in an inline call."""
        began = time.monotonic()
        self._interrupt()
        if self._leaving:  # After a clean close there is usually nothing to free.
            self._thread.join(_INTERRUPT_AFTER)
            if not self._thread.is_alive():
                return
        while True:
            self._gloo_sockets.cut()  # Again each time: a rank that is connecting makes new ones.
            self._thread.join(_INTERRUPT_AFTER)
            if not self._thread.is_alive():
                return
            # In native code this stays pending, so an abandoned thread ends when it comes back.
            _throw(self._thread, GroupEnded)
            if size := self._connecting:
                self._gloo_sockets.dial_as_peers(size)
            if time.monotonic() - began > _ABANDON_AFTER:
                return

    def _interrupt(self) -> None:
        """A thread that NCCL's abort wakes sees no error, so each is given one beforehand."""
        if self._leaving or self._inline_nccl is None:
            self.runtime.groups.interrupt(abort_nccl=not self._leaving)
            return
        if self.runtime.is_in_a_step and self._thread.is_alive():
            _throw(self._thread, GroupEnded)
        with self._inline_nccl.aborting():
            self.runtime.groups.interrupt(abort_nccl=True)


class CallerThread(HostedRank):
    """No stack dump: a caller that holds the GIL stops the coordinator too, so nobody would ask."""


class ActorThread(HostedRank):
    def enable_stack_dump(self) -> int:
        return enable_stack_dump(self.runtime.undo)

    def default_gpu(self, local_rank: int, visible: int) -> int:
        return 0 if visible == 1 else local_rank  # A Ray actor sees only the GPU that it was given.


def is_vacant() -> bool:
    """Whether this process could host a rank. Waits for one that is ending."""
    hosted = _current
    if hosted is None or hosted._pid != os.getpid():
        return True
    # A group's end reaches its coordinator and its ranks by separate ways, in either order.
    return hosted._ending.wait(_NEWS_LIMIT) and hosted.wait_released(_HANDOVER_LIMIT)


def _connect(endpoint: Endpoint, secret: bytes, role: str, rank: int) -> socket.socket:
    # On a thread of its own, because this one may be running a loop, as in an async actor.
    dialling = asyncio.wait_for(dial(endpoint, secret), _DIAL_LIMIT)
    sock = run_in_thread("dial", lambda: asyncio.run(dialling)).result()
    try:
        sock.setblocking(True)
        frames.send(sock, (role, rank, os.getpid()))
    except BaseException:
        sock.close()
        raise
    return sock


class _TorchGlobals:
    """What `init_process_group` leaves behind if it does not return, or if the worker calls it."""

    def __init__(self) -> None:
        self._hook, self._count = sys.excepthook, group_count()
        #: A default group that exists at the end is this group's, though we did not make it.
        self.unowned = not dist.is_initialized()

    def restore(self) -> None:
        if self.unowned and dist.is_initialized():
            dist.destroy_process_group()
        if not dist.is_initialized():
            set_group_count(self._count)  # A stale count would misname every later group.
            if getattr(sys.excepthook, "__module__", None) == dist.distributed_c10d.__name__:
                sys.excepthook = self._hook


def _throw(thread: threading.Thread, exception: type[BaseException]) -> None:
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(exception))
