"""Holds the memory files that one group's ranks keep, also after that group has ended.

Groups that run at once have an agent each, and these find each other's files by name. A file's name
is an abstract address, and whoever binds it has the right to build. Once the file is whole, every
holder has a copy of both descriptors, and any of them answers there. So the kernel does the
counting: name and memory go with their last holder, however that ends.
"""

import asyncio
import contextlib
import errno
import os
import socket
from typing import NamedTuple

from ..system import log
from ..system.executors import until_readable
from ..system.syscalls import is_same_user
from ..wire import kept
from ..wire.channel import hang_up

_RETRY = 0.02


class _HeldFile(NamedTuple):
    listener: socket.socket
    fd: int
    #: It was first asked for after the group's start.
    late: bool


class KeptFiles:
    def __init__(self, group: str, host: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._files: dict[bytes, _HeldFile] = {}
        self._listener = _listen(kept.agent_address(group, host))
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop.add_reader(self._listener, self._accept_rank)

    def trim(self) -> None:
        """Lets go of what was kept during the start."""
        for name in [name for name, file in self._files.items() if not file.late]:
            self._drop(name)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        for name in list(self._files):
            self._drop(name)

    def _drop(self, name: bytes) -> None:
        file = self._files.pop(name)
        self._loop.remove_reader(file.listener)
        file.listener.close()  # Not shut down: other holders may have it.
        os.close(file.fd)

    def _accept_rank(self) -> None:
        if sock := _accept(self._listener):
            self._tasks.add(task := self._loop.create_task(self._serve_rank(sock)))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: hang_up(sock))

    async def _serve_rank(self, rank: socket.socket) -> None:
        with log.ignoring("keep a file", OSError):  # The rank raises, since it gets no answer.
            request, _ = await _receive(rank)
            when, name = request[:1], request[1:]
            if name and name not in self._files and (found := await _obtain(name, rank)):
                self._hold(name, _HeldFile(*found, when == kept.LATE))
            if file := self._files.get(name):
                kept.send_packet(rank, kept.FILE, file.fd)

    def _hold(self, name: bytes, file: _HeldFile) -> None:
        if name in self._files:  # Two threads have asked at once.
            self._drop(name)
        self._files[name] = file
        self._loop.add_reader(file.listener, _share, file)


def _listen(address: bytes) -> socket.socket:
    with contextlib.ExitStack() as on_error:
        sock = on_error.enter_context(kept.packet_socket())
        sock.bind(address)
        sock.listen(1024)
        sock.setblocking(False)
        on_error.pop_all()
    return sock


def _accept(listener: socket.socket) -> socket.socket | None:
    try:
        sock, _ = listener.accept()
    except (BlockingIOError, ConnectionError):  # Another holder was faster.
        return None
    if is_same_user(sock):
        sock.setblocking(False)
        return sock
    sock.close()
    return None


def _share(file: _HeldFile) -> None:
    if sock := _accept(file.listener):
        with sock, contextlib.suppress(OSError):  # It has given up waiting.
            kept.send_packet(sock, kept.FILE, file.listener.fileno(), file.fd)


async def _receive(sock: socket.socket) -> tuple[bytes, list[int]]:
    await until_readable(sock)
    return kept.receive_packet(sock)


async def _obtain(name: bytes, rank: socket.socket) -> tuple[socket.socket, int] | None:
    """The listener and the file, from a holder or else from the rank. None if its build fails.

    Another group's build is waited for. That group has a deadline, and so has the rank's.
    """
    address = b"\0coordinator-kept." + name
    while True:
        try:
            listener = _listen(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return await _have_built(listener, rank)
        if found := await _fetch(address):
            return found
        await asyncio.sleep(_RETRY)


async def _have_built(
    listener: socket.socket, rank: socket.socket
) -> tuple[socket.socket, int] | None:
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(listener)
        kept.send_packet(rank, kept.BUILD)
        if not (fds := (await _receive(rank))[1]):
            return None
        on_failure.pop_all()
    return listener, fds[0]


async def _fetch(address: bytes) -> tuple[socket.socket, int] | None:
    # Its last holder may go, or its build be cut short, at any moment.
    with kept.packet_socket() as sock, contextlib.suppress(BlockingIOError, ConnectionError):
        sock.setblocking(False)
        sock.connect(address)
        if not is_same_user(sock):
            raise PermissionError("another user has taken the file's name")
        if fds := (await _receive(sock))[1]:
            (listener := socket.socket(fileno=fds[0])).setblocking(False)
            return listener, fds[1]
    return None
