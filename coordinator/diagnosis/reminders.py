"""Notices that ranks make no progress, and decides when to say so."""

import math
from collections.abc import Collection
from typing import NamedTuple

from .hangs.waits import Waits

#: The first reminder comes after this long, and each further one when the time has doubled.
FIRST = 5.0
#: The same while every rank computes and none waits, as when all load their data.
_FIRST_WHILE_BUSY = 60.0
_BUSY_CPU = 0.1
#: A wait that is this old counts, even if other operations complete, as a heartbeat's do.
_LONG_WAIT = 25.0
_LONGEST_PAUSE = 3600.0
_MOST_LEARNT = 256


class Work(NamedTuple):
    """Something that a set of ranks does together, such as a whole script."""

    #: As `RankView.work` shows it.
    id: int
    #: Work of one name tends to pause alike.
    name: str
    ranks: Collection[int]
    unfinished: Collection[int]
    #: When it was last known to make progress, other than by completing operations.
    progressed: float = -math.inf
    #: It is reminded of, and may stall.
    is_timed: bool = True
    #: Somebody waits for its end. Otherwise they may yet hand out the work that completes it.
    is_awaited: bool = True
    #: The ranks that seem idle, but will come to it.
    excused: Collection[int] = ()


class _Quiet(NamedTuple):
    """A time without progress, as far as it has been seen."""

    since: float = -math.inf
    until: float = -math.inf
    cpu_seconds: float = 0.0
    #: The work's name, and where ranks wait in it.
    place: object = None
    reminded_after: float = 0.0


#: By place: the longest time without progress that has ended well.
UsualPauses = dict[object, float]


class Reminders:
    """Follows the progress of one piece of work."""

    def __init__(self, usual: UsualPauses, first: float = FIRST) -> None:
        self._completions: object = None
        self._completed_at = 0.0
        #: By rank: its wait, and when that was first seen.
        self._waits: dict[int, tuple[object, float]] = {}
        self._quiet, self._busy = _Quiet(), False
        self._usual, self._first = usual, first

    def observe(self, now: float, work: Work, waits: Waits) -> None:
        seen = [waits.evidence[rank] for rank in work.ranks if rank in waits.evidence]
        completions = sum(each.log.completions for each in seen if each.log)
        if completions != self._completions:
            self._completions, self._completed_at = completions, now
        earlier, self._waits, site = self._waits, {}, None
        for rank in work.unfinished:
            wait = waits.of(rank)
            if what := wait.operation if wait else waits.name(rank):
                before = earlier.get(rank)
                self._waits[rank] = before if before and before[0] == what else (what, now)
                site = site or (wait and wait.operation.site)
        since = max(work.progressed, min(self._completed_at, self._oldest_wait(now) + _LONG_WAIT))
        if since != self._quiet.since:
            self.learn()
            self._quiet = _Quiet(since, cpu_seconds=sum(each.cpu_seconds for each in seen))
        cpu = sum(each.cpu_seconds for each in seen) - self._quiet.cpu_seconds
        alike = not self._waits and len(work.unfinished) == len(work.ranks)
        self._busy = alike and cpu > _BUSY_CPU * (now - since)
        self._quiet = self._quiet._replace(until=now, place=(work.name, site))

    def stalled_for(self, now: float, work: Work) -> float:
        """For how long some rank has waited for others while no operation has completed."""
        return now - max(self._oldest_wait(now), self._completed_at, work.progressed)

    def due(self, now: float) -> float | None:
        """The time without progress, if a reminder of it is due now."""
        quiet, length = self._quiet, now - self._quiet.since
        least = _FIRST_WHILE_BUSY if self._busy else self._first
        first = max(least, 2 * self._usual.get(quiet.place, 0))
        if length < max(first, quiet.reminded_after + min(quiet.reminded_after, _LONGEST_PAUSE)):
            return None
        self._quiet = quiet._replace(reminded_after=length)
        return length

    def _oldest_wait(self, now: float) -> float:
        return min((since for _, since in self._waits.values()), default=now)

    def learn(self) -> None:
        """The latest time without progress has ended well."""
        since, until, _, place, _ = self._quiet
        if place is not None and 2 * (until - since) > self._first:
            self._usual[place] = max(until - since, self._usual.pop(place, 0.0))
            if len(self._usual) > _MOST_LEARNT:
                del self._usual[next(iter(self._usual))]
