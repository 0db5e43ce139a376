"""Any fault, in any phase, on any launcher: one error, the right rank, and nothing left."""

import itertools
import operator
import os
import signal

import pytest

from coordinator import GroupError, GroupSpec, Timeouts, testing
from coordinator.model.spec import BUILT_IN_PHASES
from coordinator.testing import Fault
from tests.contract.launchers import ALL, PROCESSES, on
from tests.support import existing, pids_of, rank_of, world_sum

EXPECTED = {
    "raise": ("exception", None, None),
    "kill": ("exit", None, signal.SIGKILL),
    "segfault": ("exit", None, signal.SIGSEGV),
    "exit": ("exit", 0, None),
    "hang": ("timeout", None, None),
}
KINDS = list(EXPECTED)
#: Each fault in each phase, with the launchers of processes taking turns.
PAIRS = {
    (PROCESSES[(row + column) % len(PROCESSES)], phase, kind)
    for row, phase in enumerate(BUILT_IN_PHASES)
    for column, kind in enumerate(KINDS)
}
#: A fault other than an exception costs a new actor, so each of those strikes an actor only once.
ON_ACTORS = {"preflight": "hang", "device": "kill", "warmup": "segfault", "worker": "exit"}
PAIRS |= {("actors", phase, ON_ACTORS.get(phase, "raise")) for phase in BUILT_IN_PHASES}
TRIPLES = list(itertools.product(ALL, BUILT_IN_PHASES, KINDS))
MATRIX = [pytest.param(*each, marks=() if each in PAIRS else pytest.mark.long) for each in TRIPLES]


def test_a_plain_run_covers_every_pair_of_launcher_phase_and_fault():
    for pair in itertools.starmap(operator.itemgetter, itertools.combinations(range(3), 2)):
        assert set(map(pair, PAIRS)) == set(map(pair, TRIPLES))


@pytest.mark.parametrize(("launcher_kind", "phase", "kind"), MATRIX)
async def test_a_fault_in_any_phase_names_its_rank(launcher, launcher_kind, phase, kind):
    timeouts = Timeouts()
    if kind == "hang":
        timeouts = Timeouts(phases={phase: 3 if phase == "launch" else 1})
    spec = GroupSpec(tensor_parallel=2, timeouts=timeouts)
    if kind == "hang" and phase == "launch":  # The short limit is not meant for a cold start.
        async with testing.start(GroupSpec(2), launcher=launcher(2)):
            pass
    fault = Fault(kind, rank=1, phase=phase)
    starting = testing.start(spec, faults=[fault], launcher=launcher(2))
    with pytest.raises(GroupError) as caught:
        await starting
    error = caught.value
    assert fault.fired
    assert (error.kind, error.phase, error.ranks) == (EXPECTED[kind][0], phase, (1,)), error
    assert error.host and "rank 1" in str(error).splitlines()[0]
    assert starting.status().state == "failed" and starting.status().error is error
    if launcher_kind != "actors":  # Only a process's parent is sure to learn how it ended.
        assert (error.exit_code, error.signal) == EXPECTED[kind][1:]
        assert not existing(pids_of(starting)) and not error.survivors


@on("local", "actors")
async def test_an_error_in_a_call_reaches_every_pending_and_later_call(launcher):
    fault = Fault("raise", rank=1, call="world_sum", error=KeyError("lost"))
    group = await testing.start(GroupSpec(2), faults=[fault], launcher=launcher(2))
    futures = [group.submit(world_sum), group.submit(rank_of)]
    with pytest.raises(GroupError) as caught:
        await group.wait()
    error = caught.value
    assert (error.kind, error.phase, error.ranks) == ("exception", "call", (1,))
    assert type(error.__cause__) is KeyError
    assert all(future.exception(30) is error for future in futures)
    with pytest.raises(GroupError) as later:
        await group.call(rank_of)
    assert later.value is error
    await group.close()


@on("local", "hosts", "ray")
async def test_a_death_while_idle_fails_the_group(launcher):
    async with testing.start(GroupSpec(2), launcher=launcher(2)) as group:
        os.kill(pids_of(group)[1], signal.SIGKILL)
        with pytest.raises(GroupError) as caught:
            await group.wait()
    assert (caught.value.kind, caught.value.phase, caught.value.ranks) == ("exit", "idle", (1,))
