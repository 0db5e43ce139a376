"""Reads a process's output as it comes, so that writing blocks it only if the caller stalls."""

import asyncio
import os
import re
import select
from collections import deque
from collections.abc import Callable

from ..model.text import unstyled
from ..system import log

_LONGEST_LINE, _LONGEST_IN_TAIL, _TAIL_LINES = 1 << 20, 400, 120
_PARTIAL_LINE_WAIT = 0.5
_CONGESTION_WAIT = 0.02
#: torch says this when it connects to our store without DNS, as `no_dns` has it do.
_HARMLESS = b"[c10d] The hostname of the client socket cannot be retrieved"
_HARMLESS_LINE = re.compile(rb"(?m)^.*%b.*\n" % re.escape(_HARMLESS))


def _for_tail(line: bytes) -> str:
    text = line[: 8 * _LONGEST_IN_TAIL].decode(errors="backslashreplace")
    return unstyled(text)[:_LONGEST_IN_TAIL]


class OutputPipe:
    """Owns a pipe's read end.

    `emit` gets the bytes as written, cut at a newline or a carriage return, or where the writer
    has paused.
    """

    def __init__(self, fd: int, emit: Callable[[bytes], None]) -> None:
        self._fd = fd
        os.set_blocking(self._fd, False)
        self.emit = emit
        self.is_congested: Callable[[], bool] = bool
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._partial = b""
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._listen()

    def catch_up(self) -> None:
        """Pass on what has been written so far, also the start of a line."""
        self._drain()
        self._flush()

    def last_lines(self, count: int) -> tuple[str, ...]:
        """Of a process that lives. A line that it is writing is shown, and stays whole."""
        self._drain()
        return (*self.tail, *filter(None, [_for_tail(self._partial)]))[-count:]

    def close(self) -> None:
        self.catch_up()
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
            self._fd = -1

    def _drain(self) -> None:
        """Bounded, since a grandchild may go on writing."""
        for _ in range(32):
            if self._fd < 0 or not self._read():
                break

    def _listen(self) -> None:
        if self._fd >= 0:
            self._loop.add_reader(self._fd, self._readable)

    def _readable(self) -> None:
        if self.is_congested():
            self._loop.remove_reader(self._fd)
            self._loop.call_later(_CONGESTION_WAIT, self._listen)
        else:
            self._read()

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            self._loop.remove_reader(self._fd)
            return False
        if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
            self._partial += data[:end]
            self._flush()
        self._partial += data[end:]
        if len(self._partial) > _LONGEST_LINE:
            self._flush()
        if self._partial and not self._timer:
            self._timer = self._loop.call_later(_PARTIAL_LINE_WAIT, self._writer_paused)
        return True

    def _writer_paused(self) -> None:
        """Unless it is we who have paused, and the rest of the line is in the pipe."""
        self._timer, poller = None, select.poll()
        poller.register(self._fd, select.POLLIN)
        if not any(events & select.POLLIN for _, events in poller.poll(0)):
            self._flush()

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        data, self._partial = self._partial, b""
        if _HARMLESS in data:
            data = _HARMLESS_LINE.sub(b"", data)
        if data:
            lines = map(_for_tail, data.splitlines()[-_TAIL_LINES:])
            self.tail.extend(line for line in lines if not log.RECORD.match(line))
            self.emit(data)
