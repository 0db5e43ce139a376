"""Counts the operations of a CUDA graph when it is replayed, not when it is captured."""

import contextlib
import weakref
from typing import Any

import torch

from ...diagnosis.digests import extended
from ...oplog.counters import SeriesCounter
from ...oplog.layout import weight_of
from ...oplog.writer import LogWriter
from ..patches import Function, wrap
from ..torch_private import stream_of

#: For each series: how many operations the graph holds before its last, their digest, and the
#: last one's detail.
_Held = dict[SeriesCounter, tuple[int, int, bytes]]


class GraphCounter:
    def __init__(self, log: LogWriter) -> None:
        self._log = log
        #: The graphs that are being captured.
        self.capturing: list[_Held] = []
        self._held: weakref.WeakKeyDictionary[Any, _Held] = weakref.WeakKeyDictionary()

    def capture(self, counter: SeriesCounter, detail: bytes) -> bool:
        """Whether the operation goes into a graph, and so is not issued now."""
        queued = counter.communicator and not counter.communicator.blocking
        if not (queued and torch.cuda.is_current_stream_capturing()):
            return False
        held = self.capturing[-1]
        count, digest, last = held.pop(counter, (0, 0, b""))
        if last:
            count, digest = count + 1, extended(digest, 1, weight_of(last))
        held[counter] = count, digest, detail
        return True

    def install(self, undo: contextlib.ExitStack) -> None:
        log = self._log

        def beginning(begin: Function) -> Function:
            def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
                begin(graph, *args, **kwargs)
                self._held[graph] = {}
                self.capturing.append(self._held[graph])

            return capture_begin

        def ending(end: Function) -> Function:
            def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
                held = self._held.get(graph)
                self.capturing[:] = [other for other in self.capturing if other is not held]
                end(graph, *args, **kwargs)

            return capture_end

        def replaying(launch: Function) -> Function:
            def replay(graph: Any, *args: Any, **kwargs: Any) -> None:
                # One entry for each series, so that a replay costs the same whatever it holds.
                # They are issued together: their order inside the graph is not kept.
                held = self._held.get(graph, {})
                queue = stream_of(torch.device("cuda")) if held else 0
                entries = []
                for counter, (count, digest, detail) in held.items():
                    counter.issued += count
                    counter.accepted += count
                    counter.digest = extended(counter.digest, count, digest)
                    entries.append(log.begin(counter, detail, queue))
                    log.accept(entries[-1])
                with contextlib.ExitStack() as waits:
                    for entry in entries:
                        waits.enter_context(log.waiting(entry))
                    launch(graph, *args, **kwargs)

            return replay

        wrap("torch.cuda.CUDAGraph.capture_begin", beginning, undo)
        wrap("torch.cuda.CUDAGraph.capture_end", ending, undo)
        wrap("torch.cuda.CUDAGraph.replay", replaying, undo)
