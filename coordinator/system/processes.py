"""Parents and children: adopting, killing, reaping, and waiting for a death."""

import contextlib
import ctypes
import fcntl
import os
import re
import select
import signal
import struct
import traceback
from collections.abc import Iterable, Iterator

from .procfs import read, scan_for_children, stat_fields
from .syscalls import pidfd_open, prctl

#: How long a sweep spares the processes that `cleans_up` recognises. torch's first waits for 2 s.
CLEANUP_LIMIT = 3.0
#: Schedulers warn a job with these, and it goes on.
FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
#: Schedulers send these to every process of a job. They are meant for the caller and the ranks.
JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, *FORWARDED_SIGNALS)
#: multiprocessing's, loky's, and torch's under the "file_system" sharing strategy.
_CLEANER = re.compile(r"\0-c\0from [\w.]+\.resource_tracker import main|^torch_shm_manager\0")
_PR_SET_PDEATHSIG, _PR_GET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 3, 15, 36
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3


def become_subreaper() -> None:
    """Orphans among our descendants become our children, so `setsid` is no way out."""
    if prctl(_PR_SET_CHILD_SUBREAPER, 1):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


def wait_for_exit(pid: int, seconds: float | None) -> bool:
    """Whether it ended in time. It need not be our child."""
    try:
        with open(pidfd_open(pid), "rb") as pidfd:
            poller = select.poll()
            poller.register(pidfd, select.POLLIN)
            return bool(poller.poll(None if seconds is None else 1000 * seconds))
    except ProcessLookupError:
        return True


def die_with(agent: int) -> None:
    """Have the kernel kill this process when the agent dies, even if its keeper has died too.

    It watches the present parent, so a forked process first waits for the one that forked it.
    """
    parent = os.getppid()
    with contextlib.suppress(ProcessLookupError):  # The agent has gone, as the last check finds.
        while os.getppid() != agent and not wait_for_exit(parent, 1):
            os.kill(agent, 0)  # If it has gone, `parent` is whoever adopted us, and will not exit.
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != agent:
        os._exit(1)


def cleans_up(pid: int) -> bool:
    """Whether it is a helper that removes shared memory once its users have died."""
    return bool(_CLEANER.search(read(f"/proc/{pid}/cmdline")))


def set_name(name: str) -> None:
    """The name that `ps` and `top` show."""
    prctl(_PR_SET_NAME, name.encode()[:15])


def is_dumpable() -> bool:
    """Whether processes of our own user may open our descriptors through /proc."""
    return prctl(_PR_GET_DUMPABLE) == 1


def children() -> set[int]:
    """The children of our main thread, which is the only one that makes or inherits any."""
    me = os.getpid()
    try:
        with open(f"/proc/{me}/task/{me}/children") as file:
            return set(map(int, file.read().split()))
    except FileNotFoundError:  # A kernel without CONFIG_PROC_CHILDREN.
        return set(scan_for_children(me))


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    """Only for a child that we have not reaped: its pid can't have been reused."""
    with contextlib.suppress(ProcessLookupError, PermissionError):  # Gone, or left as a survivor.
        os.kill(pid, number)


def kill_all(pids: Iterable[int], elapsed: float) -> None:
    """One round of a sweep that began `elapsed` seconds ago."""
    for pid in pids:
        if elapsed >= CLEANUP_LIMIT or not cleans_up(pid):
            kill(pid)


def reap() -> list[tuple[int, int]]:
    """The pid and status of each child that has died, negative for a signal."""
    reaped = []
    with contextlib.suppress(ChildProcessError):  # No child is left.
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            reaped.append((child[0], os.waitstatus_to_exitcode(child[1])))
    return reaped


def foreign_status(pid: int, pidfd: int) -> int | None:
    """How a process that is not our child ended: from its zombie, or from Linux 6.15 on."""
    fields = stat_fields(pid)
    if fields[:1] == ["Z"]:
        return os.waitstatus_to_exitcode(int(fields[49]))
    with contextlib.suppress(OSError):  # An older kernel.
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
        mask, status = struct.unpack("Q52xi", info)
        if mask & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    """Ends a forked process with its block, so that it never returns into its parent's code."""
    try:
        yield
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
