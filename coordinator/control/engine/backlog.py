"""A queue of records that moves to temporary files when its reader falls behind."""

import io
import os
import pickle
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

IN_MEMORY = 16 << 20
FILE_BYTES, FILES = 64 << 20, 16


class Backlog:
    """Not thread-safe. The reader takes a whole part at a time, and reads it without the queue."""

    def __init__(self) -> None:
        #: The first is in memory, unless the reader has taken that one.
        self._parts: deque[BinaryIO] = deque()
        self._room = 0

    def __bool__(self) -> bool:
        return bool(self._parts)

    def put(self, record: object) -> None:
        """Raises `OSError` if there is no room."""
        data = pickle.dumps(record, 5)
        if not self._parts:
            self._parts.append(io.BytesIO())
            self._room = IN_MEMORY
        elif self._room <= 0:
            if len(self._parts) > FILES:
                raise OSError(f"its reader is {FILES * FILE_BYTES >> 20} MiB behind")
            self._parts.append(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            self._room = FILE_BYTES
        part = self._parts[-1]
        if (written := part.write(data)) < len(data):
            part.truncate(part.seek(-written, os.SEEK_CUR))
            raise OSError(f"its reader is behind, and {tempfile.gettempdir()} is full")
        self._room -= written

    def take(self) -> Iterator[Any]:
        return _records(self._parts.popleft())


def _records(part: BinaryIO) -> Iterator[Any]:
    with part:
        end = part.tell()
        part.seek(0)
        while part.tell() < end:
            yield pickle.load(part)
