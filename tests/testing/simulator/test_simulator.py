"""The protocol under simulation, and proof that the simulator would notice if it were wrong."""

import random
import subprocess
import sys

import pytest

from coordinator import FailureKind, Timeouts
from coordinator.diagnosis import blame
from coordinator.diagnosis.evidence import Exited
from coordinator.protocol import drain
from coordinator.protocol.machine import Machine
from coordinator.protocol.states.healthy import HealthyState
from coordinator.protocol.states.killing import KillingState
from coordinator.protocol.states.starting import StartingState
from coordinator.protocol.step_tracker import StepTracker
from coordinator.system.clock import AwakeClock
from coordinator.testing import SimulationError, simulate
from coordinator.testing.simulator import oracle, scenario
from coordinator.testing.simulator.scenario import SimFault, SimRequest
from coordinator.testing.simulator.simulation import Simulation
from tests.testing.simulator.scenarios import healthy


@pytest.mark.parametrize("runs", [500, pytest.param(3000, marks=pytest.mark.long)])
def test_the_promises_hold_under_every_kind_of_fault(runs):
    outcomes = [simulate(seed) for seed in range(runs)]
    struck = {kind for outcome in outcomes for kind in outcome.struck}
    assert struck == {*scenario._IN_CALL, *scenario._TIMED, "no_room", "disagree"}
    endings = {outcome.cause and outcome.cause.kind for outcome in outcomes}
    assert endings == {None, *FailureKind} - {FailureKind.PLACEMENT}
    assert any(len(set(outcome.struck)) == 3 for outcome in outcomes)


def test_a_victims_exit_during_the_last_inspection_does_not_take_the_blame():
    outcome = simulate(4931)
    assert {"skip", "kill"} <= set(outcome.struck), "the seed no longer draws this race"
    assert outcome.cause.ranks == (5,)


def test_a_victims_exit_ahead_of_an_idle_culprits_does_not_take_the_blame():
    outcome = simulate(94144)
    assert {"skip", "kill"} <= set(outcome.struck), "the seed no longer draws this race"
    assert outcome.cause.ranks == (1,)


def test_a_rank_that_is_stopped_inside_a_collective_counts_for_the_side_that_entered_it():
    outcome = simulate(84691)
    assert {"skip", "stop"} <= set(outcome.struck), "the seed no longer draws this race"
    assert outcome.cause.ranks == (2,)


@pytest.mark.parametrize("seed", [28044, 35011, 64428])
def test_a_script_that_ends_during_a_probe_is_not_judged_by_its_older_log(seed):
    outcome = simulate(seed)
    assert {"slow", "loading"} & set(outcome.struck), "the seed no longer draws this race"
    assert outcome.cause is None


def test_a_seed_replays_the_same_run_in_another_process():
    seed = next(seed for seed in range(100) if len(simulate(seed).struck) > 1)
    lines = []
    simulate(seed, log=lines.append)
    command = [sys.executable, "-m", "coordinator.testing.simulator", "--replay", str(seed)]
    replayed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert replayed.stdout.splitlines() == lines


class DropsDeaths(Machine):
    def receive(self, now, host, message):
        if not isinstance(message, Exited):
            super().receive(now, host, message)


def pass_barrier_early(self, now, step, rank):
    if len(step.waiting) == 1:
        self._pass_barrier(now, step)


def forget_to_kill(self, kill):
    self._swept = set(self.group.members.heard)
    self._finish()


def first_catch(promise, **options):
    for seed in range(3000):
        try:
            simulate(seed, **options)
        except SimulationError as error:
            if getattr(error.__cause__, "promise", None) == promise:
                return error
    pytest.fail(f"no run broke the promise {promise!r}")


def test_a_broken_machine_is_caught_with_the_seed_that_replays_it():
    error = first_catch(oracle.NAMES_THE_CAUSE, machine=DropsDeaths)
    assert f"--replay {error.seed}" in str(error)
    simulate(error.seed)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "promise"),
    [
        (StartingState, "_answered", pass_barrier_early, oracle.KEEPS_ORDER),
        (HealthyState, "_check_deadlines", lambda *_: None, oracle.NEVER_HANGS),
        (StepTracker, "progressed", lambda *_: None, oracle.SPARES_THE_HEALTHY),
        (KillingState, "_kill", forget_to_kill, oracle.LEAVES_NOTHING),
        (drain, "behind", lambda counts: [], oracle.LOSES_NO_WORK),
        (blame, "weigh", lambda report: blame.Weight.CAUSE, oracle.NAMES_THE_CAUSE),
        (AwakeClock, "__call__", lambda self: self._source(), oracle.SPARES_THE_HEALTHY),
    ],
    ids=[
        "a barrier is passed early",
        "no deadlines",
        "progress is ignored",
        "nothing is killed",
        "drain ends early",
        "first report wins",
        "a stalled caller's time counts",
    ],
)
def test_a_broken_part_is_caught(monkeypatch, owner, name, broken, promise):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, broken)
        error = first_catch(promise)
    assert f"--replay {error.seed}" in str(error)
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
        world = Simulation(plan, random.Random(seed))
        world.victim_styles = ("exits",)
        world.run()
        assert world.oracle.cause.ranks == (2,)


def test_a_hang_is_not_blamed_on_another_ranks_recoverable_error():
    plan = healthy(3)._replace(
        requests=(SimRequest("call", "work"), SimRequest("close", "close")),
        faults=(SimFault("recover", 0, "work"), SimFault("hang", 2, "work")),
        timeouts=Timeouts(call=2),
    )
    world = Simulation(plan, random.Random(0))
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
    world = Simulation(healthy(3)._replace(requests=requests, faults=faults), random.Random(0))
    world.run()
    assert (world.oracle.cause, sorted(world.struck)) == (None, ["loading", "recover"])


def test_exits_are_put_down_to_a_host_that_has_fallen_silent():
    plan = healthy(4, per_host=2)._replace(phases=(), faults=(SimFault("segfault", 3, "call0"),))
    world = Simulation(plan, random.Random(0))
    world.victim_styles = ("exits",)
    # The cut comes between the crash and the news of it.
    world.hosts[1].reaped = lambda *_: world._fire(SimFault("partition", 3))
    world.run()
    assert (world.oracle.cause.kind, world.oracle.cause.host) == ("unreachable", "host1")


def test_the_coordinators_sends_do_not_grow_with_the_group():
    def sends(world_size):
        lines = []
        Simulation(healthy(world_size), random.Random(0), log=lines.append).run()
        return sum("message=Step(" in line for line in lines)

    assert sends(8) == sends(256) > 8
