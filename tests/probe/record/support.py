"""What a rank finds in its own log, and a backend that returns early as NCCL does."""

import contextlib
from pathlib import Path

import torch
import torch.distributed as dist

from coordinator.oplog import layout
from coordinator.oplog.reader import LONGEST_TAIL, LogReader


def own_log():
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if layout.NAME in str(link.readlink()):
                return LogReader(int(link.name)).read(LONGEST_TAIL)
    return None


@contextlib.contextmanager
def recorded():
    """Gives a list, which gets the entries that the block has added."""
    before, entries = own_log().issued, []
    yield entries
    entries += [entry for entry in own_log().recent if entry.number > before]


_stream = []


class _Queued(dist.Work):
    def wait(self, timeout=None):
        return True


class EarlyBackend(dist.ProcessGroup):
    """Its operations only join `_stream`, one queue for all groups, as a GPU's do."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "early"

    def _queue(self, name, *args):
        _stream.append(lambda: getattr(self.inner, name)(*args).wait())
        return _Queued()

    def allreduce(self, tensors, opts):
        return self._queue("allreduce", tensors, opts)

    def broadcast(self, tensors, opts):
        return self._queue("broadcast", tensors, opts)

    def send(self, tensors, peer, tag):
        return self._queue("send", tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        return self._queue("recv", tensors, peer, tag)


def early_groups(count):
    """Groups of all ranks on that backend."""
    dist.Backend.register_backend("early", EarlyBackend, devices=["cpu"])
    return [dist.new_group(backend="early") for _ in range(count)]


def synchronize():
    while _stream:
        _stream.pop(0)()


def ones():
    return torch.ones(4)
