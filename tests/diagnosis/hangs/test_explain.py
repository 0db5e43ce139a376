import signal

import pytest

from coordinator.diagnosis.blame import error_details
from coordinator.diagnosis.evidence import Evidence, Exited, Frame, RankError, Wait
from coordinator.diagnosis.hangs.explain import all_waiting, explain, who_is_awaited
from coordinator.diagnosis.hangs.mismatch import is_size_abort, size_mismatch
from coordinator.diagnosis.hints import hints_for
from tests.diagnosis.samples import RUNTIME, SITE, World, by_rank, entry, in_torch, user

FOUR = World(4)
ERROR = RankError("ValueError", "bad shard", "")
TOO_MUCH = "what(): [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 400 vs 4."


def overdue(evidence, unfinished=range(4)):
    return explain(evidence, set(unfinished), "worker", overdue=True)


def test_the_rank_that_is_elsewhere_is_the_culprit():
    verdict = overdue(FOUR.all_wait_but(FOUR.working(2)))
    assert (verdict.kind, verdict.ranks, verdict.hints) == ("timeout", (2,), ())
    assert verdict.summary == (
        "rank 2 is in load (model.py:10) while ranks 0-1,3 wait in all_reduce #5 of group 'world'"
    )


@pytest.mark.parametrize(
    ("seen", "says", "hint"),
    [
        (Evidence(2, "T", 1.0), "is stopped", "SIGCONT"),
        (Evidence(2, "R", 1.0, forced_stack=user("parse")), "is stuck in parse", "GIL"),
        (Evidence(2, "S", 1.0, forced_stack=in_torch("barrier")), "waits in barrier", "GIL"),
        (FOUR.working(2, state="D"), "is in load", "file system"),
        (
            FOUR.rank(2, (*user("build"), Frame(f"{SITE}/filelock/_api.py", 3, "acquire"))),
            "is in build",
            "lock file",
        ),
        (FOUR.working(2)._replace(notes=("/dev/shm is full",)), "is in load", "/dev/shm"),
    ],
)
def test_a_culprit_is_described_by_its_state_with_a_hint_to_match(seen, says, hint):
    verdict = overdue(FOUR.all_wait_but(seen))
    assert verdict.ranks == (2,)
    assert f"rank 2 {says}" in verdict.summary
    assert [hint in given for given in verdict.hints] == [True]


def test_when_all_have_entered_nobody_is_blamed_and_the_transport_is_suspected():
    verdict = overdue(FOUR.all_wait_but())
    assert verdict.ranks == ()
    assert "no culprit" in verdict.summary
    assert "GLOO_SOCKET_IFNAME" in verdict.hints[0]
    assert "NCCL_P2P_DISABLE" not in str(verdict.hints)


def test_gpu_peer_access_is_suspected_only_in_an_nccl_collective():
    stuck = entry()._replace(group="nccl:0")
    evidence = by_rank(*(FOUR.rank(r, user(), stuck, wait=Wait("wait()")) for r in range(4)))
    assert "NCCL_P2P_DISABLE" in overdue(evidence).hints[0]


def test_a_rank_that_has_moved_on_to_a_later_call_is_still_found():
    assert overdue(FOUR.all_wait_but(FOUR.working(2, step=2)), (0, 1, 3)).ranks == (2,)


def test_a_deadline_that_comes_before_the_detector_names_the_same_rank():
    assert overdue(FOUR.all_wait_but(FOUR.finished(2)), (0, 1, 3)).ranks == (2,)
    assert overdue(FOUR.all_wait_but(FOUR.waiting(2, "barrier"))).ranks == (2,)


def test_a_wait_for_a_reply_is_blamed_on_the_rank_whose_handler_is_stuck():
    reply = (*user(), Frame(f"{SITE}/coordinator/rank/peers/reply.py", 9, "wait_for_reply"))
    handler = {"coordinator-peer-handler": user("fetch")}
    evidence = by_rank(FOUR.rank(0, reply), FOUR.finished(1, threads=handler), FOUR.finished(2))
    assert overdue(evidence, [0]).ranks == (1,)


def test_a_rank_in_slow_clean_up_is_the_cause_of_its_victims_errors():
    verdict = explain(by_rank(FOUR.working(2, unwinding=ERROR)), {2}, "call")
    assert (verdict.kind, verdict.ranks, verdict.error) == ("exception", (2,), ERROR)


def test_a_rank_that_unwinds_from_a_lost_peer_has_no_error_of_its_own():
    lost = ERROR._replace(lost_peer=True)
    assert explain(by_rank(FOUR.working(2, unwinding=lost)), {2}, "call").error is None


def test_a_rank_that_retries_in_an_except_block_has_timed_out_and_not_failed():
    verdict = overdue(FOUR.all_wait_but(FOUR.working(2, unwinding=ERROR)))
    assert (verdict.kind, verdict.ranks) == ("timeout", (2,))
    assert "rank 2 is handling ValueError: bad shard" in verdict.details


def test_no_evidence_names_nobody():
    assert overdue({}).ranks == ()
    assert who_is_awaited({}, [1, 2]) == "waiting for ranks 1-2"


def test_a_slow_step_says_who_is_waited_for_and_where():
    line = who_is_awaited(FOUR.all_wait_but(FOUR.working(2)), range(4))
    assert line.startswith("waiting for rank 2: rank 2 is in load (model.py:10) while")


def test_a_wait_on_the_store_is_a_rendezvous_and_idleness_is_not():
    in_store = FOUR.rank(1, user(source='ctx.store.wait(["ready"])'))
    evidence = FOUR.all_wait_but(in_store, FOUR.rank(3, RUNTIME, step=None))
    assert all_waiting(evidence, [0, 1, 2])
    assert not all_waiting(evidence, [0, 3])


@pytest.mark.parametrize(
    ("message", "hint"),
    [
        ("[enforce fail] ifa != nullptr. Unable to find address for: eth9", "GroupSpec.interface"),
        ("Cuda failure 'peer access is not supported between these devices'", "NCCL_P2P_DISABLE"),
        ("Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
    ],
)
def test_an_error_with_a_known_cause_gets_its_hint(message, hint):
    error = ERROR._replace(message=message)
    assert [hint in given for given in hints_for(error._replace(from_torch=True))] == [True]
    assert hints_for(error) == (), "the user's own error has the same words"


def test_an_ordinary_error_gets_no_hint():
    assert hints_for(ERROR) == ()


def aborted(*ranks, output=(TOO_MUCH,)):
    return {rank: Exited(rank, -signal.SIGABRT, output) for rank in ranks}


def gave(sizes):
    return by_rank(*(FOUR.finished(r, entry(size=size, done=True)) for r, size in sizes.items()))


def test_the_sender_of_too_much_is_blamed_and_not_the_receiver_that_died():
    verdict = size_mismatch(aborted(1), gave({0: 4, 2: 400, 3: 4}))
    assert (verdict.kind, verdict.ranks) == ("mismatch", (2,))
    assert "rank 2 gives Float[400], ranks 0,3 give Float[4]" in verdict.summary


def test_the_receiver_is_blamed_when_all_the_others_agree():
    verdict = size_mismatch(aborted(1), gave({0: 400, 2: 400, 3: 400}))
    assert verdict.ranks == (1,)
    assert "rank 1 gives less" in verdict.summary


def test_nobody_is_blamed_for_a_size_while_the_sender_is_unknown():
    assert size_mismatch(aborted(1), gave({0: 4, 3: 4})).ranks == ()


def test_an_abort_in_recv_is_not_pinned_on_an_earlier_collective():
    earlier = entry(size=400, done=True)
    evidence = by_rank(*(FOUR.finished(rank, earlier, p2p=rank == 0) for rank in (0, 2, 3)))
    verdict = size_mismatch(aborted(1), evidence)
    assert verdict.ranks == ()
    assert "400 bytes came where 4 fit" in verdict.summary


def test_other_aborts_are_not_mismatches():
    other = aborted(1, output=("free(): invalid pointer",))
    assert not is_size_abort(other[1])
    assert size_mismatch(other, gave({0: 4})) is None


def test_a_rank_that_waits_on_the_store_is_still_missing_from_the_collective():
    in_store = FOUR.rank(2, user(source='ctx.store.wait(["never set"])'))
    assert overdue(FOUR.all_wait_but(in_store)).ranks == (2,)


def test_a_key_that_nobody_sets_is_not_put_down_to_the_network():
    verdict = overdue(by_rank(*(FOUR.rank(r, user(source="store.get('x')")) for r in range(4))))
    assert (verdict.ranks, verdict.hints) == ((), ())


def test_a_rank_that_does_not_answer_is_not_said_to_have_stayed_away():
    assert overdue(FOUR.all_wait_but(Evidence(2, "T", 1.0))).details == ()


def test_a_rank_that_others_wait_for_is_not_excused_by_a_thread_in_another_collective():
    world = World(4, side=(2, 3))
    asleep = (*user(), Frame("/usr/lib/python3.11/threading.py", 327, "wait"))
    threads = {"heartbeat": in_torch("barrier")}
    locked_out = world.rank(2, asleep, entry("barrier", "side"), threads=threads)
    assert overdue(world.all_wait_but(locked_out, world.working(3))).ranks == (2, 3)


@pytest.mark.parametrize(
    "waiter",
    [FOUR.rank(0, user(), p2p=True, wait=Wait("wait()")), FOUR.rank(0, in_torch("all_reduce"))],
    ids=["irecv", "collective"],
)
def test_an_unrecorded_wait_beside_finished_ranks_is_not_put_down_to_the_network(waiter):
    verdict = overdue(by_rank(waiter, *map(FOUR.finished, (1, 2, 3))), [0])
    assert (verdict.ranks, verdict.hints) == ((), ())
    assert verdict.summary.endswith(" while ranks 1-3 have finished")


def in_irecv(rank):
    return FOUR.rank(rank, user(), p2p=True, wait=Wait("wait()"))


@pytest.mark.parametrize("first", [in_irecv, FOUR.waiting])
def test_ranks_that_wait_on_transfers_are_neither_culprits_nor_a_network_fault(first):
    verdict = overdue(by_rank(first(0), *map(in_irecv, (1, 2, 3))))
    assert (verdict.ranks, verdict.hints) == ((), ())
    assert verdict.summary.startswith("no culprit is known")


def test_a_cycle_through_other_threads_blames_its_smaller_side():
    world = World(4, saver=(0, 1, 2, 3))
    asleep = (*user(), Frame("/usr/lib/python3.11/threading.py", 327, "wait"))
    threads = {"saver": in_torch("barrier")}
    saving = (world.rank(r, asleep, entry("barrier", "saver"), threads=threads) for r in (0, 1, 3))
    assert overdue(world.all_wait_but(*saving)).ranks == (2,)


def test_a_long_message_keeps_its_last_line():
    quoted = "\n".join(["Caught in worker 0.", *["  File ..."] * 9, "OSError: disk full"])
    assert error_details(ERROR._replace(message=quoted))[-2:] == ["...", "OSError: disk full"]
