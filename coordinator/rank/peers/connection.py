"""The sending end for one peer: dials on first use, and again after a drop."""

import asyncio
import contextlib
import socket
import threading
from collections import deque
from functools import partial

from ...model.errors import unreachable
from ...protocol.delivery import Outbox
from ...protocol.messages import Address
from ...system import log
from ...system.executors import call_soon, in_thread
from ...wire.auth import dial
from ...wire.channel import hang_up
from ...wire.frames import Buffer, Reader, encode
from .credit import Credit
from .messages import LocalEnd, PeerMessage

#: A peer is given up only after this many tries, in case it was we who were held up.
_TRIES = 3
#: Lets the coordinator notice a silent host first: it knows better whom to blame.
_MARGIN = 0.5
#: A peer that reads nothing for this long is not waited for: its message is copied instead.
_STALL = 0.003


class BorrowedFrame:
    """A message whose buffers are the user's, who has them back when the sending call returns."""

    def __init__(self) -> None:
        self.pieces: list[Buffer] = []
        self.number = 0
        #: The connection's count of bytes once it is written; 0 if it is behind other messages.
        self.end = 0
        #: Released when the peer has it.
        self.arrived = threading.Lock()
        self.arrived.acquire()


class PeerConnection:
    """`send` works on any thread, and writes there to save a thread switch. The rest is the loop's.

    No call under the lock blocks: the socket is non-blocking.
    """

    def __init__(self, local: LocalEnd, peer: int, credit: Credit) -> None:
        self._local, self._loop, self._rank = local, local.loop, local.identity.rank
        self._peer = peer
        self._credit = credit
        self._lock = threading.Lock()
        self._outbox: Outbox[list[Buffer]] = Outbox()
        self._unsent: deque[Buffer] = deque()
        #: Bytes written: of the first unsent piece, and in all.
        self._offset = self._written = 0
        #: The latest that was first in line.
        self._borrowed: BorrowedFrame | None = None
        self._sock: socket.socket | None = None
        self._address: Address | None = None
        self._dialling = False
        #: The peer has said, on this connection, where to go on from.
        self._resumed = False
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def send(self, message: PeerMessage, kept: list[bool], borrowed: BorrowedFrame | None) -> None:
        """Sets `kept[0]` at the moment from which the message will arrive."""
        with self._lock:
            frame = encode((number := self._outbox.next_number, message))
            if borrowed:
                borrowed.pieces, borrowed.number = frame, number
                if self._resumed and not self._unsent:
                    borrowed.end, self._borrowed = self._written + sum(map(len, frame)), borrowed
            self._outbox.keep(frame)
            kept[0] = True
            if self._sock is None:
                self._want_connection()
            elif self._resumed:
                idle = not self._unsent
                self._unsent.extend(frame)
                if idle and not self._write(self._sock):
                    call_soon(self._loop, self._flush)

    def wait_while_reading(self, frame: BorrowedFrame) -> None:
        """Until the peer has it, or pauses. Not behind other messages, which would take longer."""
        written = None
        while frame.end and written != (now := min(self._written, frame.end)):
            written = now
            if frame.arrived.acquire(timeout=_STALL):
                return

    def copy_if_kept(self, frame: BorrowedFrame) -> None:
        if self._outbox.acknowledged >= frame.number:
            return
        copies: dict[int, Buffer] = {id(piece): bytearray(piece) for piece in frame.pieces}
        with self._lock:
            self._unsent = deque([copies.get(id(piece), piece) for piece in self._unsent])
            frame.pieces[:] = copies.values()  # The outbox has this very list.

    def reconnect(self) -> None:
        """After a `send` that was cut short. A new connection starts with all that is kept."""
        with self._lock:
            if self._sock is None:
                self._want_connection()
            else:
                self._break_off(self._sock)

    def close(self) -> None:
        with self._lock:
            self._closed, self._borrowed = True, None
            self._outbox.kept.clear()
            self._disconnect()
        if self._task is not None:
            self._task.cancel()

    def _want_connection(self) -> None:
        if not self._dialling:
            call_soon(self._loop, self._start_dialling)

    def _start_dialling(self) -> None:
        with self._lock:
            wanted = not (self._closed or self._dialling or self._sock)
            self._dialling |= wanted
        if wanted:
            self._task = self._loop.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            look_up = partial(self._local.lookup, self._peer)
            self._address = self._address or await in_thread("peer-lookup", look_up)
            sock = await self._dial(self._address)
        except Exception as error:
            self._local.fail(error)
            return
        with self._lock:
            self._sock, self._dialling, self._resumed = sock, False, False
            self._unsent.extend(encode(self._rank))
        self._loop.add_reader(sock, self._read, sock, Reader())
        self._flush()

    async def _dial(self, address: Address) -> socket.socket:
        """The handshake has no limit: a peer that holds its GIL is slow, not unreachable."""
        settings, began, tries = self._local.settings, self._loop.time(), 0
        limit = settings.spec.timeouts.heartbeat
        while True:
            try:
                return await dial(address, settings.secret, limit / _TRIES)
            except OSError as error:
                tries += 1
                log.debug("could not dial a peer", peer=self._peer, error=error)
                if tries >= _TRIES and self._loop.time() - began >= limit + _MARGIN:
                    raise unreachable(
                        f"rank {self._rank} could not reach rank {self._peer} at "
                        f"{address[0]} port {address[1]} for {limit:g} s "
                        f"(Timeouts.heartbeat): {error}",
                        sorted((self._rank, self._peer)),
                    ) from error
            await asyncio.sleep(min(0.002 * tries**2, 0.25))

    def _read(self, sock: socket.socket, reader: Reader) -> None:
        try:
            acknowledgements = reader.read(sock.recv_into)
        except BlockingIOError:
            return
        except (EOFError, OSError):
            with self._lock:
                self._disconnect()
                if self._outbox.kept or self._credit.owed:
                    self._want_connection()
            return
        if acknowledgements:
            received, freed = acknowledgements[-1]
            with self._lock:
                self._outbox.acknowledge(received)
                if (borrowed := self._borrowed) and borrowed.number <= received:
                    self._borrowed = None
                    borrowed.arrived.release()
            self._credit.restore(freed)
            if not self._resumed:
                self._resume()

    def _resume(self) -> None:
        """Only now, so that even short-lived connections carry something new."""
        with self._lock:
            self._resumed = True
            for frame in self._outbox.kept:
                self._unsent.extend(frame)
        self._flush()

    def _disconnect(self) -> None:
        if self._sock is not None:
            self._loop.remove_reader(self._sock)
            self._loop.remove_writer(self._sock)
            hang_up(self._sock)
            self._sock, self._offset = None, 0
            self._unsent.clear()

    def _flush(self) -> None:
        with self._lock:
            if self._sock is None:
                return
            if self._write(self._sock):
                self._loop.remove_writer(self._sock)
            else:
                self._loop.add_writer(self._sock, self._flush)

    def _write(self, sock: socket.socket) -> bool:
        """Whether there is nothing more to write."""
        unsent = self._unsent
        try:
            while unsent:
                rest = memoryview(unsent[0])[self._offset :] if self._offset else unsent[0]
                count = sock.send(rest, socket.MSG_NOSIGNAL)
                self._written += count
                if count < len(rest):
                    self._offset += count
                    return False
                self._offset = 0
                unsent.popleft()
        except BlockingIOError:
            return False
        except OSError as error:
            if not error.errno:  # A signal handler's, such as TimeoutError().
                raise
            self._break_off(sock)
        return True

    def _break_off(self, sock: socket.socket) -> None:
        """Nothing may follow half a frame. The reader sees the end, and dials again."""
        with contextlib.suppress(OSError):  # It is broken already.
            sock.shutdown(socket.SHUT_RDWR)
        self._offset = 0
        self._unsent.clear()
