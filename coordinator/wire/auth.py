"""Connections on which both ends prove that they know a secret before anything is unpickled.

The listener sends a nonce. The dialler answers with its own nonce and a MAC over both, and the
listener with another MAC. Traffic after that is neither signed nor encrypted.
"""

import asyncio
import hmac
import os
import socket
from collections.abc import Callable

from ..system.network import family_of, keep_alive
from .acceptor import Acceptor

#: A host and port, or the name of an abstract Unix socket.
Endpoint = tuple[str, int] | bytes
_SIZE = 32
_REFUSAL = b"wrong secret".ljust(_SIZE)
#: Bounds the descriptors that silent strangers can hold; the oldest gives way.
_MAX_UNPROVEN = 128


class WrongSecret(ConnectionError):
    """The listener has turned our proof down."""


def listen(host: str | None, port: int = 0) -> tuple[socket.socket, Endpoint]:
    """By default the kernel picks the port. Without a `host`, on an abstract Unix socket."""
    if host is not None:
        sock = socket.create_server((host, port), family=family_of(host), backlog=4096)
        return sock, (host, sock.getsockname()[1])
    sock = socket.socket(socket.AF_UNIX)
    name = b"\0coordinator-" + os.urandom(12).hex().encode()
    sock.bind(name)
    sock.listen(4096)
    return sock, name


def is_listening(endpoint: Endpoint) -> bool:
    """For an endpoint on this host, where the kernel answers at once."""
    with socket.socket(_family(endpoint)) as sock:
        sock.settimeout(1)
        return sock.connect_ex(endpoint) == 0


def _family(endpoint: Endpoint) -> socket.AddressFamily:
    return socket.AF_UNIX if isinstance(endpoint, bytes) else family_of(endpoint[0])


def _prepare(sock: socket.socket) -> None:
    sock.setblocking(False)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _mac(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


async def _receive(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        part = await asyncio.get_running_loop().sock_recv(sock, size - len(data))
        if not part:
            raise ConnectionError("the other end closed the connection during the handshake")
        data += part
    return data


def notice_silence(sock: socket.socket, seconds: float, idle: int | None = None) -> None:
    """Have the kernel break a TCP connection on which the other kernel stops answering.

    Probes begin after `idle` seconds, early enough that one lost probe breaks nothing.
    """
    seconds = min(max(seconds, 1), 3600)
    keep_alive(sock, idle or max(int(seconds / 2), 1), 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))


async def dial(endpoint: Endpoint, secret: bytes, silence: float | None = None) -> socket.socket:
    """A proven, non-blocking connection. The caller sets the time limit.

    `silence` limits how long the other *host* may stay silent over TCP, now and later. It does not
    limit a listener that is slow to answer.
    """
    sock = socket.socket(_family(endpoint))
    try:
        _prepare(sock)
        if silence is not None:
            notice_silence(sock, silence)
        await asyncio.get_running_loop().sock_connect(sock, endpoint)
        theirs, ours = await _receive(sock, _SIZE), os.urandom(_SIZE)
        sock.send(ours + _mac(secret, b"dial", theirs + ours), socket.MSG_NOSIGNAL)
        proof = await _receive(sock, _SIZE)
        if proof == _REFUSAL:
            raise WrongSecret("the other end has another secret")
        if not hmac.compare_digest(proof, _mac(secret, b"listen", theirs + ours)):
            raise ConnectionError("the other end does not know the group's secret")
    except BaseException:
        sock.close()
        raise
    return sock


class AuthListener(Acceptor):
    """Owns a listening socket, and passes on only the connections that prove the secret.

    With `refused`, which gets its address, a dialler whose proof is wrong is told so.
    """

    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        admit: Callable[[socket.socket], None],
        refused: Callable[[str], None] | None = None,
    ) -> None:
        self._secret, self._refused = secret, refused
        super().__init__(listener, _MAX_UNPROVEN, self._challenge, admit)

    async def _challenge(self, sock: socket.socket) -> None:
        # No time limit: a dialler that is stopped or holds its GIL is still one of ours.
        _prepare(sock)
        ours = os.urandom(_SIZE)
        sock.send(ours, socket.MSG_NOSIGNAL)
        answer = await _receive(sock, 2 * _SIZE)
        nonces = ours + answer[:_SIZE]
        if not hmac.compare_digest(answer[_SIZE:], _mac(self._secret, b"dial", nonces)):
            if self._refused:
                self._refused(sock.getpeername()[0])
                sock.send(_REFUSAL, socket.MSG_NOSIGNAL)
            raise ConnectionError("wrong secret")
        sock.send(_mac(self._secret, b"listen", nonces), socket.MSG_NOSIGNAL)
