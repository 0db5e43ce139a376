"""The parts of a log that vary in length: descriptions of counters, and call sites."""

import marshal
import mmap
import threading
from collections import defaultdict
from typing import Any

from .layout import LENGTH

_SMALLEST_BLOCK = 64


class TextArea:
    """Hands out blocks whose sizes are powers of two, so that a freed one fits a later value."""

    def __init__(self, memory: mmap.mmap, start: int, size: int) -> None:
        self._memory, self._unused, self._end = memory, start, start + size
        self._freed: dict[int, list[int]] = defaultdict(list)
        self._lock = threading.RLock()

    def store(self, value: Any) -> int:
        """Writes `value`, and returns its offset in the log, or 0 if there is no room."""
        data = marshal.dumps(value)
        size = _block_size(len(data))
        with self._lock:
            if self._freed[size]:
                at = self._freed[size].pop()
            elif self._unused + size <= self._end:
                at, self._unused = self._unused, self._unused + size
            else:
                return 0
        self._memory[at : at + LENGTH.size + len(data)] = LENGTH.pack(len(data)) + data
        return at

    def free(self, at: int) -> None:
        (length,) = LENGTH.unpack_from(self._memory, at)
        self._freed[_block_size(length)].append(at)


def _block_size(length: int) -> int:
    return max(1 << (LENGTH.size + length - 1).bit_length(), _SMALLEST_BLOCK)
