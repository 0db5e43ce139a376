import math

import pytest

from coordinator.diagnosis.evidence import Child, Evidence
from coordinator.diagnosis.operations import ANY, CREATION, Series
from tests.diagnosis.samples import World, by_rank, entry, key_wait, transfer, watch

FOUR = World(4, tp=(2, 3))
TWO = World(2, pair=(0, 1))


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
    assert "it is a tie: among ranks 0-1 no side is the smaller" in verdict.details


def test_a_majority_is_not_declared_while_absent_members_could_overturn_it():
    world = World(6)
    early = [world.waiting(0), world.waiting(1, "barrier"), world.waiting(2, "barrier")]

    def evidence(now):
        late = world.waiting if now >= 1.5 else world.working
        return by_rank(*early, *map(late, (3, 4, 5)))

    assert watch(evidence)[0].ranks == (1, 2)


@pytest.mark.parametrize(("size", "skippers"), [(3, (0,)), (5, (0, 1))])
def test_ranks_that_are_stopped_in_a_collective_count_for_its_side(size, skippers):
    world = World(size)
    stopped = [world.waiting(rank, state="T")._replace(view=None) for rank in world.ranks[:-1]]
    verdict, _ = watch(world.all_wait_but(*stopped, *map(world.finished, skippers)))
    assert verdict.ranks == skippers


@pytest.mark.parametrize("arrival", [2.5, 6.0])
def test_a_lone_waiter_is_not_blamed_for_coming_before_its_side(arrival):
    world = World(5)

    def evidence(now):
        late = world.waiting if now >= arrival else world.working
        return world.all_wait_but(*map(world.finished, (0, 1)), *map(late, (3, 4)))

    assert watch(evidence)[0].ranks == (0, 1)


def test_unequal_sizes_that_hang_are_a_mismatch():
    verdict, _ = watch(FOUR.all_wait_but(FOUR.waiting(1, size=8)))
    assert (verdict.kind, verdict.ranks) == ("mismatch", (1,))
    assert "rank 1 gives Float[8], ranks 0,2-3 give Float[4]" in verdict.summary


def test_a_cycle_across_groups_blames_its_smaller_side():
    world = World(8, tp=(4, 5, 6, 7))
    verdict, at = watch(world.all_wait_but(*(world.waiting(r, group="tp") for r in (4, 5, 7))))
    assert (verdict.ranks, at) == ((6,), 1.0)
    assert "rank 6 has not entered all_reduce #5 of group 'tp'" in verdict.details


def test_of_two_in_a_cycle_the_one_with_less_company_is_blamed():
    assert watch(FOUR.all_wait_but(FOUR.waiting(2, group="tp")))[0].ranks == (2,)


def test_a_rank_that_a_third_shows_to_have_jumped_ahead_is_blamed_though_it_has_company():
    world = World(4, trio=(0, 1, 2))
    root = world.blocked(0, entry("gather", "trio"))
    through = world.blocked(1, entry("gather", "trio", done=True), entry())
    assert watch(world.all_wait_but(root, through))[0].ranks == (2,)


def test_a_rank_that_entered_a_collective_from_a_line_of_its_own_is_blamed():
    evidence = FOUR.all_wait_but(FOUR.calling(1, "send", 0))
    assert watch(evidence)[0].ranks == (1,)
    assert watch(evidence | {0: FOUR.blocked(0, entry(line=99))})[0].ranks == (0,)


def test_two_ranks_that_each_miss_an_operation_of_several_others_are_a_tie():
    world = World(6, few=(0, 1, 2), many=(1, 2, 3, 4, 5))
    sides = ((rank, "few" if rank < 2 else "many") for rank in world.ranks)
    verdict, _ = watch(by_rank(*(world.waiting(rank, group=group) for rank, group in sides)))
    assert verdict.ranks == (1, 2)
    assert "it is a tie" in verdict.details[-1]


def test_a_tie_names_both_sides_and_not_those_who_wait_for_them():
    evidence = FOUR.all_wait_but(FOUR.calling(2, "recv", 3), FOUR.calling(3, "recv", 2))
    verdict, _ = watch(evidence)
    assert verdict.ranks == (2, 3)
    assert "it is a tie: among ranks 2-3 no side is the smaller" in verdict.details


def test_a_cycle_waits_for_a_late_rank_to_show_the_smaller_side_but_not_for_ever():
    world = World(3, other=(0, 1, 2))

    def evidence(comes):
        cycle = world.waiting(1), world.waiting(2, group="other")
        return lambda now: by_rank((world.waiting if now >= comes else world.working)(0), *cycle)

    assert watch(evidence(5))[0].ranks == (2,)
    verdict, at = watch(evidence(math.inf))
    assert (verdict.ranks, at) == ((1, 2), 9.0)


def test_one_rank_that_enters_more_than_the_others_is_the_culprit():
    verdict, _ = watch(by_rank(FOUR.waiting(0, "barrier"), *map(FOUR.finished, (1, 2, 3))))
    assert verdict.ranks == (0,)
    assert verdict.summary.startswith("rank 0 waits in barrier #5 of group 'world' while ranks 1-3")


def test_a_transfer_says_how_far_its_other_end_has_come():
    sent = (transfer("send", 1, n, done=True) for n in (1, 2))
    verdict, _ = watch(by_rank(TWO.finished(0, *sent), TWO.blocked(1, transfer("recv", 0, 3))))
    assert verdict.summary.endswith("rank 1 waits for message 3 from rank 0, which has sent 2")


def test_a_message_with_another_tag_does_not_count():
    evidence = by_rank(TWO.blocked(0, transfer("send", 1, tag=7)), TWO.calling(1, "recv", 0))
    assert "rank 0 waits to send message 1 with tag 7 to rank 1" in watch(evidence)[0].summary


def test_a_different_root_is_a_different_collective():
    odd = FOUR.blocked(2, entry("broadcast", root=1))
    verdict, _ = watch(by_rank(odd, *(FOUR.waiting(rank, "broadcast") for rank in (0, 1, 3))))
    assert verdict.summary.startswith("rank 2 calls broadcast with root 1, ranks 0-1,3 call")


def test_a_tie_in_a_mismatch_is_broken_by_whom_the_absent_member_waits_for():
    world = World(3)
    evidence = by_rank(world.waiting(0), world.waiting(1, "barrier"), world.calling(2, "recv", 1))
    assert watch(evidence)[0].ranks == (1,)


def test_a_key_that_no_rank_can_set_any_more_is_a_deadlock():
    waiters = (FOUR.blocked(rank, key_wait()) for rank in (0, 1, 3))
    verdict, _ = watch(by_rank(FOUR.waiting(2), *waiters))
    assert verdict.ranks == (2,)
    assert "ranks 0-1,3 wait in store.wait for 'ready'" in verdict.summary


def test_ranks_that_hold_the_gil_are_judged_by_their_logs():
    silent = (FOUR.waiting(rank)._replace(view=None) for rank in (0, 1, 3))
    assert watch(by_rank(FOUR.finished(2), *silent))[0].ranks == (2,)


def test_groups_that_collide_under_one_name_say_who_asked_for_what():
    world = World(4, outer=(0, 3), inner=(1, 2))
    for label in ("outer", "inner"):
        world.changed(label, backend=CREATION, name="1")
    groups = enumerate(["outer", "inner", "inner", "outer"])
    verdict, _ = watch(by_rank(*(world.waiting(r, "new_group", group) for r, group in groups)))
    assert "ranks 0,3 call new_group for ranks 0,3, ranks 1-2 call new_group" in verdict.summary


def test_the_end_of_a_chain_of_waits_is_blamed():
    evidence = by_rank(
        FOUR.finished(0), *(FOUR.calling(rank, "recv", rank - 1) for rank in (1, 2, 3))
    )
    assert watch(evidence)[0].ranks == (0,)


def test_a_script_rank_that_left_before_the_rendezvous_is_named():
    evidence = by_rank(*(FOUR.waiting(r, "init_process_group") for r in (0, 1, 3)))
    gone = FOUR.finished(2)._replace(state="X", view=None)
    verdict, _ = watch(evidence | by_rank(gone), left=(2,))
    assert verdict.ranks == (2,)
    assert verdict.summary.startswith("rank 2 has exited while")


def test_an_infinite_grace_period_turns_detection_off():
    assert watch(FOUR.all_wait_but(FOUR.waiting(2, "barrier")), grace=math.inf)[0] is None


def test_the_grace_period_restarts_when_the_absent_rank_does_something():
    def evidence(now):
        return FOUR.all_wait_but(FOUR.finished(2, log={"completions": int(now >= 2)}))

    assert watch(evidence)[1] == 5.0


FOREIGN = World(2, theirs=(0, 1)).changed("theirs", certain=False)
OLDER = World(2).changed("world", exact=False)
LOADER, HELPER = Child(7, "pt_data_worker", "S", passive=True), Child(8, "python", "S")
HEALTHY = {
    "computes first": FOUR.all_wait_but(FOUR.working(2)),
    "issued it asynchronously": FOUR.all_wait_but(FOUR.finished(2, entry())),
    "has a thread": FOUR.all_wait_but(FOUR.finished(2, background=True)),
    "does not answer": FOUR.all_wait_but(Evidence(2, "R", 1.0)),
    "has no log": FOUR.all_wait_but(FOUR.finished(2)._replace(log=None)),
    "has lost count": FOUR.all_wait_but(FOUR.finished(2, log={"counts": {Series("world"): -9}})),
    "has run out of counters": FOUR.all_wait_but(
        FOUR.finished(2, log={"counts": {}, "complete": False})
    ),
    "all have entered": FOUR.all_wait_but(),
    "nobody waits": by_rank(FOUR.finished(2), *map(FOUR.working, (0, 1, 3))),
    "a thread can break the cycle": FOUR.all_wait_but(FOUR.waiting(2, group="tp", background=True)),
    "works with one in flight": by_rank(TWO.working(0, entry()), TWO.waiting(1, group="pair")),
    "has a limit of its own": by_rank(
        TWO.blocked(0, entry(limit=6.0)), TWO.waiting(1, group="pair")
    ),
    "counts began late": by_rank(OLDER.waiting(0), OLDER.finished(1)),
    "all wait for a key": by_rank(TWO.blocked(0, key_wait("a")), TWO.blocked(1, key_wait("b"))),
    "a child may set the key": by_rank(
        TWO.blocked(0, key_wait()), TWO.finished(1)._replace(children=(LOADER, HELPER))
    ),
    "waits on somebody else's store": by_rank(
        TWO.blocked(0, key_wait(series=None)), TWO.waiting(1)
    ),
    "any source has sent": by_rank(
        TWO.calling(0, "recv", ANY), TWO.finished(1, transfer("send", 0))
    ),
    "any source takes it": by_rank(
        TWO.calling(0, "send", 1), TWO.finished(1, transfer("recv", ANY))
    ),
    "send meets recv": by_rank(TWO.calling(0, "send", 1), TWO.calling(1, "recv", 0)),
    "any source may yet send": by_rank(
        FOUR.calling(0, "recv", ANY), FOUR.working(1), *map(FOUR.finished, (2, 3))
    ),
    "the member may be an outsider": by_rank(FOREIGN.waiting(0, group="theirs"), TWO.finished(1)),
    "unknown handle": by_rank(TWO.blocked(0, entry("wait()", series=None)), TWO.finished(1)),
    "two spellings": by_rank(
        TWO.waiting(0, "all_gather"), TWO.waiting(1, "all_gather_into_tensor")
    ),
    "two call sites": by_rank(TWO.waiting(0), TWO.blocked(1, entry(line=99))),
    "equal bytes": by_rank(
        TWO.waiting(0), TWO.blocked(1, entry(size=16, dtypes=("Byte",), nbytes=16))
    ),
    "sizes differ while a member is late": by_rank(
        FOUR.waiting(0, "broadcast"),
        FOUR.waiting(1, "broadcast", size=8),
        *map(FOUR.working, (2, 3)),
    ),
    "uneven all_to_all": by_rank(
        TWO.waiting(0, "all_to_all"), TWO.waiting(1, "all_to_all", size=9)
    ),
    "keeps communicating": lambda now: FOUR.all_wait_but(
        FOUR.waiting(2, group="tp", log={"completions": int(now * 2)})
    ),
    "a long isend is arriving": lambda now: by_rank(
        TWO.calling(0, "recv", 1, traffic=int(now * 1e6)), TWO.finished(1)
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_group_that_can_go_on_is_left_alone(case):
    assert watch(HEALTHY[case], grace=1)[0] is None


def test_a_rank_outside_the_call_is_not_blamed_for_being_idle():
    evidence = by_rank(TWO.calling(0, "recv", 1), TWO.finished(1))
    assert watch(evidence, members={1: [0]})[0] is None
    assert watch(evidence, members={1: [0, 1]})[0].ranks == (1,)
