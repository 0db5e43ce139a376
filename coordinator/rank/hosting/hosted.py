"""A rank on a thread of someone else's process: the caller's, or a Ray actor's.

Nobody may kill such a process to end its rank. So a second thread, the warden, waits for the rank
to leave or lose its agent, frees it if it is blocked, and puts back what it changed. The warden is
the only one to clean up, and no exception is ever thrown into it.
"""

import asyncio
import contextlib
import ctypes
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from ...model.errors import Diagnosis, FailureKind
from ...wire import frames
from ...wire.auth import Endpoint, dial
from ..observe.torch_private import group_count, set_group_count
from ..runtime import Runtime
from .gloo_sockets import GlooSockets

_DIAL_LIMIT = 10.0
#: If `GlooSockets.stand_in` fails to free it, gloo waits five times this for a dead peer to dial.
_SETUP_TIMEOUT = 30.0
#: How long an aborted rank's thread has to unwind before it is interrupted, and then abandoned.
_INTERRUPT_AFTER = 0.1
_ABANDON_AFTER = 1.0
#: How long a new rank waits for an ending one to make room.
_HANDOVER_LIMIT = 5.0
_NEWS_LIMIT = 0.5

_lock = threading.Lock()
_current: "HostedRank | None" = None


class GroupEnded(BaseException):
    """Thrown into a hosted rank that runs on after its group has ended."""


class HostedRank:
    """The rank that this process hosts."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._pid = os.getpid()
        self._gloo_sockets = GlooSockets()
        self._ending = threading.Event()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._run, name="coordinator-rank", daemon=True)
        runtime.on_lost = self._ending.set
        runtime.around_phase = self._around_phase
        runtime.groups.setup_timeout = _SETUP_TIMEOUT

    def wait_released(self, timeout: float) -> bool:
        """Whether the process is as we found it, and free to host another rank."""
        return self._released.wait(timeout)

    def _start(self) -> None:
        self._thread.start()
        threading.Thread(target=self._guard, name="coordinator-warden", daemon=True).start()

    def _run(self) -> None:
        with contextlib.suppress(GroupEnded):
            try:
                self.runtime.run()
            finally:
                self._ending.set()

    @contextlib.contextmanager
    def _around_phase(self, name: str) -> Iterator[None]:
        self._gloo_sockets.store = self.runtime.store_address
        before = _TorchGlobals()
        if name == "process_group" and not self.runtime.groups.private:
            self.runtime.undo.callback(before.restore)
        with self._gloo_sockets.window():
            yield
        if self.runtime.groups.teams():
            before.unowned = False

    def _guard(self) -> None:
        self._ending.wait()
        try:
            self._free()
            with self.runtime.undo:
                self.runtime.groups.destroy(exiting=True)
            # An operation that gloo never gives up holds its destructor, so this may be abandoned.
            destruct = self.runtime.groups.destruct
            last = threading.Thread(target=destruct, name="coordinator-warden", daemon=True)
            last.start()
            last.join(_ABANDON_AFTER)
        finally:
            self._released.set()

    def _free(self) -> None:
        """Wake whoever waits on the group: the rank's thread, or the owner's in an inline call."""
        began = time.monotonic()
        self.runtime.groups.interrupt()
        if self.runtime.groups.leaving:  # After a clean close there is usually nothing to free.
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
            if size := self.runtime.groups.connecting:
                self._gloo_sockets.stand_in(size)
            if time.monotonic() - began > _ABANDON_AFTER:
                return


def attach(endpoint: Endpoint, secret: bytes, rank: int, worker: object = None) -> HostedRank:
    """Become `rank` of the group that the agent at `endpoint` is launching."""
    global _current
    with _lock:
        if not is_vacant():
            raise Diagnosis(
                f"process {os.getpid()} can't be rank {rank}: it is a rank of another group, "
                "and a process hosts one rank at a time",
                FailureKind.PLACEMENT,
                (rank,),
            )
        with contextlib.ExitStack() as on_error:
            steps = on_error.enter_context(_connect(endpoint, secret, "steps", rank))
            side = on_error.enter_context(_connect(endpoint, secret, "side", rank))
            hosted = HostedRank(Runtime(steps, side, worker=worker))
            hosted._start()
            on_error.pop_all()
        _current = hosted
        return hosted


def is_vacant() -> bool:
    """Whether this process could host a rank. Waits for one that is ending."""
    hosted = _current
    if hosted is None or hosted._pid != os.getpid():
        return True
    # A group's end reaches its coordinator and its ranks by separate ways, in either order.
    return hosted._ending.wait(_NEWS_LIMIT) and hosted.wait_released(_HANDOVER_LIMIT)


def _connect(endpoint: Endpoint, secret: bytes, role: str, rank: int) -> socket.socket:
    # On a thread of its own, because this one may be running a loop, as in an async actor.
    with ThreadPoolExecutor(1, "coordinator-dial") as pool:
        sock = pool.submit(
            lambda: asyncio.run(asyncio.wait_for(dial(endpoint, secret), _DIAL_LIMIT))
        ).result()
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
        #: A default group that exists at the end is this group's, though `Groups` does not know it.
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
