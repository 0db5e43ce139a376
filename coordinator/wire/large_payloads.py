"""Serialized values with large buffers. An agent forwards them without opening or copying them."""

import contextlib
import fcntl
import os
import pickle
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..system.syscalls import map_privately, memfd_create
from .frames import Buffer

_ALIGN = 64
#: Each shared payload holds one of the caller's descriptors.
_MAX_SHARED = 64
_LARGEST_CACHED = 256 << 20
_shared: "weakref.WeakSet[SharedPayload]" = weakref.WeakSet()


class LargePayload:
    """A pickle and its buffers, in that order."""

    def __init__(self, *parts: Buffer) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return LargePayload, tuple(pickle.PickleBuffer(part) for part in self.parts)


class PayloadRef(NamedTuple):
    """A payload in the sender's memory file, which processes of the same host map."""

    path: str
    spans: tuple[tuple[int, int], ...]

    def map(self) -> list[memoryview]:
        """Copy-on-write, so that one rank's changes stay its own."""
        with open(self.path, "rb") as file:
            # The mapping keeps the open file, and so this lock, for as long as it lives.
            fcntl.flock(file, fcntl.LOCK_SH)
            view = memoryview(map_privately(file.fileno(), self.spans[-1][1]))
        return [view[start:end] for start, end in self.spans]


class MemfdCache:
    """The last shared payload's file. Writing to pages that exist is several times faster."""

    def __init__(self) -> None:
        self._kept: deque[int] = deque()  # Its operations are atomic, as a finaliser needs.
        self._closed = False

    def take(self) -> int:
        with contextlib.suppress(IndexError):  # None is cached.
            fd = self._kept.pop()
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(fd, fcntl.LOCK_UN)
            except OSError:  # A rank has kept the argument.
                os.close(fd)
            else:
                return fd
        return memfd_create("coordinator-argument")

    def give(self, fd: int) -> None:
        if self._kept or os.fstat(fd).st_size > _LARGEST_CACHED:
            os.close(fd)
            return
        self._kept.append(fd)
        if self._closed:
            self.close()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):  # None is left.
            while True:
                os.close(self._kept.pop())


class SharedPayload:
    """The sender's side of a `PayloadRef`, which it pickles as. Keep it until it has been read."""

    def __init__(self, parts: Sequence[Buffer], cache: MemfdCache) -> None:
        if len(_shared) >= _MAX_SHARED:
            raise OSError("too many arguments are shared at once")
        _shared.add(self)
        fd = cache.take()
        weakref.finalize(self, cache.give, fd)
        spans, offset = [], 0
        for part in parts:
            spans.append((offset, offset + len(part)))
            rest = memoryview(part)
            while rest:
                count = os.pwrite(fd, rest, offset)
                rest, offset = rest[count:], offset + count
            offset += -offset % _ALIGN
        os.ftruncate(fd, spans[-1][1])  # Or a small argument that is kept would pin a large file.
        self._ref = PayloadRef(f"/proc/{os.getpid()}/fd/{fd}", tuple(spans))

    def __reduce__(self) -> tuple[Any, ...]:
        return PayloadRef, tuple(self._ref)
