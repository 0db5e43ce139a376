"""Rounds of counting that find the moment when no call, message or hold is left.

A round counts only while no step is outstanding, and is void if one was submitted during it. See
`quiet` for why agreement within one such round proves quiet.
"""

import math
from collections.abc import Callable

from ..diagnosis.evidence import Counters, Verdict
from ..model.errors import FailureKind
from ..model.text import name_ranks
from .commands import Out, Send
from .members import Members
from .messages import Count, Counted
from .step_tracker import StepTracker
from .termination import behind, describe_unfinished

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.008


class Drain:
    def __init__(self, members: Members, steps: StepTracker, out: Out) -> None:
        self._members, self._steps, self._out = members, steps, out
        #: Each waiter's deadline, and what to do once the group is quiet.
        self._waiters: list[tuple[float, Callable[[float], None]]] = []
        self._round = 0
        self._asked_at: float | None = None
        self._counts: dict[int, Counters] = {}
        self._last: dict[int, Counters] = {}
        self._pause = _FIRST_PAUSE
        self.wake_at = math.inf

    @property
    def deadline(self) -> float:
        return min((deadline for deadline, _ in self._waiters), default=math.inf)

    @property
    def active(self) -> bool:
        return bool(self._waiters)

    def wait(self, now: float, deadline: float, then: Callable[[float], None]) -> None:
        self._waiters.append((deadline, then))
        self._pause = _FIRST_PAUSE
        self.restart(now)

    def withdraw(self, now: float, then: Callable[[float], None]) -> None:
        self._waiters = [waiter for waiter in self._waiters if waiter[1] is not then]
        self.restart(now)

    def restart(self, now: float) -> None:
        """Void the round in progress, and start another if no step is outstanding."""
        self._round += 1
        self._counts, self._asked_at, self.wake_at = {}, None, math.inf
        if self._waiters and not self._steps.pending:
            self._asked_at = now
            self._out(Send(self._members.hosts_of(), Count(self._round)))
            self._judge(now)

    def receive(self, now: float, counted: Counted) -> None:
        if counted.id == self._round:
            self._counts[counted.rank] = counted.counters
            self._judge(now)

    def tick(self, now: float) -> None:
        if now >= self.wake_at:
            self.restart(now)

    def _judge(self, now: float) -> None:
        if len(self._counts) + len(self._members.left) < len(self._members.everyone):
            return
        self._last, self._asked_at = self._counts, None
        if behind(self._counts):
            self.wake_at = now + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            return
        waiters, self._waiters = self._waiters, []
        for _, then in waiters:
            then(now)

    def unfinished(self, now: float, limit: float) -> Verdict:
        """What was left at the deadline."""
        hints = ("If this is only slow, raise Timeouts.drain.",)
        summary = f"work was still unfinished after {limit:g} s"
        if not self._last or (self._asked_at is not None and now - self._asked_at > limit / 2):
            mute = tuple(rank for rank in self._members.everyone if rank not in self._counts)
            summary += f": {name_ranks(mute)} did not report"
            return Verdict(FailureKind.TIMEOUT, mute, summary, hints=hints)
        ranks, lines = describe_unfinished(self._last)
        return Verdict(FailureKind.TIMEOUT, ranks, summary, tuple(lines), hints)
