"""A framed connection on an asyncio loop, whose `send` never blocks."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from .frames import Buffer, Reader, encode


def hang_up(sock: socket.socket) -> None:
    """Close for good: without the shutdown, a forked copy would keep the connection open."""
    with contextlib.suppress(OSError):  # Not connected any more.
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


def tell(sock: socket.socket, message: object) -> None:
    """One of the few short messages on a connection that no loop reads."""
    with contextlib.suppress(OSError):  # The other end has gone, and needs no telling.
        sock.send(b"".join(encode(message)), socket.MSG_NOSIGNAL)


class Channel:
    """Use it on its loop's thread only. `on_close` runs once, and only if the other end closes."""

    def __init__(
        self, sock: socket.socket, on_message: Callable[[Any], None], on_close: Callable[[], None]
    ) -> None:
        sock.setblocking(False)
        self._sock = sock
        self._fd = sock.fileno()
        self.on_message = on_message
        self.on_close = on_close
        self._reader = Reader()
        self._unsent: deque[Buffer] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, self._read)
        self.closed = False
        #: It was closed by the other host's silence, not by a process there.
        self.timed_out = False
        #: Bytes have arrived, if only part of a message. Whoever reads this resets it.
        self.spoke = False
        #: Bytes that the kernel has not taken yet.
        self.backlog = 0

    def send(self, message: object) -> None:
        self.send_frame(encode(message))

    def send_frame(self, pieces: Iterable[Buffer]) -> None:
        if self.closed:
            return
        idle = not self._unsent
        for piece in pieces:
            self._unsent.append(piece)
            self.backlog += len(piece)
        if idle and not self._write():
            self._loop.add_writer(self._fd, self._writable)

    def poll(self) -> None:
        """Deliver what has arrived, without waiting for the loop to notice it."""
        for _ in range(1024):
            if self.closed or not self._read():
                return

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self._unsent.clear()
            del self._reader  # It may hold half a huge message, and a cycle may hold us for long.
            self.backlog = 0
            hang_up(self._sock)

    def _read(self) -> bool:
        try:
            messages = self._reader.read(self._sock.recv_into)
        except BlockingIOError:
            return False
        except (EOFError, OSError) as error:
            self.timed_out = isinstance(error, OSError) and not isinstance(error, ConnectionError)
            self.close()
            self.on_close()
            return False
        self.spoke = True
        for message in messages:
            if not self.closed:
                self.on_message(message)
        return True

    def _writable(self) -> None:
        if self._write():
            self._loop.remove_writer(self._fd)

    def _write(self) -> bool:
        """Whether everything has gone."""
        unsent = self._unsent
        while unsent:
            try:
                count = self._sock.send(unsent[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            except OSError:
                # The reader reports the loss, after the other end's last messages.
                unsent.clear()
                self.backlog = 0
                break
            self.backlog -= count
            piece = unsent.popleft()
            if count < len(piece):
                unsent.appendleft(memoryview(piece)[count:])
        return True
