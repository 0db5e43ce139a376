"""The Linux calls that the standard library lacks."""

import contextlib
import ctypes
import fcntl
import os
import re
import select
import signal
import struct
from collections.abc import Iterable

from .syscalls import pidfd_open

_libc = ctypes.CDLL(None, use_errno=True)
#: How long a sweep spares the processes that `cleans_up` recognises. torch's first waits for 2 s.
CLEANUP_LIMIT = 3.0
#: multiprocessing's, loky's, and torch's under the "file_system" sharing strategy.
_CLEANER = re.compile(rb"\0-c\0from [\w.]+\.resource_tracker import main|^torch_shm_manager\0")
_PR_SET_PDEATHSIG, _PR_GET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 3, 15, 36
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3


def become_subreaper() -> None:
    """Orphans among our descendants become our children, so `setsid` is no way out."""
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def die_with(agent: int) -> None:
    """Have the kernel kill this process when the agent dies, even if its keeper has died too.

    It watches the present parent, so a forked process first waits for its go-between to exit.
    """
    if (parent := os.getppid()) != agent:
        with contextlib.suppress(ProcessLookupError), open(pidfd_open(parent), "rb") as pidfd:
            exited = select.poll()
            exited.register(pidfd, select.POLLIN)
            while os.getppid() != agent and not exited.poll(1000):
                os.kill(agent, 0)  # Raises if the agent has gone, and `parent` is whoever took us.
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != agent:
        os._exit(1)


def cleans_up(pid: int) -> bool:
    """Whether it is a helper that removes shared memory once its users have died."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return bool(_CLEANER.search(file.read(4096)))
    except OSError:
        return False


def set_name(name: str) -> None:
    """The name that `ps` and `top` show."""
    _libc.prctl(_PR_SET_NAME, name.encode()[:15], 0, 0, 0)


def is_dumpable() -> bool:
    """Whether processes of our own user may open our descriptors through /proc."""
    return bool(_libc.prctl(_PR_GET_DUMPABLE, 0, 0, 0, 0) == 1)


def _stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat from the third on; none if the process is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def children() -> set[int]:
    """The children of our main thread, which is the only one that makes or inherits any."""
    me = os.getpid()
    try:
        with open(f"/proc/{me}/task/{me}/children") as file:
            return set(map(int, file.read().split()))
    except FileNotFoundError:  # A kernel without CONFIG_PROC_CHILDREN.
        pids = filter(str.isdigit, os.listdir("/proc"))
        return {int(pid) for pid in pids if _stat(pid)[1:2] == [b"%d" % me]}


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    """Only for a child that we have not reaped: its pid can't have been reused."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_all(pids: Iterable[int], elapsed: float) -> None:
    """One round of a sweep that began `elapsed` seconds ago."""
    for pid in pids:
        if elapsed >= CLEANUP_LIMIT or not cleans_up(pid):
            kill(pid)


def reap() -> list[tuple[int, int]]:
    """The pid and status of each child that has died, negative for a signal."""
    reaped = []
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            reaped.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return reaped


def foreign_status(pid: int, pidfd: int) -> int | None:
    """How a process that is not our child ended: from its zombie, or from Linux 6.15 on."""
    fields = _stat(pid)
    if fields and fields[0] == b"Z":
        return os.waitstatus_to_exitcode(int(fields[49]))
    with contextlib.suppress(OSError):
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
        mask, status = struct.unpack("Q52xi", info)
        if mask & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None
