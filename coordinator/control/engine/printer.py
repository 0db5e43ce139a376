"""Prints on threads of its own: a slow reader delays nothing and, within limits, loses nothing.

The ranks' output and our own messages queue apart: a verdict does not wait behind a paused stdout.
"""

import atexit
import contextlib
import functools
import math
import os
import select
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TextIO

from ...model.text import printable
from ...protocol.messages import Output
from ...system.threads import daemon_thread
from .backlog import Backlog

#: How long an exiting process waits for a reader that takes nothing.
PATIENCE = 60.0
#: A reader that has taken nothing for this long has paused.
_PAUSE = 0.25


@dataclass(eq=False)
class LineCounts:
    """One writer's lines."""

    queued: int = 0
    dropped: int = 0


def _pieces(data: bytes) -> Iterator[bytes]:
    """Whole lines where they fit, in sizes that a pipe keeps together between two writers."""
    start = 0
    while start < len(data):
        end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1
        end = end or data.find(b"\n", start) + 1 or len(data)
        yield data[start:end]
        start = end


class _PrintQueue:
    """Its thread runs while there is something to write."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._backlog = Backlog()
        #: What the records in the backlog refer to, by number.
        self._targets: dict[int, tuple[TextIO, LineCounts]] = {}
        self._running = False
        self._progressed = 0.0
        self._queued = 0
        self._untold: Counter[str] = Counter()
        #: Whether any line was lost, other than to a reader that had left.
        self.incomplete = False

    def put(
        self, stream: TextIO | None, counts: LineCounts, label: str, lines: Sequence[str]
    ) -> None:
        if stream is None:
            return
        with self._changed:
            key = id(stream) << 64 | id(counts)
            self._targets[key] = stream, counts
            try:
                self._backlog.put((key, label, lines))
            except OSError as error:
                self._drop(counts, len(lines), error)
                return
            counts.queued += len(lines)
            self._queued += len(lines)
            if not self._running:
                self._progressed = time.monotonic()
                with contextlib.suppress(RuntimeError):  # Out of threads. `finish` does the work.
                    daemon_thread("print", self._run).start()
                    self._running = True

    def wait(
        self, counts: LineCounts | None, limit: float, patience: float, since: float = 0
    ) -> None:
        """Until its lines are written, or the reader has taken nothing for `patience` seconds."""
        deadline = time.monotonic() + limit
        with self._changed:
            while self._running and (counts.queued if counts else self._queued):
                left = min(deadline, max(self._progressed, since) + patience) - time.monotonic()
                if left <= 0:
                    return
                self._changed.wait(left)

    def finish(self, limit: float, patience: float, since: float) -> None:
        with self._changed:
            stranded, self._running = not self._running, True
        if stranded:
            self._run()
        self.wait(None, limit, patience, since)

    def abandon(self) -> None:
        with self._changed:
            self._drop(LineCounts(), self._queued, OSError("its reader had stopped reading"))
            self._queued = 0

    def tell_of_losses(self) -> None:
        with self._changed:
            untold, self._untold = +self._untold, Counter()
        for reason, count in untold.items():
            say(f"[coordinator] dropped {count} line{'s' * (count > 1)} of output: {reason}")

    def _drop(self, counts: LineCounts, count: int, error: Exception) -> None:
        counts.dropped += count
        # A reader that left, as `head` does, or a stream that its owner closed, wants no more.
        if count and isinstance(error, OSError) and not isinstance(error, ConnectionError):
            self._untold[error.strerror or str(error)] += count
            self.incomplete = True

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._backlog:
                    self._running = False
                    self._targets.clear()
                    return
                records = self._backlog.take()
            for key, label, lines in records:
                self._print(*self._targets[key], label, lines)

    def _print(self, stream: TextIO, counts: LineCounts, label: str, lines: Sequence[str]) -> None:
        try:
            self._write(stream, "".join(f"{label}{printable(line)}\n" for line in lines))
        except Exception as error:
            with self._changed:
                self._drop(counts, len(lines), error)
        else:
            if self._untold:
                self.tell_of_losses()
        with self._changed:
            counts.queued -= len(lines)
            self._queued = max(self._queued - len(lines), 0)
            self._progressed = time.monotonic()
            self._changed.notify_all()

    def _write(self, stream: TextIO, text: str) -> None:
        if stream is not sys.__stdout__ and stream is not sys.__stderr__:
            stream.write(text)
            stream.flush()
            return
        # A daemon thread that blocks with the stream's lock held would crash Python's exit.
        for piece in _pieces(text.encode(stream.encoding, "backslashreplace")):
            while piece:
                try:
                    piece = piece[os.write(stream.fileno(), piece) :]
                except BlockingIOError:
                    select.select([], [stream], [], 1)
                else:
                    self._progressed = time.monotonic()


def _start_empty() -> None:
    global _output, _messages
    _output, _messages = _PrintQueue(), _PrintQueue()


_output, _messages, _ours = _PrintQueue(), _PrintQueue(), LineCounts()
os.register_at_fork(after_in_child=_start_empty)


class OutputPrinter:
    """One group's output, each line marked with its rank."""

    def __init__(self) -> None:
        self.counts = LineCounts()
        if (children := sys.modules.get("multiprocessing.process")) and children.parent_process():
            _finish_in_child(os.getpid())

    def show(self, output: Output) -> None:
        label = "[host] " if output.rank is None else f"[rank {output.rank}] "
        _output.put(getattr(sys, output.stream), self.counts, label, output.lines)

    def flush(self, limit: float, *, patient: bool) -> None:
        """What is left after `limit` seconds is printed later."""
        _output.wait(self.counts, limit, math.inf if patient else _PAUSE)
        _output.tell_of_losses()


@functools.cache
def _finish_in_child(pid: int) -> None:
    """A process of `multiprocessing` runs no atexit handlers."""
    from multiprocessing.util import Finalize

    Finalize(None, finish, exitpriority=-100)


def say(text: str, stream: TextIO | None = None, *, wait: bool = True) -> None:
    """Our own lines, by default on stderr. It waits for them only while the reader reads."""
    _messages.put(stream or sys.stderr, _ours, "", text.split("\n"))
    if wait:
        _messages.wait(None, 4 * _PAUSE, _PAUSE)


@atexit.register
def finish(patience: float = PATIENCE, limit: float = math.inf) -> bool:
    """Before the process exits. Returns whether all of the ranks' output was written."""
    began = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):  # The user ends the wait.
        for queue in (_output, _messages):
            queue.finish(limit, patience, began)
    _output.abandon()
    _output.tell_of_losses()
    _messages.abandon()
    return not _output.incomplete
