"""The counting of a graph's operations, on a stand-in. `tests/gpu` has real graphs."""

import contextlib

import torch

from coordinator.diagnosis.digests import ARGUMENTS
from coordinator.diagnosis.operations import Communicator, Completion, Series
from coordinator.oplog.layout import encode_detail
from coordinator.oplog.reader import LogReader
from coordinator.oplog.writer import LogWriter
from coordinator.probe.record import cuda_graphs


class Graph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        self.replayed = True


def test_operations_count_at_each_replay_and_not_at_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(cuda_graphs, "stream_of", lambda device: 1)
    with contextlib.closing(LogWriter()) as log, contextlib.ExitStack() as undo:
        log.start()
        (graphs := cuda_graphs.GraphCounter(log)).install(undo)
        nccl = log.collectives(Communicator("gpu", "tp", range(2), "nccl", blocking=False))
        gloo = log.collectives(Communicator("cpu", "tp", range(2), "gloo"))
        (graph := Graph()).capture_begin()
        detail = encode_detail("all_reduce")
        captured = [graphs.capture(counter, detail) for counter in (nccl, gloo, nccl, nccl)]
        graph.capture_end()
        assert (captured, graphs.capturing, log.issued) == ([True, False, True, True], [], 0)
        graph.replay()
        graph.replay()
        found = LogReader(log.fd).read(8)
        eager = log.collectives(Communicator("eager", "tp", range(2), "nccl", blocking=False))
        for _ in range(6):
            log.accept(log.begin(eager, detail))
    assert (nccl.accepted, nccl.digest & ARGUMENTS) == (eager.accepted, eager.digest & ARGUMENTS)
    assert (graph.replayed, found.counts[Series("gpu")], found.waits) == (True, 6, ())
    assert [(e.sequence, e.outcome) for e in found.recent] == [
        (n, Completion.QUEUED) for n in (3, 6)
    ]
