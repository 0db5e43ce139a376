"""The life of a process of ours that has torch: is it safe to fork, and what does it become."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import threading
import warnings
import weakref
from typing import NoReturn

import numpy.random
import torch
import torch.distributed as dist

from ..protocol.messages import Action
from ..wire.exceptions import exit_status
from .resolver import no_dns
from .runtime import Runtime

_SEED_AT_IMPORT = torch.initial_seed()
#: The concrete base of all files. Checks against the abstract one are slow.
_FILE = io.IOBase.__mro__[1]


def cuda_initialised() -> bool:
    """Asks the driver, because some builds initialise it on import without torch knowing."""
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # 3 is CUDA_ERROR_NOT_INITIALIZED.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _native_threads() -> int:
    """Those that a fork would strand. A trial fork first stops the pools that know of forks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (pid := os.fork()):
            os._exit(0)
    os.waitpid(pid, 0)
    return len(os.listdir("/proc/self/task")) - 1


def fork_hazard() -> str | None:
    if cuda_initialised():
        return "an import initialised CUDA"
    if others := [t.name for t in threading.enumerate() if t is not threading.main_thread()]:
        return f"an import started Python threads ({', '.join(others[:3])})"
    # An OpenMP pool that has run once hangs in the child of a fork.
    pool = torch.get_num_threads() - 1
    if pool and _native_threads() >= pool:
        return "an import started native threads, as a parallel torch operation does"
    return None


def serve_store(listener: int) -> NoReturn:
    with socket.socket(fileno=os.dup(listener)) as sock:
        host, port = sock.getsockname()[:2]
    with no_dns():
        _store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
        )
    while True:
        signal.pause()


def _keep_operators_registered() -> None:
    """At exit torch unregisters its operators, which costs a fork as much as its whole start."""
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        if (target := finalizer.peek()) and isinstance(target[0], torch.library.Library):
            finalizer.atexit = False


def _wind_down(action: Action) -> None:
    """What the interpreter does on exit and users rely on, without its slow teardown of modules."""
    if action == Action.SCRIPT:
        threading._shutdown()  # type: ignore[attr-defined]  # Joins threads and executors.
    _keep_operators_registered()
    atexit._run_exitfuncs()
    files = [each for each in gc.get_objects() if issubclass(type(each), _FILE)]
    # A compressed file writes its end only when closed, and then into one of the other files.
    packed = [file for file in files if type(file).__module__ in ("gzip", "bz2", "lzma")]
    for method, chosen in (
        ("flush", files),
        ("close", packed),
        ("flush", [*files, sys.stdout, sys.stderr]),
    ):
        for file in chosen:
            with contextlib.suppress(Exception):
                getattr(file, method)()
    ctypes.CDLL(None).fflush(None)


def serve_rank(steps: int, side: int) -> NoReturn:
    # A fork copies the generators' state; Python's own reseeds itself.
    numpy.random.seed()
    if torch.initial_seed() == _SEED_AT_IMPORT:
        torch.default_generator.seed()
    faulthandler.enable(all_threads=False)
    runtime = Runtime(socket.socket(fileno=steps), socket.socket(fileno=side))
    runtime.wind_down = _wind_down
    runtime.on_lost = lambda: os.kill(os.getpid(), signal.SIGKILL)
    try:
        runtime.run()
    except SystemExit as error:  # From a signal handler of the user's, between steps.
        _wind_down(Action.LEAVE)
        os._exit(exit_status(error))
    os._exit(0)
