"""Prints the ranks' output and our own messages, and writes log files.

The three queue apart: a verdict does not wait behind a paused stdout, nor a terminal behind a disk.
"""

import atexit
import contextlib
import functools
import math
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from ...protocol.messages import Output
from ...system.clock import dated
from .lines import Cursor, LineFormatter
from .write_queue import Destination, LineCounts, WriteQueue

#: How long an exiting process waits for a reader that takes nothing.
PATIENCE = 60.0
#: A reader that has taken nothing for this long has paused.
_PAUSE = 0.25
_cursor = Cursor()


def _pieces(data: bytes) -> Iterator[bytes]:
    """Whole lines where they fit, in sizes that a pipe keeps together between two writers."""
    start = 0
    while start < len(data):
        end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1
        end = end or data.find(b"\n", start) + 1 or len(data)
        yield data[start:end]
        start = end


class _Printed(Destination):
    """One writer's way to a stream."""

    def __init__(self, stream: TextIO, counts: LineCounts, label: str) -> None:
        self.stream, self.counts, self._formatter = stream, counts, LineFormatter(label)

    def write(self, data: bytes, progressed: Callable[[], None]) -> None:
        stream, formatter = self.stream, self._formatter
        if stream is not sys.__stdout__ and stream is not sys.__stderr__:
            stream.write(formatter.for_log(data))
            stream.flush()
            return
        # A daemon thread that blocks with the stream's lock held would crash Python's exit.
        on_terminal = os.isatty(fd := stream.fileno())
        text = formatter.for_terminal(data, _cursor) if on_terminal else formatter.for_log(data)
        for piece in _pieces(text.encode(stream.encoding, "backslashreplace")):
            while piece:
                try:
                    piece = piece[os.write(fd, piece) :]
                except BlockingIOError:
                    select.select([], [fd], [], 1)
                else:
                    progressed()


class _LogFile(Destination):
    def __init__(self, path: Path, counts: LineCounts) -> None:
        self._path, self.counts = path, counts

    def write(self, data: bytes, progressed: Callable[[], None]) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(data)
        except OSError as error:
            raise OSError(f"can't write {self._path}: {error.strerror}") from None


class _Callback(Destination):
    def __init__(self, function: Callable[[], object]) -> None:
        self._function, self.counts = function, LineCounts()

    def write(self, data: bytes, progressed: Callable[[], None]) -> None:
        self._function()


def say(text: str, stream: TextIO | None = None, *, wait: bool = True) -> None:
    """Our own lines, by default on stderr. It waits for them only while the reader reads."""
    if (stream := stream or sys.stderr) is not None:
        data = f"{text}\n".replace("\r", "\\r").replace("\x1b", "\\x1b")
        _messages.put(_Printed(stream, _ours, ""), data.encode(errors="backslashreplace"))
    if wait:
        _messages.wait(None, 4 * _PAUSE, _PAUSE)


def say_dated(text: str) -> None:
    """For what happens in the course of a job."""
    if sys.stderr is not None:
        say(dated(text, sys.stderr.isatty()))


def _start_empty() -> None:
    global _output, _files, _messages
    _output, _files, _messages = WriteQueue(say), WriteQueue(say), WriteQueue(say)


_output, _files, _messages, _ours = WriteQueue(say), WriteQueue(say), WriteQueue(say), LineCounts()
os.register_at_fork(after_in_child=_start_empty)


class OutputPrinter:
    """One group's output, each line marked with its rank."""

    def __init__(self) -> None:
        self.counts = LineCounts()
        self._writers: dict[tuple[int | None, str], _Printed] = {}
        if (children := sys.modules.get("multiprocessing.process")) and children.parent_process():
            _finish_in_child(os.getpid())

    def label(self, rank: int | None) -> str:
        return "[host] " if rank is None else f"[rank {rank}] "

    def show(self, output: Output) -> None:
        if (stream := getattr(sys, output.stream)) is None:
            return
        writer = self._writers.get(key := (output.rank, output.stream))
        if writer is None or writer.stream is not stream:
            writer = self._writers[key] = _Printed(stream, self.counts, self.label(output.rank))
        _output.put(writer, output.data)

    def after_printing(self, function: Callable[[], object]) -> None:
        """Calls it, on another thread, when the output so far has been written."""
        _output.put(_Callback(function), b"")

    def save(self, output: Output, path: Path) -> None:
        _files.put(_LogFile(path, self.counts), output.data)

    def flush(self, limit: float, *, patient: bool) -> None:
        """What is left after `limit` seconds is printed later."""
        deadline = time.monotonic() + limit
        for queue in (_output, _files):
            queue.wait(self.counts, deadline - time.monotonic(), math.inf if patient else _PAUSE)
            queue.tell_of_losses()


@functools.cache
def _finish_in_child(pid: int) -> None:
    """A process of `multiprocessing` runs no atexit handlers."""
    from multiprocessing.util import Finalize

    Finalize(None, finish, exitpriority=-100)


@atexit.register
def finish(patience: float = PATIENCE, limit: float = math.inf) -> bool:
    """Before the process exits. Returns whether all of the ranks' output was written."""
    began = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):  # The user ends the wait.
        for queue in (_files, _output, _messages):
            queue.finish(limit, patience, began)
    for queue in (_files, _output):
        queue.abandon()
        queue.tell_of_losses()
    if _cursor.end_line():
        say("")
    _messages.abandon()
    return not (_output.incomplete or _files.incomplete)
