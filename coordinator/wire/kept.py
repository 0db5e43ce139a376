"""How a rank gets a kept file from its agent. Messages are packets on a Unix socket.

The rank asks with a byte, EARLY or LATE, and the file's name. It gets FILE with a descriptor, or
else BUILD. Then it sends FILE itself, and gets that back once the agent holds it; or it hangs up.
"""

import errno
import os
import socket
import struct

#: Whether it is asked for during the start, or after it.
EARLY, LATE = b"e", b"l"
FILE, BUILD = b"f", b"b"


def agent_address(group: str, host: int) -> bytes:
    return f"\0coordinator-keep.{group}.{host}".encode()


def packet_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send_packet(sock: socket.socket, data: bytes, *fds: int) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    sock.sendmsg([data], rights if fds else [], socket.MSG_NOSIGNAL)


def receive_packet(sock: socket.socket) -> tuple[bytes, list[int]]:
    """Empty once the other end has hung up."""
    data, fds, flags, _ = socket.recv_fds(sock, 256, 2)
    for fd in fds:
        os.set_inheritable(fd, False)
    if flags & socket.MSG_CTRUNC:
        for fd in fds:
            os.close(fd)
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return data, fds
