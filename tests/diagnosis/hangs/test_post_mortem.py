import signal

from coordinator.diagnosis.evidence import Exited, Failed, RankError
from coordinator.diagnosis.hangs import post_mortem
from coordinator.diagnosis.hangs.parting import describe_parting
from tests.diagnosis.samples import World, by_rank, entry, transfer

FOUR = World(4)
TOO_MUCH = "what(): [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 400 vs 4."
ABORTED = {1: Exited(1, -signal.SIGABRT, (TOO_MUCH,))}


def raised(*ranks, message="Connection closed by peer"):
    return {rank: Failed(rank, 1, RankError("RuntimeError", message, "")) for rank in ranks}


def gave(sizes):
    gone = FOUR.waiting(1, size=sizes.pop(1))._replace(state="X", view=None)
    others = (FOUR.waiting(r, size=sizes[r]) if r in sizes else FOUR.working(r) for r in (0, 2, 3))
    return by_rank(gone, *others)


def test_the_sender_of_too_much_is_blamed_and_not_the_receiver_that_died():
    verdict = post_mortem.mismatch_before(gave({0: 4, 1: 4, 2: 400, 3: 4}), ABORTED, ()).verdict
    assert (verdict.kind, verdict.ranks) == ("mismatch", (2,))
    assert "rank 2 gives Float[400], ranks 0-1,3 give Float[4]" in verdict.summary
    assert "gloo aborted rank 1" in verdict.details[0]


def test_the_receiver_is_blamed_when_all_the_others_agree():
    found = post_mortem.mismatch_before(gave({0: 400, 1: 4, 2: 400, 3: 400}), ABORTED, ())
    assert (found.verdict.ranks, found.provisional) == ((1,), False)


def test_a_tie_is_provisional_while_members_are_still_to_come():
    found = post_mortem.mismatch_before(gave({1: 4, 2: 400}), ABORTED, ())
    assert (found.verdict.ranks, found.provisional) == ((1, 2), True)


def test_an_old_mismatch_is_not_the_cause_of_a_later_error():
    def since(count):
        later = [entry(sequence=6 + n, done=True) for n in range(count)]
        ranks = (FOUR.working(r, entry(size=4 + (r == 2), done=True), *later) for r in range(4))
        return post_mortem.mismatch_before(by_rank(*ranks), raised(0), ())

    assert since(1).verdict.ranks == (2,)
    assert since(5) is None


def test_an_abort_in_recv_names_both_ends_of_the_transfer():
    ends = FOUR.blocked(0, transfer("send", 1, size=100)), FOUR.blocked(1, transfer("recv", 0))
    verdict = post_mortem.size_abort(by_rank(*ends, *map(FOUR.working, (2, 3))), ABORTED)
    assert verdict.ranks == (0, 1)
    assert "rank 0 sends Float[100], rank 1 receives Float[4]" in verdict.summary


def test_without_logs_nobody_is_blamed_for_an_abort():
    verdict = post_mortem.size_abort({}, ABORTED)
    assert verdict.ranks == ()
    assert "400 bytes came where 4 fit" in verdict.summary


def test_other_aborts_are_not_mismatches():
    other = {1: Exited(1, -signal.SIGABRT, ("free(): invalid pointer",))}
    assert post_mortem.size_abort(FOUR.all_wait_but(), other) is None


def test_a_rank_that_fails_in_a_barrier_of_its_own_is_blamed_only_if_the_others_are_done():
    def culprits(*left):
        failed = FOUR.finished(0, entry("barrier"), log={"failed": entry("barrier")})
        others = ((FOUR.finished if rank in left else FOUR.working)(rank) for rank in (1, 2, 3))
        verdict = post_mortem.lost_in_own_wait(by_rank(failed, *others), raised(0), left)
        return verdict and verdict.ranks

    assert [culprits(1, 2, 3), culprits(1)] == [(0,), None]


def parting(*lines_by_rank):
    ranks = (
        FOUR.working(rank, *(entry(sequence=n, line=line) for n, line in enumerate(lines, 1)))
        for rank, lines in enumerate(lines_by_rank)
    )
    return describe_parting(by_rank(*ranks), [0])


def test_ranks_part_where_one_is_shifted_and_not_where_it_has_a_branch_of_its_own():
    usual = [1, 2, 3, 3, 3]
    assert parting([1, 20, 3, 3, 3], usual, usual) == []
    assert parting([1, 20, 3, 30, 3], usual, usual) == [
        "the ranks first parted at collective #4 of group 'world':",
        "  rank 0 called all_reduce Float[4]",
        "    /app/model.py:30 in step: work()",
        "  ranks 1-2 called all_reduce Float[4]",
        "    /app/model.py:3 in step: work()",
    ]
