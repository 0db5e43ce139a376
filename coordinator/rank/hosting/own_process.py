"""The life of a process of ours that has torch: is it safe to fork, and what does it become."""

import ctypes
import faulthandler
import os
import signal
import socket
import sys
import threading
import warnings
from typing import NoReturn

import numpy.random
import torch
import torch.distributed as dist

from ...system.resolver import no_dns
from ...wire.exceptions import exit_status
from ..runtime import Runtime
from . import exiting

_SEED_AT_IMPORT = torch.initial_seed()
#: For the threads of a rank that exits between steps. Its group fails, and is waiting to hear.
_UNASKED_EXIT_LIMIT = 1.0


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


def serve_rank(steps: int, side: int, inherited: exiting.TemplateState) -> NoReturn:
    # A fork copies the generators' state; Python's own reseeds itself.
    numpy.random.seed()
    if torch.initial_seed() == _SEED_AT_IMPORT:
        torch.default_generator.seed()
    faulthandler.enable(all_threads=False)
    runtime = Runtime(socket.socket(fileno=steps), socket.socket(fileno=side))
    runtime.on_lost = lambda: os.kill(os.getpid(), signal.SIGKILL)
    try:
        runtime.run()
    except SystemExit as error:  # From a signal handler of the user's, between steps.
        runtime.exit_status = exit_status(error)
        exiting.join_threads(_UNASKED_EXIT_LIMIT)
        exiting.run_exit_hooks()

    def release() -> None:
        runtime.ctx.worker = None
        runtime.ctx.state.clear()

    exiting.finalize(runtime.exit_status, inherited, release)


def forget_resource_tracker() -> None:
    """In a fork. One that an import started would clean up only when the template ends."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    if module and (tracker := module._resource_tracker)._fd is not None:
        os.close(tracker._fd)
        tracker._fd = tracker._pid = None
