"""Inspections: one question to every host, answered by all of them or by the clock."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ..diagnosis.digests import Wanted
from ..diagnosis.evidence import Evidence
from ..diagnosis.questions import Depth, Inspect, Inspected
from .commands import Out, Send
from .members import Members

_LIMITS = {
    Depth.DIGESTS: 2.0,
    Depth.TOTALS: 2.0,
    Depth.PROCFS: 0.5,
    Depth.LIGHT: 2.0,
    Depth.LIVE: 4.0,
    Depth.FULL: 4.0,
}
#: A brisk round does without a silent host after this, if another has answered.
_BRISK_LIMIT = 1.2


@dataclass
class Round:
    deadline: float
    #: The hosts that have not answered.
    silent: set[int]
    then: Callable[[float, "Round"], None]
    #: The ranks that had left when it began. Only their logs are sure to be final.
    left: frozenset[int]
    #: The deadline once a host has answered.
    partial_deadline: float = math.inf
    evidence: dict[int, Evidence] = field(default_factory=dict)


class Inspector:
    def __init__(self, members: Members, out: Out) -> None:
        self.members, self.out = members, out
        self._ids = itertools.count()
        self._open: dict[int, Round] = {}

    def ask(
        self,
        now: float,
        depth: Depth,
        then: Callable[[float, Round], None],
        *,
        brisk: bool = False,
        tail: int | None = None,
        wanted: Wanted | None = None,
    ) -> None:
        """`then` runs later, never from inside this call."""
        hosts, number = self.members.hosts_of(), next(self._ids)
        deadline = now + _LIMITS[depth] if hosts else now
        partial_deadline = now + _BRISK_LIMIT if brisk else deadline
        left = frozenset(self.members.left)
        self._open[number] = Round(deadline, set(hosts), then, left, partial_deadline)
        self.out(Send(hosts, Inspect(number, depth, brisk, tail, wanted)))

    def receive(self, now: float, host: int, answer: Inspected) -> None:
        if round := self._open.get(answer.id):
            progress = self.members.progress
            for seen in answer.evidence:
                round.evidence[seen.rank] = seen._replace(progress=progress.get(seen.rank))
            round.silent.discard(host)
            round.deadline = min(round.deadline, max(round.partial_deadline, now))
            if not round.silent:
                self._end(now, answer.id)

    def tick(self, now: float) -> None:
        for number, round in list(self._open.items()):
            if now >= round.deadline:
                self._end(now, number)

    def _end(self, now: float, number: int) -> None:
        round = self._open.pop(number)
        round.then(now, round)

    @property
    def wake_at(self) -> float:
        return min((round.deadline for round in self._open.values()), default=math.inf)
