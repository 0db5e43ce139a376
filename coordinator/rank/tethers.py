"""Finds the gloo and store connections of a hosted rank, so that an abort can cut them.

gloo's `abort()` does not wake a blocked thread, but the end of its connection does. torch offers no
way to reach those sockets, so they are recognised by two marks together: they appeared while the
rank was making its groups, and they carry a kernel timeout, which gloo and the store set and
Python, asyncio and gRPC do not.
"""

import contextlib
import os
import socket
import stat
import threading
from collections.abc import Iterator


class Tethers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made: set[int] = set()
        #: The sockets that existed when the window that is now open began.
        self._before: set[int] | None = None

    @contextlib.contextmanager
    def window(self) -> Iterator[None]:
        """Sockets that appear meanwhile may be the rank's."""
        with self._lock:
            self._before = set(_sockets())
        try:
            yield
        finally:
            with self._lock:
                self._note(_sockets())
                self._before = None

    def cut(self) -> None:
        """Shut the connections down. Their owners still close them."""
        with self._lock:
            sockets = _sockets()
            self._note(sockets)
            inodes = self._made & sockets.keys()
        for inode in inodes:
            with contextlib.suppress(OSError):
                _cut(sockets[inode], inode)

    def _note(self, sockets: dict[int, int]) -> None:
        if self._before is not None:
            self._made |= sockets.keys() - self._before


def _sockets() -> dict[int, int]:
    """A descriptor for each of this process's sockets, by inode."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found[status.st_ino] = fd
    return found


def _cut(fd: int, inode: int) -> None:
    # The number may have been closed and reused, so check and act on a copy that can't change.
    copy = os.dup(fd)
    try:
        if os.fstat(copy).st_ino != inode:
            return
        # SOCK_NONBLOCK stops Python from applying a default timeout to a socket it does not own.
        sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, copy)
        try:
            if any(sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16)):
                sock.shutdown(socket.SHUT_RDWR)
        finally:
            sock.detach()
    finally:
        os.close(copy)
