"""Prints the ranks' output with their rank. A slow reader costs lines, never a rank's time."""

import os
import select
import sys
import threading

from ..protocol.messages import Output
from ..protocol.text import printable
from .courier import Courier

_MAX_QUEUED = 16 << 20
_LINE_OVERHEAD = 64


def _write(name: str, text: str) -> None:
    stream = getattr(sys, name)
    if stream is None:
        return
    if stream is not getattr(sys, f"__{name}__"):
        stream.write(text)
        stream.flush()
        return
    # A daemon thread that blocks with the stream's lock held would crash the interpreter's exit.
    data = memoryview(text.encode(stream.encoding, "backslashreplace"))
    while data:
        try:
            data = data[os.write(stream.fileno(), data) :]
        except BlockingIOError:
            select.select([], [stream], [], 1)


class Printer:
    def __init__(self) -> None:
        self.dropped = 0
        self._announced = 0
        self._queued = 0
        self._lock = threading.Lock()
        self._courier = Courier("output")

    def show(self, output: Output) -> None:
        size = sum(map(len, output.lines)) + _LINE_OVERHEAD * len(output.lines)
        with self._lock:
            room = self._queued + size <= _MAX_QUEUED
            self._queued += size * room
            self.dropped += output.dropped + (0 if room else len(output.lines))
        if room:
            self._courier.put(lambda: self._print(output, size))

    def close(self, wait: float) -> None:
        if self.dropped:
            self._courier.put(lambda: self._print(Output(None, "stderr", ()), 0))
        self._courier.close(wait)

    def _print(self, output: Output, size: int) -> None:
        label = "[host]" if output.rank is None else f"[rank {output.rank}]"
        lost, self._announced = self.dropped - self._announced, self.dropped
        try:
            if lost:
                _write("stderr", f"[coordinator] dropped {lost} lines of output: slow reader\n")
            _write(output.stream, "".join(f"{label} {printable(x)}\n" for x in output.lines))
        except Exception:  # The stream is closed or broken.
            with self._lock:
                self.dropped += len(output.lines)
                self._announced += len(output.lines)
        with self._lock:
            self._queued -= size
