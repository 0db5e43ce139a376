"""The calls made on a supervisor: which wait for a group, and which may be sent again."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from .commands import RefuseCall, SendCall, SupervisorOut

#: A call that was running in this many failures is their cause, whatever its `retries`.
MOST_FAILURES = 10


@dataclass(slots=True)
class _TrackedCall:
    id: int
    retries: float
    #: For how long it waits for a group, each time that there is none; and until when.
    patience: float
    deadline: float
    group: int | None = None
    #: The groups that failed while it may have been running.
    failures: int = 0
    #: Nobody waits for it any more.
    abandoned: bool = False


class Suspicion(NamedTuple):
    """What a group's calls say of its failure."""

    #: One of them was also running in an earlier failure, so it is taken for the cause.
    repeated: bool
    #: This is the first sign of that, so the earlier failure was blamed on the group in error.
    newly: bool


class CallQueue:
    def __init__(self, out: SupervisorOut) -> None:
        self._out = out
        self._waiting: dict[int, _TrackedCall] = {}
        self._sent: dict[int, _TrackedCall] = {}
        #: The group of each stream that has given its first item.
        self._streams: dict[int, int] = {}
        #: By group: the calls that get its error once it has ended.
        self._failed: dict[int, list[int]] = defaultdict(list)
        self._counts: Counter[int] = Counter()
        self.wake_at = math.inf

    def running_on(self, group: int) -> bool:
        return self._counts[group] > 0

    def streaming_on(self, group: int) -> bool:
        return group in self._streams.values()

    def unsuspected(self) -> set[int]:
        """The waiting calls that are not taken for the cause of a failure."""
        return {call.id for call in self._waiting.values() if call.failures < 2}

    def add(self, now: float, id: int, retries: float, patience: float) -> None:
        self._waiting[id] = _TrackedCall(id, retries, patience, now + patience)
        self.wake_at = min(self.wake_at, now + patience)

    def answered(self, id: int, *, streams: bool) -> None:
        call = self._sent.pop(id)
        assert call.group is not None
        self._counts[call.group] -= 1
        if streams and not call.abandoned:
            self._streams[id] = call.group

    def withdraw(self, id: int) -> None:
        """Its caller has left, or its stream has ended. One that was sent still runs."""
        if self._waiting.pop(id, None):
            self._out(RefuseCall(id, "stopped"))
        self._streams.pop(id, None)
        if call := self._sent.get(id):
            call.abandoned = True

    def send_to(self, group: int) -> None:
        for call in self._waiting.values():
            call.group, self._sent[call.id] = group, call
            self._counts[group] += 1
            self._out(SendCall(call.id, group))
        self._waiting.clear()
        self.wake_at = math.inf

    def expire(self, now: float) -> None:
        if now >= self.wake_at:
            for id in [call.id for call in self._waiting.values() if now >= call.deadline]:
                del self._waiting[id]
                self._out(RefuseCall(id, "overdue"))
            self._set_wake_at()

    def refuse_waiting(self) -> None:
        for id in self._waiting:
            self._out(RefuseCall(id, "stopped"))
        self._waiting.clear()
        self.wake_at = math.inf

    def group_failed(self, now: float, group: int, started: Collection[int]) -> Suspicion:
        """`started` has its calls that any rank may have begun."""
        again, failures = list(self._waiting.values()), []
        for call in self._take_back(group):
            if call.id in started:
                call.failures += 1
                failures.append(call.failures)
            if call.abandoned or call.failures > min(call.retries, MOST_FAILURES - 1):
                self._failed[group].append(call.id)
            else:
                call.group, call.deadline = None, now + call.patience
                again.append(call)
        # A call that may kill this group too lets the others go first.
        again.sort(key=lambda call: (call.failures > 1, call.id))
        self._waiting = {call.id: call for call in again}
        self._set_wake_at()
        return Suspicion(max(failures, default=0) > 1, max(failures, default=0) == 2)

    def group_ended(self, group: int) -> None:
        for id in self._failed.pop(group, ()):
            self._out(RefuseCall(id, "failed", group))
        for call in self._take_back(group):
            self._out(RefuseCall(call.id, "stopped"))

    def _take_back(self, group: int) -> list[_TrackedCall]:
        self._streams = {id: on for id, on in self._streams.items() if on != group}
        self._counts.pop(group, None)
        ids = [id for id, call in self._sent.items() if call.group == group]
        return [self._sent.pop(id) for id in ids]

    def _set_wake_at(self) -> None:
        self.wake_at = min((call.deadline for call in self._waiting.values()), default=math.inf)
