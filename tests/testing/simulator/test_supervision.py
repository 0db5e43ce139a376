"""The supervisor under simulation, and proof that the simulator would notice if it were wrong."""

import random
from collections import Counter

import pytest

from coordinator.protocol.supervision import calls
from coordinator.protocol.supervision.calls import CallQueue, Suspicion
from coordinator.protocol.supervision.machine import GroupRole, SupervisorMachine
from coordinator.protocol.supervision.retention import Retention
from coordinator.testing.simulator import oracle, supervision_oracle
from coordinator.testing.simulator.supervision import SupervisionSimulation

group_failed, with_role = CallQueue.group_failed, SupervisorMachine.with_role


def run(seed):
    world = SupervisionSimulation(random.Random(seed))
    world.run()
    return world.struck


def test_every_kind_of_fault_and_promotion_is_drawn():
    faults = {"fault", "lost host", "poison", "broken worker", "abort"}
    assert set(sum(map(run, range(100)), Counter())) == faults | {
        "start",
        "takeover",
        "replacement",
    }


def assume_unstarted(self, now, group, started):
    return group_failed(self, now, group, ())


def blame_the_group(self, *args):
    group_failed(self, *args)
    return Suspicion(False, False)


def reverse_order(self, *args):
    suspicion = group_failed(self, *args)
    self._waiting = dict(reversed(self._waiting.items()))
    return suspicion


def overlook_standbys(self, role):
    return [] if role is GroupRole.STANDBY and not self.current else with_role(self, role)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "promise"),
    [
        (CallQueue, "group_failed", assume_unstarted, supervision_oracle.REPEATS_WITH_LEAVE),
        (CallQueue, "group_failed", blame_the_group, oracle.SPARES_THE_HEALTHY),
        (CallQueue, "group_failed", reverse_order, supervision_oracle.KEEPS_CALLS_IN_ORDER),
        (CallQueue, "running_on", lambda *_: False, oracle.LOSES_NO_WORK),
        (SupervisorMachine, "with_role", overlook_standbys, supervision_oracle.TAKES_OVER_AT_ONCE),
        (SupervisorMachine, "_keep_standbys", lambda *_: None, oracle.NEVER_HANGS),
        (Retention, "review", lambda *_, **__: None, oracle.LEAVES_NOTHING),
        (calls, "MOST_FAILURES", 2, oracle.LOSES_NO_WORK),
    ],
    ids=range(8),
)
def test_a_broken_part_is_caught(monkeypatch, owner, name, broken, promise):
    monkeypatch.setattr(owner, name, broken)
    for seed in range(300):
        try:
            run(seed)
        except oracle.Violation as violation:
            if violation.promise == promise:
                return
    pytest.fail(f"no run broke the promise {promise!r}")
