"""A handler to run, and the queue in which such jobs wait."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from ...protocol.messages import Sealed
from .pace import ThreadClock


@dataclass(slots=True, eq=False)
class Job:
    run: Callable[["Job"], None]
    sender: int
    #: How many calls in a row led to it. A `send` starts again at 0.
    depth: int
    name: str
    #: 0 when nobody wants a reply.
    ticket: int = 0
    body: Sealed = None
    #: The clock of the thread that runs the user's code, from when it is about to.
    clock: ThreadClock | None = None
    #: How many replies it is waiting for.
    waits: int = 0
    #: The last exception that a reply gave it, and that exception as it arrived.
    received_error: tuple[BaseException, Sealed] | None = None


#: The handler that this thread or task belongs to.
current: ContextVar[Job | None] = ContextVar("coordinator_peer_job", default=None)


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


class Depths:
    """A multiset of depths."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}

    def add(self, depth: int) -> None:
        self._counts[depth] = self._counts.get(depth, 0) + 1

    def remove(self, depth: int) -> None:
        if rest := self._counts.pop(depth) - 1:
            self._counts[depth] = rest

    def deepest(self) -> int:
        return max(self._counts, default=-1)


class Lanes:
    """First in, first out for each sender. Senders take turns, so a flood holds up no other."""

    def __init__(self) -> None:
        self._lanes: dict[int, tuple[deque[Job], Depths]] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def add(self, job: Job) -> None:
        if job.sender not in self._lanes:
            self._lanes[job.sender] = deque(), Depths()
        jobs, depths = self._lanes[job.sender]
        jobs.append(job)
        depths.add(job.depth)

    def take(self) -> Job:
        return self._take(next(iter(self._lanes)))

    def take_toward(self, deeper_than: int) -> Job | None:
        """The first job of a lane that has a deeper one in it."""
        for sender, (_, depths) in self._lanes.items():
            if depths.deepest() > deeper_than:
                return self._take(sender)
        return None

    def _take(self, sender: int) -> Job:
        jobs, depths = lane = self._lanes.pop(sender)
        job = jobs.popleft()
        if jobs:
            depths.remove(job.depth)
            self._lanes[sender] = lane
        return job
