"""Sealed values with large buffers. An agent forwards them without opening or copying them."""

import mmap
import os
import pickle
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .frames import Buffer

_ALIGN = 64
#: Each loan holds one of the caller's descriptors.
_MAX_LOANS = 64
_loans: "weakref.WeakSet[Loan]" = weakref.WeakSet()


class Parcel:
    """A pickle and its buffers, in that order."""

    def __init__(self, *parts: Buffer) -> None:
        self.parts = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, tuple(pickle.PickleBuffer(part) for part in self.parts)


class Lent(NamedTuple):
    """A parcel in the sender's memory file, which processes of the same host map."""

    path: str
    spans: tuple[tuple[int, int], ...]

    def map(self) -> list[memoryview]:
        """Copy-on-write, so that one rank's changes stay its own."""
        with open(self.path, "rb") as file:
            view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return [view[start:end] for start, end in self.spans]


class Loan:
    """The sender's side of a `Lent`, which it pickles as. Keep it until the receivers are done."""

    def __init__(self, parts: Sequence[Buffer]) -> None:
        if len(_loans) >= _MAX_LOANS:
            raise OSError("too many arguments are on loan")
        _loans.add(self)
        fd = os.memfd_create("coordinator-argument")
        weakref.finalize(self, os.close, fd)
        spans, offset = [], 0
        for part in parts:
            spans.append((offset, offset + len(part)))
            rest = memoryview(part)
            while rest:
                count = os.pwrite(fd, rest, offset)
                rest, offset = rest[count:], offset + count
            offset += -offset % _ALIGN
        self._lent = Lent(f"/proc/{os.getpid()}/fd/{fd}", tuple(spans))

    def __reduce__(self) -> tuple[Any, ...]:
        return Lent, tuple(self._lent)
