"""Linux calls that `os` and `signal` lack, always or in a build for old systems such as conda's."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal
import socket
import struct
from collections.abc import Iterator

_libc = ctypes.CDLL(None, use_errno=True)
#: From Linux 5.1 on, a new call has one number on x86, Arm, RISC-V, POWER and s390.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250, "s390x": 241}
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _MAP_FIXED, _MADV_POPULATE_READ = 1, 2, 0x10, 22
_MADV_HUGEPAGE = 14
_F_ADD_SEALS, _ALL_SEALS = 1033, 0xF
_PR_SET_TIMERSLACK, _PR_GET_TIMERSLACK = 29, 30
_CREDENTIALS = struct.Struct("iII")
_CLOCK_MONOTONIC = 1


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _syscall(*arguments: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, arguments)))


def pidfd_open(pid: int) -> int:
    return _syscall(_PIDFD_OPEN, pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def peer_of(sock: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end, by the kernel's word."""
    found = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(found)
    return pid, uid


def is_same_user(sock: socket.socket) -> bool:
    """Any user can reach an abstract address, or take one that is free."""
    return peer_of(sock)[1] == os.geteuid()


def resume_every(seconds: int) -> None:
    """Has the kernel send this process SIGCONT that often, so that it never stays stopped."""
    signal.signal(
        signal.SIGCONT, lambda *_: None
    )  # A timer whose signal is ignored may not repeat.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCONT])
    timers = _libc if hasattr(_libc, "timer_create") else ctypes.CDLL("librt.so.1", use_errno=True)
    event, timer = struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.c_void_p()
    _checked(timers.timer_create(_CLOCK_MONOTONIC, event, ctypes.byref(timer)))
    _checked(timers.timer_settime(timer, 0, struct.pack("4l", seconds, 0, seconds, 0), None))


def memfd_create(name: str, *, sealable: bool = False) -> int:
    flags = _MFD_CLOEXEC | (_MFD_ALLOW_SEALING if sealable else 0)
    return _checked(_libc.memfd_create(name.encode(), flags))


def seal(memfd: int) -> None:
    """Nobody can change its bytes or its size any more."""
    fcntl.fcntl(memfd, _F_ADD_SEALS, _ALL_SEALS)


def map_privately(fd: int, size: int) -> mmap.mmap:
    """Copy-on-write, with its pages in place: that is cheaper than a fault for every few."""
    memory = mmap.mmap(fd, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError):  # Before Linux 5.14.
        memory.madvise(_MADV_POPULATE_READ)
    return memory


def prefer_huge_pages(buffer: bytearray) -> None:
    """For its pages that are not yet in use. A kernel without them refuses, which does no harm."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    skipped = -start % mmap.PAGESIZE
    whole_pages = ctypes.c_void_p(start + skipped), ctypes.c_size_t(len(buffer) - skipped)
    _libc.madvise(*whole_pages, _MADV_HUGEPAGE)


def return_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):  # glibc's.
        _libc.malloc_trim(0)


def prctl(option: int, argument: int | bytes = 0) -> int:
    """Negative for an error."""
    value = argument if isinstance(argument, bytes) else ctypes.c_long(argument)
    return int(_libc.prctl(option, value, *map(ctypes.c_long, (0, 0, 0))))


def tgkill(pid: int, thread: int, number: int) -> None:
    if hasattr(_libc, "tgkill"):  # From glibc 2.30.
        _checked(_libc.tgkill(pid, thread, number))
    else:
        _syscall(_TGKILL.get(os.uname().machine, -1), pid, thread, number)


@contextlib.contextmanager
def timer_slack(seconds: float) -> Iterator[None]:
    """Lets timeouts come this much late: now on this thread, and for good on those it starts."""
    before = prctl(_PR_GET_TIMERSLACK)
    prctl(_PR_SET_TIMERSLACK, round(seconds * 1e9))
    try:
        yield
    finally:
        prctl(_PR_SET_TIMERSLACK, max(before, 0))


def remap(memory: mmap.mmap, fd: int | None) -> None:
    """Puts a file's pages in the place of `memory`'s, or with None, zeroed private ones.

    `mmap.mmap(fd)` would keep a copy of the descriptor for as long as anything refers to it.
    """
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if fd is None else mmap.MAP_SHARED)
    access, size = mmap.PROT_READ | mmap.PROT_WRITE, ctypes.c_size_t(len(memory))
    # The low half of an address that is aligned to a page is never -1.
    if _libc.mmap(address, size, access, flags, -1 if fd is None else fd, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
