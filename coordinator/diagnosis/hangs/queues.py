"""Finds where a device's queue stands, on backends such as NCCL whose operations return early.

An operation starts once the stream that issued it gets there. A wait puts it before all that the
rank issues later on the stream that is current at the wait, which may be another one.
So the queues are played forward in the order issued, until none can move. What is older than the
entries at hand is taken to have run.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

from ..operations import Completion, Operation, OperationLog, is_side_stream, meeting
from .needs import Matcher, required

#: A rank and one of its queues.
_Queue = tuple[int, int]
#: Its place in the order, whether the queue waits there or only reaches it, and the operation.
_Event = tuple[int, bool, Operation]


def _events(log: OperationLog) -> Iterator[_Event]:
    for entry in log.recent:
        used = log.communicator(entry)
        if used and not used.blocking and entry.sequence > 0:
            yield entry.number, False, entry
            if entry.outcome == Completion.QUEUED:
                yield entry.binds_after, True, entry


def play(matcher: Matcher) -> tuple[dict[int, list[Operation]], set[int]]:
    """By rank, the operations at which its queues stand; and the ranks with none that can move.

    Leaves in `matcher.late` who has issued an operation that its device has not reached.
    """
    queues: dict[_Queue, deque[_Event]] = defaultdict(deque)
    late = matcher.late
    for rank, log in matcher.logs.items():
        if not all(used.blocking for used in log.communicators.values()):
            for event in sorted(_events(log), key=lambda event: event[:2]):
                _, waits, entry = event
                queues[rank, (waits and entry.bound_queue) or entry.queue].append(event)
                late.setdefault(meeting(rank, entry), set()).add(rank)
    #: By meeting, and the one rank that is awaited there, or None for all of them.
    sleeping: dict[tuple[object, int | None], list[_Queue]] = defaultdict(list)

    def holds(queue: _Queue, entry: Operation) -> bool:
        used = matcher.logs[queue[0]].communicator(entry)
        if not used or not (among := required(queue[0], entry, used)):
            return False
        at, (absent, _) = meeting(queue[0], entry), matcher.absent(queue[0], entry)
        only = next(iter(among)) if len(among) == 1 else None
        if held := bool(absent or late[at]) if only is None else only in absent or only in late[at]:
            sleeping[at, only].append(queue)
        return held

    ready = list(queues)
    while ready:
        queue = ready.pop()
        events = queues[queue]
        while events and not (events[0][1] and holds(queue, events[0][2])):
            _, waits, entry = events.popleft()
            if not waits:
                at = meeting(queue[0], entry)
                late[at].discard(queue[0])
                ready += sleeping.pop((at, queue[0]), ())
                ready += () if late[at] else sleeping.pop((at, None), ())
    standing: dict[int, list[Operation]] = {}
    for (rank, _), events in queues.items():
        if events:
            standing.setdefault(rank, []).append(events[0][2])
    # Every GPU has its default stream, even if none of the entries at hand is on it.
    held = {
        rank for (rank, queue), events in queues.items() if events and not is_side_stream(queue)
    }
    return standing, held - {rank for (rank, _), events in queues.items() if not events}
