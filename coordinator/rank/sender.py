"""Writes a rank's messages to its agent, each one whole."""

import errno
import socket
import threading
from collections.abc import Sequence

from ..system.reentry import Reentry
from ..system.threads import daemon_thread
from ..wire.frames import Buffer, encode

#: A Unix socket takes this much in one piece or not at all.
_ATOMIC = 32 << 10


class Sender:
    """For any thread, and for a signal handler that interrupts a send.

    Handlers run on the main thread, between any two system calls, and may send or raise. So that
    thread writes only frames that take one call, and has another write the rest. A handler's
    message follows the one that it interrupts: if it waited, a timer's would nest without end.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._lock = threading.Lock()
        self._reentry = Reentry()

    def send(self, message: object) -> None:
        self._reentry.run(self._send, encode(message))

    def _send(self, pieces: Sequence[Buffer]) -> None:
        small = len(pieces) == 1 and len(pieces[0]) <= _ATOMIC
        if small or threading.current_thread() is not threading.main_thread():
            self._write(pieces)
            return
        writer = daemon_thread("send", self._write, pieces)
        try:
            writer.start()
        except RuntimeError:  # Out of threads, which may be the very thing to report.
            self._write(pieces)
        else:
            writer.join()

    def _write(self, pieces: Sequence[Buffer]) -> None:
        with self._lock:
            try:
                for piece in pieces:
                    self._sock.sendall(piece, socket.MSG_NOSIGNAL)
            except OSError as error:
                # The side thread sees a hang-up too. Any other error is a signal handler's.
                if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EBADF):
                    raise
