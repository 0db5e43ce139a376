"""What the template needs torch for: whether a fork is safe, and the store's process."""

import ctypes
import os
import signal
import socket
import sys
import threading
import warnings
from typing import NoReturn

import torch
import torch.distributed as dist

from ...system import procfs
from ...system.overrides import no_dns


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
    """How many threads a fork would strand. A trial fork stops the pools that know of forks."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (pid := os.fork()):
            os._exit(0)
    os.waitpid(pid, 0)
    return len(procfs.own_threads()) - 1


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


def forget_resource_tracker() -> None:
    """In a fork. One that an import started would clean up only when the template ends."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    if module and (tracker := module._resource_tracker)._fd is not None:
        os.close(tracker._fd)
        tracker._fd = tracker._pid = None


def serve_store(listener: int) -> NoReturn:
    with socket.socket(fileno=os.dup(listener)) as sock:
        host, port = sock.getsockname()[:2]
    with no_dns():
        _store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
        )
    while True:
        signal.pause()
