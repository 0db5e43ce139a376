"""Reads a process's output as it comes, so that writing blocks it only if the caller stalls."""

import asyncio
import codecs
import os
import re
import select
from collections import deque
from collections.abc import Callable

from ..system import log

_LONGEST_LINE, _LONGEST_IN_TAIL = 8192, 400
_PARTIAL_LINE_WAIT = 0.5
_CONGESTION_WAIT = 0.02
#: torch says this when it connects to our store without DNS, as `no_dns` has it do.
_HARMLESS = "[c10d] The hostname of the client socket cannot be retrieved"
_LINE_END = re.compile(r"\r\n|\n|\r")


class OutputPipe:
    """Owns a pipe's read end. Whoever makes the child closes `write_end`."""

    def __init__(self, emit: Callable[[tuple[str, ...]], None]) -> None:
        self._fd, self.write_end = os.pipe()
        os.set_blocking(self._fd, False)
        self.emit = emit
        self.is_congested: Callable[[], bool] = bool
        self.tail: deque[str] = deque(maxlen=120)
        self._partial = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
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
        return (*self.tail, *filter(None, [self._partial[:_LONGEST_IN_TAIL]]))[-count:]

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
        *lines, self._partial = _LINE_END.split(self._partial + self._decoder.decode(data))
        if len(self._partial) >= _LONGEST_LINE:
            lines.append(self._partial)
            self._partial = ""
        if lines:
            self._stop_timer()
        if lines := [line for line in lines if _HARMLESS not in line]:
            self._send(lines)
        if self._partial and not self._timer:
            self._timer = self._loop.call_later(_PARTIAL_LINE_WAIT, self._writer_paused)
        return True

    def _writer_paused(self) -> None:
        """Unless it is we who have paused, and the rest of the line is in the pipe."""
        self._timer, poller = None, select.poll()
        poller.register(self._fd, select.POLLIN)
        if not any(events & select.POLLIN for _, events in poller.poll(0)):
            self._flush()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _flush(self) -> None:
        self._stop_timer()
        if self._partial:
            partial, self._partial = self._partial, ""
            self._send([partial])

    def _send(self, lines: list[str]) -> None:
        cut = tuple(
            line[start : start + _LONGEST_LINE]
            for line in lines
            for start in range(0, len(line) or 1, _LONGEST_LINE)
        )
        self.tail.extend(
            line[:_LONGEST_IN_TAIL] for line in cut[-120:] if not log.RECORD.match(line)
        )
        self.emit(cut)
