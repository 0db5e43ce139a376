"""Abstract Unix sockets between one user's processes. They leave no file behind."""

import hashlib
import os
import socket

from .syscalls import is_same_user


def name_for(*identity: object) -> str:
    """Differs between users, and between containers that share a network but not their pids."""
    own = os.geteuid(), os.readlink("/proc/self/ns/pid"), identity
    return f"coordinator.{hashlib.blake2s(ascii(own).encode(), digest_size=12).hexdigest()}"


def listen(name: str) -> socket.socket:
    """Raises `OSError` if another process has the name."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0{name}")
        listener.listen(4096)
    except OSError:
        listener.close()
        raise
    return listener


def connect(name: str, limit: float) -> socket.socket:
    """Raises `ConnectionRefusedError` if nobody listens. Each use of the socket has the `limit`."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(limit)
        sock.connect(f"\0{name}")
        if not is_same_user(sock):
            raise PermissionError(f"another user listens at @{name}")
    except OSError:
        sock.close()
        raise
    return sock
