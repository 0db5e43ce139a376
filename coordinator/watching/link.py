"""A connection between two observers. Only typed data travels on it: no pickle, nothing that runs.

A message is its length, its index in `BETWEEN_HOSTS`, and its fields in MessagePack. One that does
not have exactly the declared types ends the connection.
"""

import asyncio
import contextlib
import hashlib
import hmac
import socket
import struct
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cache
from typing import Any, Self

import msgspec

from ..diagnosis.evidence import Evidence
from ..diagnosis.operations import Communicator
from ..diagnosis.questions import Inspected
from ..system import log
from ..system.network import keep_alive
from .messages import BETWEEN_HOSTS, LARGEST_JOB, Contact, JobMember, JobState, ObserverHello

_HEAD = struct.Struct("<IB")
#: The most bytes of a message, and of those that wait to be sent.
LONGEST = 128 << 20
#: To connect and exchange tokens.
GREETING_LIMIT = 5.0
#: The kernel gives a connection up when the other host has been silent for this long.
_SILENCE = 30
#: Begins the members of a group that are sent as a range.
_RANGE = -1


def _with_members(seen: Evidence, change: Callable[[Any], Sequence[int]]) -> Evidence:
    def changed(used: Communicator) -> Communicator:
        return used._replace(members=change(used.members))

    if seen.digests and (found := seen.digests.histories):
        histories = {key: each._replace(used=changed(each.used)) for key, each in found.items()}
        seen = seen._replace(digests=seen.digests._replace(histories=histories))
    if seen.log is None:
        return seen
    known = {key: changed(used) for key, used in seen.log.communicators.items()}
    return seen._replace(log=seen.log._replace(communicators=known))


def _in_evidence(message: Any, change: Callable[[Any], Sequence[int]]) -> Any:
    if isinstance(message, Inspected):
        return message._replace(evidence=tuple(_with_members(e, change) for e in message.evidence))
    if isinstance(message, JobMember) and message.final:
        return message._replace(final=_with_members(message.final, change))
    return message


def _packed(members: Sequence[int]) -> Sequence[int]:
    if isinstance(members, range):
        return _RANGE, members.start, members.stop, members.step
    return members


def _unpacked(members: list[int]) -> Sequence[int]:
    if members[:1] != [_RANGE]:
        return tuple(members)
    if len(spaced := range(*members[1:])) > LARGEST_JOB:
        raise ValueError("no group is that large")
    return spaced


def _in_unicode(value: Any) -> Any:
    """The same with escapes for the bytes of file names and messages that were no UTF-8."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_in_unicode(key): _in_unicode(each) for key, each in value.items()}
    return tuple(map(_in_unicode, value)) if isinstance(value, tuple | list) else value


def encode(message: object) -> bytes:
    fields = _in_evidence(message, _packed)
    try:
        body = msgspec.msgpack.encode(fields)
    except UnicodeEncodeError:
        body = msgspec.msgpack.encode(_in_unicode(fields))
    return _HEAD.pack(len(body), BETWEEN_HOSTS.index(type(message))) + body


@cache
def _decoder(tag: int) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(BETWEEN_HOSTS[tag])


def decode(tag: int, body: bytes) -> Any:
    """Raises for anything but a well-formed message."""
    return _in_evidence(_decoder(tag).decode(body), _unpacked)


def _proof(token: str, role: str) -> bytes:
    return hashlib.blake2s(f"{role} {token}".encode()).digest()


async def _expect(sock: socket.socket, expected: bytes) -> None:
    loop, got = asyncio.get_running_loop(), b""
    while len(got) < len(expected):
        if not (more := await loop.sock_recv(sock, len(expected) - len(got))):
            break
        got += more
    if not hmac.compare_digest(got, expected):
        raise ConnectionError("that is no observer of this job")


async def greet(sock: socket.socket, token: str) -> None:
    """For the end that listens. It speaks first, so that nobody writes to a reused port."""
    async with asyncio.timeout(GREETING_LIMIT):
        await asyncio.get_running_loop().sock_sendall(sock, _proof(token, "judge"))
        await _expect(sock, _proof(token, "observer"))


class ObserverLink:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.has_closed = asyncio.Event()
        sock = writer.get_extra_info("socket")
        self.address: str = sock.getpeername()[0].removeprefix("::ffff:")
        keep_alive(sock, _SILENCE // 3, _SILENCE // 6)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE)

    @classmethod
    async def accept(cls, sock: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=sock))

    @classmethod
    async def dial(cls, contact: Contact, introduction: ObserverHello) -> tuple[Self, JobState]:
        """Raises `OSError` unless that very observer answers, and takes this one into its job."""
        async with asyncio.timeout(GREETING_LIMIT), contextlib.AsyncExitStack() as on_error:
            reader, writer = await asyncio.open_connection(contact.address, contact.port)
            on_error.callback(writer.transport.abort)
            link, expected = cls(reader, writer), _proof(contact.token, "judge")
            with contextlib.suppress(EOFError):  # As any other wrong answer.
                if await reader.readexactly(len(expected)) == expected:
                    writer.write(_proof(contact.token, "observer") + encode(introduction))
                    if isinstance(state := await anext(link.messages(), None), JobState):
                        on_error.pop_all()
                        return link, state
        raise ConnectionError("no judge of this job has answered")

    def send(self, message: object) -> None:
        if self._writer.transport.get_write_buffer_size() > LONGEST:
            self._writer.transport.abort()
        if not self._writer.is_closing() and len(frame := encode(message)) <= LONGEST:
            self._writer.write(frame)

    async def messages(self) -> AsyncIterator[Any]:
        """Ends with the connection, or at the first thing that is no message."""
        while True:
            message = None
            with log.ignoring("read another observer's message", Exception):
                length, tag = _HEAD.unpack(await self._reader.readexactly(_HEAD.size))
                if length <= LONGEST:
                    message = decode(tag, await self._reader.readexactly(length))
            if message is None:
                return
            yield message

    def finish(self) -> None:
        """Sends the rest, and then nothing more. The other end closes when it has read it all."""
        with log.ignoring("end a connection", OSError):
            self._writer.write_eof()

    def close(self) -> None:
        self._writer.close()
        self.has_closed.set()
