"""The supervisor's real machine, against groups that start, serve and fail by a seed."""

import math
import random
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...protocol.restarts import RestartPolicy
from ...protocol.supervision import commands as c
from ...protocol.supervision.machine import SupervisorMachine
from .clock import Clock, Pausable, SimLink
from .supervision_oracle import SimCall, SupervisionOracle

#: Seconds in which calls, faults and replacements come; then there is time to recover.
_BUSY, _CALM = 30.0, 2000.0


@dataclass(eq=False)
class _SimGroup:
    id: int
    worker: int
    #: Carries what it reports to the supervisor.
    link: SimLink
    #: The first is running.
    calls: deque[SimCall] = field(default_factory=deque)
    alive: bool = True
    closing: bool = False


class SupervisionSimulation:
    def __init__(self, rng: random.Random, log: Callable[[str], None] | None = None) -> None:
        self._rng, self._log, self.clock = rng, log, Clock()
        limit, standby = rng.choice([0, 1, 3, math.inf, math.inf]), rng.choice([0, 1, 1, 2])
        policy = RestartPolicy(limit, rng.choice([0, 1]), 5, rng.choice([3, 600]))
        parks = bool(standby) and rng.random() < 0.3
        self.machine = SupervisorMachine(policy, standby, parks, linger=5)
        self.oracle = SupervisionOracle(self.clock, standby, max(limit, standby))
        self._groups: dict[int, _SimGroup] = {}
        self._broken_workers: set[int] = set()
        self._workers, self._timer_at = 0, math.inf
        self.struck: Counter[str] = Counter()

    def run(self) -> None:
        rng, clock = self._rng, self.clock
        plan = {self._submit: 40, self._strike: 6, self._replace: 3, self._cancel_replace: 1}
        for action, most in plan.items():
            for _ in range(rng.randint(0, most)):
                clock.at(rng.uniform(0, _BUSY), action)
        if rng.random() < 0.3:
            clock.at(rng.uniform(0, _BUSY), self._close)
        self._input(self.machine.tick)
        clock.run(_CALM)
        self.oracle.check_recovered()
        self._close()
        clock.run(math.inf)
        self.oracle.check_end()

    def _input(self, method: Callable[..., None], *args: Any, **options: Any) -> None:
        machine, now = self.machine, self.clock.now
        self.oracle.hear(method.__name__, *args)
        method(now, *args, **options)
        if self._log:
            self._log(f"{now:9.4f} {method.__name__}{args}: {list(machine.commands)}")
        self.oracle.gave_up(machine.gave_up is not None)
        while machine.commands:
            self.oracle.check(command := machine.commands.popleft())
            self._obey(command)
        self.oracle.check_settled()
        if machine.wake_at != self._timer_at:
            self._timer_at = machine.wake_at
            if machine.wake_at < math.inf:
                self.clock.at(machine.wake_at, self._tick, machine.wake_at)

    def _tick(self, at: float) -> None:
        if at == self._timer_at:
            self._timer_at = math.inf
            self._input(self.machine.tick)

    # The caller

    def _submit(self) -> None:
        rng, calls = self._rng, self.oracle.calls
        retries, patience = rng.choice([0, 0, 1, 3, math.inf]), rng.choice([0, 1, 60])
        call = SimCall(len(calls), retries, patience, rng.random() < 0.03, rng.random() < 0.2)
        calls.append(call)
        self._input(self.machine.submit, call.id, retries, patience)
        if call.streams or rng.random() < 0.1:
            self.clock.after(rng.expovariate(0.3), self._input, self.machine.withdraw, call.id)
        if rng.random() < 0.5:
            self.clock.after(rng.expovariate(50), self._submit)

    def _replace(self) -> None:
        if not self.oracle.replacing:
            self._workers += 1
            if self._rng.random() < 0.3:
                self._broken_workers.add(self._workers)
            self._input(self.machine.replace, self._workers)

    def _cancel_replace(self) -> None:
        if self.oracle.replacing:
            self._input(self.machine.cancel_replace)

    def _close(self) -> None:
        self._input(self.machine.close, self._rng.choice([None, None, "the block was left"]))

    def _strike(self) -> None:
        """One group, or a host that all share; and sometimes another during what follows."""
        rng, alive = self._rng, [each for each in self._groups.values() if each.alive]
        lost_host = rng.random() < 0.15
        for group in alive if lost_host else rng.sample(alive, min(len(alive), 1)):
            self.clock.after(rng.random() * lost_host, self._fail, group, "fault", lost_host)
        if rng.random() < 0.3:
            self.clock.after(rng.expovariate(10), self._strike)

    # The groups

    def _obey(self, command: c.SupervisorCommand) -> None:
        match command:
            case c.LaunchGroup(id, worker, _, parks):
                link = SimLink(self.clock, self._rng, 0.001, Pausable())
                self._groups[id] = _SimGroup(id, worker, link)
                self._soon(1, self._park if parks else self._finish_start, self._groups[id])
            case c.ResumeGroup(id):
                self._soon(1, self._finish_start, self._groups[id])
            case c.StopGroup(id, None):
                self._groups[id].closing = True
                self._soon(0.1, self._leave_if_idle, self._groups[id])
            case c.StopGroup(id):
                self._soon(0.01, partial(self._fail, why="abort"), self._groups[id])
            case c.SendCall(call, id):
                (group := self._groups[id]).calls.append(self.oracle.calls[call])
                if len(group.calls) == 1 and group.alive:
                    self._begin_call(group)
            case c.Promote(_, why):
                self.struck[why] += 1

    def _soon(self, mean: float, action: Callable[[_SimGroup], None], group: _SimGroup) -> None:
        def if_alive() -> None:
            if group.alive:
                action(group)

        self.clock.after(self._rng.expovariate(1 / mean), if_alive)

    def _park(self, group: _SimGroup) -> None:
        group.link.send(self._input, self.machine.parked, group.id)

    def _finish_start(self, group: _SimGroup) -> None:
        if group.worker in self._broken_workers:
            self._fail(group, "broken worker")
        else:
            group.link.send(self._input, self.machine.ready, group.id)

    def _begin_call(self, group: _SimGroup) -> None:
        self.oracle.check_run(call := group.calls[0])
        self._soon(0.1, partial(self._fail, why="poison") if call.kills else self._end_call, group)

    def _end_call(self, group: _SimGroup) -> None:
        call = group.calls.popleft()
        group.link.send(partial(self._input, streams=call.streams), self.machine.answered, call.id)
        if group.calls:
            self._begin_call(group)
        self._leave_if_idle(group)

    def _leave_if_idle(self, group: _SimGroup) -> None:
        if group.closing and not group.calls:
            group.alive = False
            group.link.send(self._input, self.machine.ended, group.id)

    def _fail(self, group: _SimGroup, why: str, lost_host: bool = False) -> None:
        if group.alive:
            group.alive, started = False, [call.id for call in group.calls][:1]
            self.struck["lost host" if lost_host else why] += 1
            report = partial(self._input, lost_host=lost_host)
            group.link.send(report, self.machine.failed, group.id, started)
            ended = self._input, self.machine.ended, group.id
            self.clock.after(self._rng.choice([0.01, 0.05, 3]), group.link.send, *ended)
