"""Finds the gloo and store connections of a hosted rank, so that an abort can cut them.

gloo's `abort()` does not wake a blocked thread, but the end of its connection does. torch offers no
way to reach those sockets, so they are found among those that appeared while the rank was making
its groups: the store's by their other end, and gloo's because gloo's own event loop watches them.

A rank that waits for a peer to dial has no connection to cut yet, so it is first given one.
"""

import contextlib
import os
import re
import socket
import stat
import struct
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...protocol.messages import Address
from ...system import log

#: All that a peer says when it dials gloo: which of the listener's pairs it is, counted from 0.
_PAIR_NUMBER = struct.Struct("n")
_DIAL_LIMIT = 0.1
_EPOLL = "anon_inode:[eventpoll]"
_WATCHED = re.compile(r"(?m)^tfd:.* ino:([0-9a-f]+)")


class GlooSockets:
    def __init__(self) -> None:
        #: The address of the group's store, once it is known.
        self.store: Address | None = None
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
        """End the connections' input. Their owners then fail, and close them.

        Not their output: gloo queues a send that fails, and leaves its sender to time out.
        """
        with self._lock:
            sockets = _sockets()
            self._note(sockets)
            made = {inode: fd for inode, fd in sockets.items() if inode in self._made}
        of_gloo = {inode for _, watched in _loops_of_gloo(made) for inode in watched}
        for inode in (of_gloo | made.keys()) & sockets.keys():
            # A listener, or closed.
            with contextlib.suppress(OSError, ValueError), _borrowed(sockets[inode], inode) as sock:
                host, port = sock.getpeername()[:2]
                if inode in of_gloo or (str(host).removeprefix("::ffff:"), port) == self.store:
                    sock.shutdown(socket.SHUT_RD)

    def dial_as_peers(self, size: int) -> None:
        """Dial the gloo group of `size` that is being made, as each of its peers, and hang up."""
        with self._lock:
            sockets = _sockets()
            fresh = set() if self._before is None else sockets.keys() - self._before
        for listener, _ in _loops_of_gloo({inode: sockets[inode] for inode in fresh}):
            with log.ignoring("dial gloo in a peer's place", OSError):
                # gloo waits for the lowest that is missing, and fails only when it has come.
                for pair in reversed(range(size)):
                    with socket.create_connection(listener, _DIAL_LIMIT) as sock:
                        sock.sendall(_PAIR_NUMBER.pack(pair), socket.MSG_NOSIGNAL)

    def _note(self, sockets: dict[int, int]) -> None:
        if self._before is not None:
            self._made |= sockets.keys() - self._before


def _sockets() -> dict[int, int]:
    """A descriptor for each of this process's sockets, by inode."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # Closed since the listing.
            status = os.fstat(fd)
            if stat.S_ISSOCK(status.st_mode):
                found[status.st_ino] = fd
    return found


@contextlib.contextmanager
def _borrowed(fd: int, inode: int) -> Iterator[socket.socket]:
    # The number may have been closed and reused, so check and act on a copy that can't change.
    copy = os.dup(fd)
    try:
        if os.fstat(copy).st_ino != inode:
            raise OSError("the socket has been closed")
        # SOCK_NONBLOCK stops Python from applying a default timeout to a socket it does not own.
        sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, copy)
        try:
            yield sock
        finally:
            sock.detach()
    finally:
        os.close(copy)


def _loops_of_gloo(made: Mapping[int, int]) -> Iterator[tuple[Address, set[int]]]:
    """For each of gloo's loops whose listener is among `made`: its address, and what it watches.

    Unlike those of Python, libuv and gRPC, gloo's epoll is inheritable.
    """
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # Closed since the listing.
            if os.get_inheritable(fd) and os.readlink(f"/proc/self/fd/{fd}") == _EPOLL:
                listing = Path(f"/proc/self/fdinfo/{fd}").read_text()
                watched = {int(inode, 16) for inode in _WATCHED.findall(listing)}
                for inode in watched & made.keys():
                    with contextlib.suppress(OSError):  # Likewise.
                        if listener := _listener_of_gloo(made[inode], inode):
                            yield listener, watched


def _listener_of_gloo(fd: int, inode: int) -> tuple[str, int] | None:
    """Unlike Python's and servers', gloo's is inheritable and bound to a single address."""
    with _borrowed(fd, inode) as sock:
        family = sock.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)
        listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if listens and family in (socket.AF_INET, socket.AF_INET6) and os.get_inheritable(fd):
            address, port = sock.getsockname()[:2]
            return None if address in ("0.0.0.0", "::") else (address, port)
    return None
