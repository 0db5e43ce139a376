"""The supervisor's decisions: an event and the time go in, commands come out. No I/O.

Each input changes the facts, and `_settle` then does whatever they call for.

Invariants:
- Calls go only to the current group, only while it is ready, and in the order they were made.
- A call that may have started is sent again only within its `retries`. Each call ends once: it is
  answered, or refused.
- Nothing that happens to a standby, or to a replacement that is starting, stops the current group.
- A ready standby takes over at once. Any other start waits until failed groups have been reaped,
  since it needs their memory, their devices or their warm agent.
- It gives up after `max_restarts` failures in a row. The failures that one repeated call causes
  count as one, in a row of their own that any answer ends.
- `Stopped` comes exactly once, after every group has ended. By then every call has its answer.

Whoever runs the machine reports for each group `failed` at most once, then `ended`; reports a
group's answers before its failure; ticks at `wake_at`; and empties `commands` after each input.
"""

import enum
import itertools
import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace

from ..restarts import GIVE_UP, RestartDecision, RestartPolicy
from . import commands as c
from .calls import CallQueue, Suspicion
from .fatal_calls import FatalCalls
from .retention import Retention

#: After a takeover the calls that have waited get the CPUs first, and then the next standby.
_STANDBY_PAUSE = 0.2
#: Deaths this close together, as by the OOM killer, are one failure.
_SAME_FAULT = 0.2


class GroupRole(enum.Enum):
    CURRENT = enum.auto()
    STANDBY = enum.auto()
    #: Starts with a new worker, and becomes current when it is ready.
    REPLACEMENT = enum.auto()
    #: Has been replaced, and finishes its calls.
    RETIRED = enum.auto()


class GroupStage(enum.IntEnum):
    #: It has failed or been told to stop, and is not yet reaped.
    ENDING = 0
    STARTING = 1
    PARKED = 2
    READY = 3


@dataclass(eq=False)
class SupervisedGroup:
    id: int
    worker: int
    role: GroupRole
    started_at: float
    stage: GroupStage = GroupStage.STARTING
    #: Since when it has been ready, or parked, in this role.
    since: float = math.inf
    served: bool = False
    aborted: bool = False


class SupervisorMachine:
    def __init__(self, policy: RestartPolicy, standby: int, parks: bool, linger: float) -> None:
        """`linger` limits how long a retired group stays for its open streams."""
        self._policy = replace(policy, max_restarts=max(policy.max_restarts, standby))
        self._standby_policy = replace(policy, max_restarts=math.inf)
        self.standby, self._parks, self._linger = standby, parks, linger
        self.commands: deque[c.SupervisorCommand] = deque()
        self._out = self.commands.append
        self.groups: dict[int, SupervisedGroup] = {}
        self.current: SupervisedGroup | None = None
        self.worker = 0
        self.stopping = self.stopped = False
        #: Why it has given up, if it has.
        self.gave_up: str | None = None
        self.wake_at = math.inf
        self._calls, self._retention = CallQueue(self._out), Retention(self._out)
        self._ids = itertools.count()
        #: Failures in a row, of current groups and of standbys, and when the next may start.
        self._row = self._standby_row = 0
        self._fatal_calls = FatalCalls(self._calls, self._policy.max_restarts)
        self._restart_at = self._standby_at = self._failed_at = -math.inf
        self._lost_host = False
        #: The worker for which `replace` has not been answered.
        self._replacing: int | None = None

    @property
    def max_restarts(self) -> float:
        return self._policy.max_restarts

    def restart_in(self, now: float) -> float | None:
        """The rest of the back-off, while there is no current group and another will start."""
        return None if self.current or self.stopping else max(self._restart_at - now, 0.0)

    def with_role(self, role: GroupRole) -> list[SupervisedGroup]:
        """Those that are not ending, the furthest along first."""
        found = (each for each in self.groups.values() if each.role is role and each.stage)
        return sorted(found, key=lambda each: -each.stage)

    # From the caller

    def submit(self, now: float, call: int, retries: float, patience: float) -> None:
        self._calls.add(now, call, retries, patience)
        if serving := self._serving():
            self._calls.send_to(serving.id)
        elif self.stopping and not self.gave_up:
            self._calls.withdraw(call)
        else:
            self._settle(now)

    def withdraw(self, now: float, call: int) -> None:
        self._calls.withdraw(call)
        self._settle(now)

    def replace(self, now: float, worker: int) -> None:
        """One at a time. `worker` is a new number."""
        if self.stopping:
            self._out(c.Replaced(worker, "stopped"))
        else:
            self._replacing = worker
            self._start(now, GroupRole.REPLACEMENT, worker)

    def cancel_replace(self, now: float) -> None:
        """It is not answered. After the switch, that stands."""
        self._replacing = None
        for group in self.with_role(GroupRole.REPLACEMENT):
            self._stop(group)
        self._settle(now)

    def close(self, now: float, abort: str | None = None) -> None:
        self.stopping = True
        for group in self.groups.values():
            unready = group is self.current and group.stage < GroupStage.READY and group.stage
            self._stop(group, abort or ("the start was cancelled" if unready else None))
        self._settle(now)

    def tick(self, now: float) -> None:
        self._settle(now)

    # From the groups

    def parked(self, now: float, id: int) -> None:
        if (group := self.groups[id]).stage:
            group.stage, group.since = GroupStage.PARKED, now
            self._settle(now)

    def ready(self, now: float, id: int) -> None:
        if (group := self.groups[id]).stage:
            group.stage, group.since = GroupStage.READY, now
            if group.role is GroupRole.REPLACEMENT:
                self._switch_to(now, group)
            self._settle(now)

    def answered(
        self, now: float, call: int, *, streams: bool = False, by_worker: bool = True
    ) -> None:
        """With `streams`, this was the first item of a stream that stays open until `withdraw`.

        Without `by_worker` it was a question of our own, which says nothing of the worker's health.
        """
        self._calls.answered(call, streams=streams)
        if by_worker:
            self._fatal_calls.clear()
        if self.with_role(GroupRole.RETIRED):
            self._settle(now)

    def failed(
        self, now: float, id: int, started: Collection[int] = (), *, lost_host: bool = False
    ) -> None:
        """`started` has the calls that any of its ranks may have begun."""
        group = self.groups[id]
        suspicion = self._calls.group_failed(now, id, started)
        was_wanted, group.stage, group.aborted = group.stage, GroupStage.ENDING, True
        if was_wanted and group is self.current:
            self.current = None
            self._count_failure(now, group, suspicion, lost_host)
        elif was_wanted and group.role is GroupRole.STANDBY:
            self._standby_row = self._policy.in_a_row(self._standby_row, now - group.since)
            self._standby_at = now + self._standby_policy.decide(self._standby_row).delay
        self._settle(now)

    def ended(self, now: float, id: int) -> None:
        group = self.groups.pop(id)
        self._calls.group_ended(id)
        self._retention.add(id, group.worker, group.served)
        if group.role is GroupRole.REPLACEMENT and group.worker == self._replacing:
            self._replacing = None
            self._out(c.Replaced(group.worker, "stopped" if self.stopping else "failed", id))
        if group is self.current:  # Somebody has closed it, which ends the supervision too.
            self.current = None
            self.close(now)
        else:
            self._settle(now)

    # Decisions

    def _count_failure(
        self, now: float, group: SupervisedGroup, suspicion: Suspicion, lost_host: bool
    ) -> None:
        if suspicion.repeated:
            self._blame_the_call(now, suspicion)
            return
        ready_for = now - group.since if group.served else 0
        if ready_for >= self._policy.reset_after:
            self._fatal_calls.clear()
        # A standby shares its hosts with the group that it took over from, and may share its fate.
        one_loss = now < self._failed_at + _SAME_FAULT or (lost_host and self._lost_host)
        if not (one_loss and group.started_at < self._failed_at):
            self._failed_at, self._lost_host = now, lost_host
            self._row = self._policy.in_a_row(self._row, ready_for)
        self._follow(now, self._policy.decide(max(self._row, 1)))

    def _blame_the_call(self, now: float, suspicion: Suspicion) -> None:
        """It uses up nobody else's restarts. But if call after call does so, the worker is bad."""
        self._row, self._restart_at = max(self._row - suspicion.newly, 0), now
        if suspicion.newly:
            self._fatal_calls.add()
        if self._fatal_calls.show_no_hope():
            self._follow(now, GIVE_UP)

    def _follow(self, now: float, decision: RestartDecision) -> None:
        if decision.restarts:
            self._restart_at = now + decision.delay
        else:
            self.gave_up = decision.reason
            self.close(now)

    def _switch_to(self, now: float, new: SupervisedGroup) -> None:
        if old := self._serving():
            old.role, old.since = GroupRole.RETIRED, now
        for group in (*self.with_role(GroupRole.CURRENT), *self.with_role(GroupRole.STANDBY)):
            self._stop(group)
        self.worker, self._row = new.worker, 0
        self._fatal_calls.clear()
        self._promote(now, new, "replacement")

    def _settle(self, now: float) -> None:
        self.wake_at = math.inf
        if self.stopping:
            self._finish()
            return
        self._keep_a_current_group(now)
        if serving := self._serving():
            serving.served = True
            self._calls.send_to(serving.id)
        self._calls.expire(now)
        self.wake_at = min(self.wake_at, self._calls.wake_at)
        self._close_retired(now)
        self._keep_standbys(now)
        self._retention.review(self.worker, serving=serving is not None)

    def _keep_a_current_group(self, now: float) -> None:
        ending = (each for each in self.groups.values() if not each.stage)
        reaped = not any(each.aborted or each.role is not GroupRole.RETIRED for each in ending)
        if self.current is None:
            if standbys := self.with_role(GroupRole.STANDBY):
                self._promote(now, standbys[0], "takeover")
            elif self._is_due(now, self._restart_at) and reaped:
                self._promote(now, self._start(now, GroupRole.CURRENT, self.worker), "start")
        if self.current and self.current.stage is GroupStage.PARKED and reaped:
            self.current.stage = GroupStage.STARTING
            self._out(c.ResumeGroup(self.current.id))

    def _close_retired(self, now: float) -> None:
        for group in self.with_role(GroupRole.RETIRED):
            if not self._calls.running_on(group.id):
                streaming = self._calls.streaming_on(group.id)
                if not streaming or self._is_due(now, group.since + self._linger):
                    self._stop(group)
        # Not for open streams, whose reader may be the very task that waits for the answer.
        old = (each for each in self.groups.values() if each.role is GroupRole.RETIRED)
        finishing = any(not each.stage or self._calls.running_on(each.id) for each in old)
        if self._replacing == self.worker and not finishing:
            self._replacing = None
            self._out(c.Replaced(self.worker, "done"))

    def _keep_standbys(self, now: float) -> None:
        """One at a time, and only beside a group that serves."""
        quiet = all(each.stage > GroupStage.STARTING for each in self.groups.values())
        wanted = len(self.with_role(GroupRole.STANDBY)) < self.standby
        if wanted and quiet and self._serving() and self._is_due(now, self._standby_at):
            self._start(now, GroupRole.STANDBY, self.worker)

    def _finish(self) -> None:
        if self.groups:
            return
        self._calls.refuse_waiting()
        self._retention.release_all()
        if self._replacing is not None:
            self._out(c.Replaced(self._replacing, "stopped"))
            self._replacing = None
        if not self.stopped:
            self.stopped = True
            self._out(c.Stopped())

    def _serving(self) -> SupervisedGroup | None:
        current = self.current
        return current if current and current.stage is GroupStage.READY else None

    def _is_due(self, now: float, at: float) -> bool:
        if now < at:
            self.wake_at = min(self.wake_at, at)
        return now >= at

    def _start(self, now: float, role: GroupRole, worker: int) -> SupervisedGroup:
        group = SupervisedGroup(next(self._ids), worker, role, now)
        self.groups[group.id], parks = group, self._parks and role is GroupRole.STANDBY
        self._out(c.LaunchGroup(group.id, worker, role is not GroupRole.CURRENT, parks))
        return group

    def _promote(self, now: float, group: SupervisedGroup, why: c.Promotion) -> None:
        self.current, group.role, group.since = group, GroupRole.CURRENT, now
        self._standby_row, self._standby_at = 0, now + _STANDBY_PAUSE * (why == "takeover")
        self._out(c.Promote(group.id, why))

    def _stop(self, group: SupervisedGroup, abort: str | None = None) -> None:
        if group.stage or (abort and not group.aborted):
            group.stage, group.aborted = GroupStage.ENDING, abort is not None
            self._out(c.StopGroup(group.id, abort, group.served))
