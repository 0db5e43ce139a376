"""A rank's two connections to its agent. It needs no torch."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from ..diagnosis.evidence import Counters, RankView
from ..diagnosis.questions import Depth
from ..probe.probe import Probe
from ..probe.side_thread import SideThread
from ..protocol import messages as m
from .sender import Sender

_FLUSH_LIMIT = 5.0


def die() -> None:
    """Ends a process of ours that has lost its agent."""
    os.kill(os.getpid(), signal.SIGKILL)


class AgentLink:
    """The rank reports on the first connection. A side thread answers questions on the second."""

    def __init__(
        self,
        steps: socket.socket,
        side: socket.socket,
        on_lost: Callable[[], None],
        counters: Callable[[], Counters],
    ) -> None:
        steps.setblocking(True)  # Whatever default timeout an import has set.
        self._sockets, self._on_lost, self._counters = (steps, side), on_lost, counters
        self.send = Sender(steps).send
        self.side = SideThread(side, self._lost)
        #: The id of the step on the main thread.
        self.step: int | None = None
        self.is_lost = False
        self._resumed = threading.Semaphore(0)

    def start(self, probe: Probe, dump_fd: int | None, view: Callable[[Depth], RankView]) -> None:
        """Has the probe answer the agent. It is called on the thread that runs steps."""
        self._rank = probe.rank
        probe.serve(self.side, dump_fd, view, otherwise=self._answer)

    def wait_until_resumed(self) -> None:
        self._resumed.acquire()

    def flush_output(self) -> None:
        """Returns when what the rank has written so far has been printed."""
        self.send(m.FlushOutput(self._rank))
        self._resumed.acquire(timeout=_FLUSH_LIMIT)

    @property
    def descriptors(self) -> tuple[int, int]:
        return self._sockets[0].fileno(), self._sockets[1].fileno()

    @contextlib.contextmanager
    def inheritable(self) -> Iterator[None]:
        """Around an `exec`, which must leave both connections open and between two messages."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(self.side.paused())
            for each in self._sockets:
                each.set_inheritable(True)
                undo.callback(each.set_inheritable, False)
            yield

    # On the side thread

    def _answer(self, message: m.Count | m.Resume) -> object:
        if isinstance(message, m.Count):
            return m.Counted(self._rank, message.id, self._counters())
        self._resumed.release()
        return None

    def _lost(self) -> None:
        self.is_lost = True
        self._resumed.release()
        self._on_lost()
