"""The protocol under simulation, and proof that the simulator would notice if it were wrong."""

import random
import subprocess
import sys

import pytest

from coordinator import FailureKind, Timeouts
from coordinator.control.engine.clock import AwakeClock
from coordinator.diagnosis import blame
from coordinator.protocol import drain
from coordinator.protocol import messages as m
from coordinator.protocol.machine import Machine
from coordinator.testing import SimulationError, simulate
from coordinator.testing.simulator import oracle, scenario
from coordinator.testing.simulator.scenario import SimFault, SimRequest, healthy
from coordinator.testing.simulator.world import World


def test_the_promises_hold_under_every_kind_of_mishap():
    outcomes = [simulate(seed) for seed in range(1500)]
    struck = {kind for outcome in outcomes for kind in outcome.struck}
    assert struck == {*scenario._IN_CALL, *scenario._TIMED, "no_room", "disagree"}
    endings = {outcome.cause and outcome.cause.kind for outcome in outcomes}
    assert endings == {None, *FailureKind} - {FailureKind.PLACEMENT}
    assert any(len(set(outcome.struck)) == 3 for outcome in outcomes)


def test_a_seed_replays_the_same_run_in_another_process():
    seed = next(seed for seed in range(100) if len(simulate(seed).struck) > 1)
    lines = []
    simulate(seed, log=lines.append)
    command = [sys.executable, "-m", "coordinator.testing.simulator", "--replay", str(seed)]
    replayed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert replayed.stdout.splitlines() == lines


class DropsDeaths(Machine):
    def receive(self, now, host, message):
        if not isinstance(message, m.Exited):
            super().receive(now, host, message)


class PassesBarrierEarly(Machine):
    def _answered(self, now, job, rank):
        if self.state != "starting":
            super()._answered(now, job, rank)
        elif len(job.waiting) == 1:
            self._pass_barrier(now, job)


class HasNoDeadlines(Machine):
    def _judge_deadlines(self, now):
        return False


class IgnoresProgress(Machine):
    def _progress(self, now, progress):
        pass


class ForgetsToKill(Machine):
    def _kill(self, now, *, clean):
        self._swept = set(self.members.heard)
        self._finish()


def first_catch(promise, **options):
    for seed in range(3000):
        try:
            simulate(seed, **options)
        except SimulationError as error:
            if getattr(error.__cause__, "promise", None) == promise:
                return error
    pytest.fail(f"no run broke the promise {promise!r}")


@pytest.mark.parametrize(
    ("machine", "promise"),
    [
        (DropsDeaths, oracle.NAMES_THE_CAUSE),
        (PassesBarrierEarly, oracle.KEEPS_ORDER),
        (HasNoDeadlines, oracle.NEVER_HANGS),
        (IgnoresProgress, oracle.SPARES_THE_HEALTHY),
        (ForgetsToKill, oracle.LEAVES_NOTHING),
    ],
)
def test_a_broken_machine_is_caught_with_the_seed_that_replays_it(machine, promise):
    error = first_catch(promise, machine=machine)
    assert f"--replay {error.seed}" in str(error)
    simulate(error.seed)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "promise"),
    [
        (drain, "behind", lambda counts: [], oracle.LOSES_NO_WORK),
        (blame, "weigh", lambda report: blame.Weight.CAUSE, oracle.NAMES_THE_CAUSE),
        (AwakeClock, "__call__", lambda self: self._source(), oracle.SPARES_THE_HEALTHY),
    ],
    ids=["drain ends early", "first report wins", "a stalled caller's time counts"],
)
def test_a_broken_part_is_caught(monkeypatch, owner, name, broken, promise):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, broken)
        error = first_catch(promise)
    simulate(error.seed)


@pytest.mark.parametrize("hops", [0, 8], ids=["alone", "after losing a peer off its main thread"])
def test_a_culprit_still_cleaning_up_is_named_though_its_victims_exit_first(hops):
    requests = (
        SimRequest("call", "chatter", hops=hops),
        SimRequest("call", "fails", collective=True),
        SimRequest("close", "close"),
    )
    plan = healthy(4, per_host=2)._replace(
        phases=(), requests=requests, faults=(SimFault("raise_late", 2, "fails"),)
    )
    for seed in range(60):
        world = World(plan, random.Random(seed))
        world.victim_styles = ("exits",)
        world.run()
        assert world.oracle.cause.ranks == (2,)


def test_a_hang_is_not_blamed_on_another_ranks_recoverable_error():
    plan = healthy(3)._replace(
        requests=(SimRequest("call", "work"), SimRequest("close", "close")),
        faults=(SimFault("recover", 0, "work"), SimFault("hang", 2, "work")),
        timeouts=Timeouts(call=2),
    )
    world = World(plan, random.Random(0))
    world.run()
    assert (world.oracle.cause.kind, world.oracle.cause.ranks) == ("timeout", (2,))
    assert "rank 0 had raised ValueError, which is recoverable" in world.oracle.cause.details


def test_a_rank_paused_by_a_recoverable_error_is_not_a_deadlock_for_the_next_call():
    requests = (
        SimRequest("call", "first", awaited=False),
        SimRequest("call", "second", collective=True),
        SimRequest("close", "close"),
    )
    faults = (SimFault("recover", 0, "first"), SimFault("loading", 1, "first"))
    world = World(healthy(3)._replace(requests=requests, faults=faults), random.Random(0))
    world.run()
    assert (world.oracle.cause, sorted(world.struck)) == (None, ["loading", "recover"])


def test_exits_are_put_down_to_a_host_that_has_fallen_silent():
    plan = healthy(4, per_host=2)._replace(phases=(), faults=(SimFault("segfault", 3, "call0"),))
    world = World(plan, random.Random(0))
    world.victim_styles = ("exits",)
    # The cut comes between the crash and the news of it.
    world.hosts[1].reaped = lambda *_: world._fire(SimFault("partition", 3))
    world.run()
    assert (world.oracle.cause.kind, world.oracle.cause.host) == ("unreachable", "host1")


def test_the_coordinators_sends_do_not_grow_with_the_group():
    def sends(world_size):
        lines = []
        World(healthy(world_size), random.Random(0), log=lines.append).run()
        return sum("message=Step(" in line for line in lines)

    assert sends(8) == sends(256) > 8
