"""A handler to run, and the queue in which such jobs wait."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from ...protocol.messages import Payload
from ...system.reentry import Reentry
from .thread_progress import ThreadClock


@dataclass(slots=True, eq=False)
class HandlerJob:
    run: Callable[["HandlerJob"], None]
    sender: int
    #: How many calls in a row led to it. A `send` starts again at 0.
    depth: int
    name: str
    #: 0 when nobody wants a reply.
    call_id: int = 0
    body: Payload = None
    #: The clock of the thread that runs the user's code, from when it is about to.
    clock: ThreadClock | None = None
    #: How many replies it is waiting for.
    waits: int = 0
    #: The last exception that a reply gave it, and that exception as it arrived.
    received_error: tuple[BaseException, Payload] | None = None


#: The handler that this thread or task belongs to.
current: ContextVar[HandlerJob | None] = ContextVar("coordinator_peer_job", default=None)
#: Whether this thread is in the middle of sending to a peer.
reentry = Reentry()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks the current handler, so that a report does not blame it for another's delay."""
    if job := current.get():
        job.waits += 1
    try:
        yield
    finally:
        if job:
            job.waits -= 1


def discard_one(counts: Counter[int], depth: int) -> None:
    if rest := counts.pop(depth) - 1:
        counts[depth] = rest


class FairQueue:
    """First in, first out for each sender. Senders take turns, so a flood holds up no other."""

    def __init__(self) -> None:
        self._queues: dict[int, tuple[deque[HandlerJob], Counter[int]]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, job: HandlerJob) -> None:
        if job.sender not in self._queues:
            self._queues[job.sender] = deque(), Counter()
        jobs, depths = self._queues[job.sender]
        jobs.append(job)
        depths[job.depth] += 1

    def take(self) -> HandlerJob:
        return self._take(next(iter(self._queues)))

    def take_toward(self, deeper_than: int) -> HandlerJob | None:
        """The first job of a sender's queue that has a deeper one in it."""
        for sender, (_, depths) in self._queues.items():
            if max(depths) > deeper_than:
                return self._take(sender)
        return None

    def _take(self, sender: int) -> HandlerJob:
        jobs, depths = queue = self._queues.pop(sender)
        job = jobs.popleft()
        if jobs:
            discard_one(depths, job.depth)
            self._queues[sender] = queue
        return job
