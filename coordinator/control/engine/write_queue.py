"""Writes on a thread of its own: a slow reader delays nothing and, within limits, loses nothing."""

import abc
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ...system.threads import daemon_thread
from .backlog import Backlog


@dataclass(eq=False)
class LineCounts:
    """One writer's lines."""

    queued: int = 0
    dropped: int = 0


class Destination(abc.ABC):
    counts: LineCounts

    @abc.abstractmethod
    def write(self, data: bytes, progressed: Callable[[], None]) -> None:
        """On the queue's thread. Calls `progressed` whenever the reader has taken a part."""


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + (not data.endswith(b"\n"))


class WriteQueue:
    """Its thread runs while there is something to write. It gives `tell` news of lost lines."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._changed = threading.Condition()
        self._backlog = Backlog()
        #: What the records in the backlog refer to, by number.
        self._targets: dict[int, Destination] = {}
        self._running = False
        self._progressed = 0.0
        self._queued = 0
        self._untold: Counter[str] = Counter()
        #: Whether any line was lost, other than to a reader that had left.
        self.incomplete = False

    def put(self, target: Destination, data: bytes) -> None:
        lines = _count_lines(data)
        with self._changed:
            self._targets[id(target)] = target
            try:
                self._backlog.put((id(target), data))
            except OSError as error:
                self._drop(target.counts, lines, error)
                return
            target.counts.queued += lines
            self._queued += lines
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
            while self._running and self._queued and (counts is None or counts.queued):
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
            self._tell(f"[coordinator] dropped {count} line{'s' * (count > 1)} of output: {reason}")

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
            for key, data in records:
                self._write(self._targets[key], data)

    def _write(self, target: Destination, data: bytes) -> None:
        lines = _count_lines(data)
        try:
            target.write(data, self._note_progress)
        except Exception as error:
            with self._changed:
                self._drop(target.counts, lines, error)
        else:
            if self._untold:
                self.tell_of_losses()
        with self._changed:
            target.counts.queued -= lines
            self._queued = max(self._queued - lines, 0)
            self._note_progress()
            self._changed.notify_all()

    def _note_progress(self) -> None:
        self._progressed = time.monotonic()
