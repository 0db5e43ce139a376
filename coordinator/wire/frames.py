"""Frames: a pickle, then the large buffers it refers to, which are never copied into it."""

import ctypes
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

from ..system.syscalls import prefer_huge_pages

_HEAD = struct.Struct("<QI")
_CHUNK = 1 << 16
#: Faulting in small pages takes longer than filling them.
_WORTH_HUGE_PAGES = 4 << 20
_new_bytearray = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)
Buffer = bytes | bytearray | memoryview


def encode(message: object) -> list[Buffer]:
    """The pieces of one frame. `pickle.PickleBuffer`s in the message travel beside the pickle."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, 5, buffer_callback=buffers.append)
    if not buffers:
        return [_HEAD.pack(len(body), 0) + body]
    views = [view.raw() for view in buffers]
    sizes = struct.pack(f"<{len(views)}Q", *(view.nbytes for view in views))
    return [_HEAD.pack(len(body), len(views)) + sizes + body, *filter(len, views)]


def _allocate(size: int) -> bytearray:
    """Uninitialised: zeroing is a pass for nothing, under the GIL, that would stall the loop."""
    buffer: bytearray = _new_bytearray(None, size)
    if size >= _WORTH_HUGE_PAGES:
        prefer_huge_pages(buffer)
    return buffer


class Reader:
    """Parses frames however the stream is cut up. It unpickles, so authenticate first."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._body = b""
        self._buffers: list[bytearray] = []
        #: What is left to fill of the current frame's buffers, last first.
        self._unfilled: list[memoryview] = []
        self._scratch = memoryview(bytearray(_CHUNK))

    def read(self, recv_into: Callable[[memoryview], int]) -> list[Any]:
        """Read once and return the messages that this completes. Raises EOFError at the end."""
        direct = bool(self._unfilled) and len(self._unfilled[-1]) >= _CHUNK
        target = self._unfilled[-1] if direct else self._scratch
        count = recv_into(target)
        if not count:
            raise EOFError
        if count > _HEAD.size and not (self._data or self._buffers):
            length, buffers = _HEAD.unpack_from(target)
            if count == _HEAD.size + length and not buffers:  # The usual case: one whole frame.
                return [pickle.loads(target[_HEAD.size : count])]
        if direct:
            self._advance(count)
        else:
            self._data += target[:count]
        messages: list[Any] = []
        while self._parse(messages):
            pass
        return messages

    def _advance(self, count: int) -> None:
        if rest := self._unfilled.pop()[count:]:
            self._unfilled.append(rest)

    def _parse(self, messages: list[Any]) -> bool:
        data = self._data
        if self._buffers:
            return self._fill(messages)
        if len(data) < _HEAD.size:
            return False
        length, count = _HEAD.unpack_from(data)
        start = _HEAD.size + 8 * count
        if len(data) < start + length:
            return False
        body = data[start : start + length]
        if count:
            sizes = struct.unpack_from(f"<{count}Q", data, _HEAD.size)
            self._body, self._buffers = bytes(body), list(map(_allocate, sizes))
            self._unfilled = [memoryview(part) for part in reversed(self._buffers) if part]
        else:
            messages.append(pickle.loads(body))
        del data[: start + length]
        return True

    def _fill(self, messages: list[Any]) -> bool:
        while self._unfilled and self._data:
            count = min(len(self._unfilled[-1]), len(self._data))
            self._unfilled[-1][:count] = self._data[:count]
            del self._data[:count]
            self._advance(count)
        if self._unfilled:
            return False
        messages.append(pickle.loads(self._body, buffers=self._buffers))
        self._body, self._buffers = b"", []
        return True


def send(sock: socket.socket, message: object) -> None:
    """Write one frame to a blocking socket."""
    for piece in encode(message):
        sock.sendall(piece, socket.MSG_NOSIGNAL)
