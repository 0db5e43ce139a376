import math
import random

import pytest

from coordinator.diagnosis.evidence import Evidence, Wait
from coordinator.diagnosis.hangs.deadlock import DeadlockDetector
from tests.diagnosis.samples import World, by_rank, entry, in_torch, user

FOUR = World(4, tp=(2, 3))
TWO = World(2, pair=(0, 1))


def watch(evidence, *, grace=3.0, members=None, left=()):
    """The first verdict in a minute of probes, and its time. `evidence` may depend on the time."""
    detector = DeadlockDetector(grace)
    for now in (tick / 2 for tick in range(120)):
        seen = evidence(now) if callable(evidence) else evidence
        running = {rank: e.view.step if e.view else 1 for rank, e in seen.items()}
        running |= dict.fromkeys(left)
        steps = members or {step: list(running) for step in running.values() if step}
        if verdict := detector.observe(now, seen, running, steps, left):
            return verdict, now
    return None, None


def test_a_rank_that_skipped_a_collective_is_named_after_the_grace_period():
    verdict, at = watch(FOUR.all_wait_but(FOUR.finished(2)))
    assert (verdict.kind, verdict.ranks, at) == ("deadlock", (2,), 3.0)
    assert verdict.summary == (
        "rank 2 has finished while ranks 0-1,3 wait in all_reduce #5 of group 'world'"
    )


def test_a_different_collective_needs_no_grace_period():
    verdict, at = watch(FOUR.all_wait_but(FOUR.waiting(2, "broadcast")), grace=600)
    assert (verdict.kind, verdict.ranks, at) == ("deadlock", (2,), 1.0)
    assert verdict.summary == (
        "rank 2 calls broadcast, ranks 0-1,3 call all_reduce, as collective #5 of group 'world'"
    )


def test_a_rank_that_is_through_a_broadcast_still_shows_which_side_is_odd():
    world = World(3)
    through = world.working(2, entry("broadcast", done=True))
    verdict, _ = watch(by_rank(world.waiting(0, "broadcast"), world.waiting(1), through))
    assert verdict.ranks == (1,)


@pytest.mark.parametrize(("op", "doomed"), [("gather", False), ("all_gather", True)])
def test_a_rank_may_get_through_a_gather_once_its_slow_root_comes(op, doomed):
    world = World(3)
    evidence = by_rank(world.working(0), world.waiting(1, op), world.calling(2, "recv", 1))
    assert (watch(evidence)[0] is not None) == doomed


@pytest.mark.parametrize(("state", "blamed"), [("working", None), ("finished", (1,))])
def test_a_callback_may_yet_run_while_a_finished_ranks_collective_can_end(state, blamed):
    world = World(3, inner=(0, 1), outer=(1, 2))
    chained = world.finished(1, entry(group="inner"))
    verdict, _ = watch(by_rank(getattr(world, state)(0), chained, world.waiting(2, group="outer")))
    assert (verdict and verdict.ranks) == blamed


def test_two_ranks_that_disagree_name_no_culprit():
    verdict, _ = watch(by_rank(TWO.waiting(0), TWO.waiting(1, "barrier")))
    assert (verdict.kind, verdict.ranks) == ("deadlock", ())


def test_a_majority_is_not_declared_while_absent_members_could_overturn_it():
    world = World(6)
    early = [world.waiting(0), world.waiting(1, "barrier"), world.waiting(2, "barrier")]

    def evidence(now):
        late = world.waiting if now >= 1.5 else world.working
        return by_rank(*early, *map(late, (3, 4, 5)))

    assert watch(evidence)[0].ranks == (1, 2)


def test_unequal_sizes_that_hang_are_a_mismatch():
    verdict, _ = watch(FOUR.all_wait_but(FOUR.waiting(1, size=8)))
    assert (verdict.kind, verdict.ranks) == ("mismatch", (1,))
    assert "rank 1 gives Float[8], ranks 0,2-3 give Float[4]" in verdict.summary


def test_a_cycle_across_groups_blames_its_smaller_side():
    world = World(8, tp=(4, 5, 6, 7))
    verdict, at = watch(world.all_wait_but(*(world.waiting(r, group="tp") for r in (4, 5, 7))))
    assert (verdict.ranks, at) == ((6,), 1.0)
    assert "rank 6 has not entered all_reduce #5 of group 'tp'" in verdict.details


def test_a_cycle_of_two_names_both_and_not_those_who_wait_for_them():
    assert watch(FOUR.all_wait_but(FOUR.waiting(2, group="tp")))[0].ranks == (2, 3)


def test_ranks_that_both_receive_first_are_deadlocked():
    verdict, at = watch(by_rank(TWO.calling(0, "recv", 1), TWO.calling(1, "recv", 0)))
    assert (verdict.kind, at) == ("deadlock", 3.0)
    assert "rank 0 waits in recv from rank 1" in verdict.summary


def test_the_end_of_a_chain_of_waits_is_blamed():
    evidence = by_rank(
        FOUR.finished(0), *(FOUR.calling(rank, "recv", rank - 1) for rank in (1, 2, 3))
    )
    assert watch(evidence)[0].ranks == (0,)


def test_a_script_rank_that_left_before_the_rendezvous_is_named():
    evidence = by_rank(*(FOUR.calling(r, "init_process_group", 0, 1, 2, 3) for r in (0, 1, 3)))
    verdict, _ = watch(evidence, left=(2,))
    assert verdict.ranks == (2,)
    assert verdict.summary.startswith("rank 2 has exited while")


def test_an_infinite_grace_period_turns_detection_off():
    assert watch(FOUR.all_wait_but(FOUR.waiting(2, "barrier")), grace=math.inf)[0] is None


def test_the_grace_period_restarts_when_the_absent_rank_does_something():
    def evidence(now):
        return FOUR.all_wait_but(FOUR.finished(2, activity=int(now >= 2)))

    assert watch(evidence)[1] == 5.0


def on_a_handle(world, rank, *entries, op="wait()", **more):
    return world.rank(rank, user(source="handle.wait()"), *entries, wait=Wait(op), **more)


HEALTHY = {
    "computes first": FOUR.all_wait_but(FOUR.working(2)),
    "issued it asynchronously": FOUR.all_wait_but(FOUR.finished(2, entry())),
    "has a thread": FOUR.all_wait_but(FOUR.finished(2, background=True)),
    "does not answer": FOUR.all_wait_but(Evidence(2, "R", 1.0)),
    "record not read": FOUR.all_wait_but(FOUR.finished(2, recorded=False)),
    "all have entered": FOUR.all_wait_but(),
    "nobody waits": by_rank(FOUR.finished(2), *map(FOUR.working, (0, 1, 3))),
    "a thread can break the cycle": FOUR.all_wait_but(FOUR.waiting(2, group="tp", background=True)),
    "works with one in flight": by_rank(TWO.working(0, entry()), TWO.waiting(1, group="pair")),
    "one of two handles can end": by_rank(
        on_a_handle(FOUR, 2, entry(), entry(group="tp")),
        FOUR.working(3),
        *map(FOUR.finished, (0, 1)),
    ),
    "the handle may be an irecv": by_rank(
        on_a_handle(FOUR, 2, entry(group="tp"), p2p=True),
        FOUR.waiting(3),
        *map(FOUR.working, (0, 1)),
    ),
    "send meets recv": by_rank(TWO.calling(0, "send", 1), TWO.calling(1, "recv", 0)),
    "any source may yet send": by_rank(
        FOUR.calling(0, "recv", 1, 2, 3), FOUR.working(1), *map(FOUR.finished, (2, 3))
    ),
    "the source is an outsider": by_rank(TWO.calling(0, "recv", 1, name="rlhf"), TWO.finished(1)),
    "unknown source": by_rank(TWO.calling(0, "recv"), TWO.finished(1)),
    "already made the group": by_rank(
        TWO.calling(0, "new_group", 0, 1, name="pair"), TWO.finished(1)
    ),
    "two spellings": by_rank(
        TWO.waiting(0, "all_gather"), TWO.rank(1, in_torch("all_gather"), entry("_allgather_base"))
    ),
    "equal bytes": by_rank(
        TWO.waiting(0), TWO.rank(1, in_torch("all_reduce"), entry(size=16, dtype="Byte"))
    ),
    "uneven all_to_all": by_rank(
        TWO.waiting(0, "all_to_all"), TWO.waiting(1, "all_to_all", size=9)
    ),
    "keeps communicating": lambda now: FOUR.all_wait_but(
        FOUR.waiting(2, group="tp", activity=int(now * 2))
    ),
    "a long isend is arriving": lambda now: by_rank(
        TWO.calling(0, "recv", 1, traffic=int(now * 1e6)), TWO.finished(1)
    ),
    "computes in backward": lambda now: by_rank(
        on_a_handle(TWO, 0, entry(), op="backward", cpu=now), TWO.waiting(1, group="pair")
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_group_that_can_go_on_is_left_alone(case):
    assert watch(HEALTHY[case], grace=1)[0] is None


def test_a_rank_outside_the_call_is_not_blamed_for_being_idle():
    evidence = by_rank(TWO.calling(0, "recv", 1), TWO.finished(1))
    assert watch(evidence, members={1: [0]})[0] is None
    assert watch(evidence, members={1: [0, 1]})[0].ranks == (1,)


def test_an_idle_backward_counts_as_a_wait():
    assert watch(by_rank(on_a_handle(TWO, 0, entry(), op="backward"), TWO.finished(1)))[0]


def play(world, programs, slow):
    """Runs each rank's (group, blocking) list as far as it goes. Slow ranks halt at an index."""
    issued = {rank: [] for rank in world.ranks}

    def count(rank, group):
        return sum(name == group for name, _ in issued[rank])

    def ended(group, number):
        return all(count(member, group) >= number for member in world.groups[group])

    def blocked(rank):
        group, blocking = issued[rank][-1] if issued[rank] else (None, False)
        return blocking and not ended(group, count(rank, group))

    def can_step(rank):
        return not blocked(rank) and len(issued[rank]) < slow.get(rank, len(programs[rank]))

    while ready := list(filter(can_step, world.ranks)):
        issued[ready[0]].append(programs[ready[0]][len(issued[ready[0]])])
    evidence = {}
    for rank, ops in issued.items():
        names = [group for group, _ in ops]
        numbered = [(group, names[: i + 1].count(group)) for i, group in enumerate(names)]
        entries = [entry(group=g, sequence=4 + n, done=ended(g, n)) for g, n in numbered]
        if blocked(rank):
            evidence[rank] = world.rank(rank, in_torch("all_reduce"), *entries)
        else:
            evidence[rank] = (world.working if rank in slow else world.finished)(rank, *entries)
    return evidence, any(map(blocked, world.ranks))


def random_program(rng):
    size = rng.randint(2, 6)
    groups = {f"g{i}": tuple(sorted(rng.sample(range(size), rng.randint(2, size)))) for i in (0, 1)}
    world = World(size, **groups)
    order = rng.choices(list(world.groups), k=rng.randint(1, 8))
    return world, {
        rank: [(group, rng.random() < 0.7) for group in order if rank in world.groups[group]]
        for rank in world.ranks
    }


def test_no_correct_program_is_aborted_wherever_its_slow_ranks_pause():
    waited = 0
    for seed in range(150):
        rng = random.Random(seed)
        world, programs = random_program(rng)
        slow = {r: rng.randint(0, len(programs[r])) for r in world.ranks if rng.random() < 0.4}
        evidence, blocked = play(world, programs, slow)
        waited += blocked
        detector, running = DeadlockDetector(1), {rank: e.view.step for rank, e in evidence.items()}
        for now in (0, 5):
            assert not detector.observe(now, evidence, running, {1: world.ranks}, ()), seed
    assert waited > 50


def test_every_hang_from_a_dropped_or_reordered_collective_is_found():
    hangs = 0
    for seed in range(200):
        rng = random.Random(seed)
        world, programs = random_program(rng)
        faulty = programs[rng.choice(world.ranks)]
        rng.shuffle(faulty)
        del faulty[: rng.randint(0, 1)]
        evidence, blocked = play(world, programs, {})
        if blocked:
            hangs += 1
            assert watch(evidence)[0].kind == "deadlock", seed
    assert hangs > 50
