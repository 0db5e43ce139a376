import pytest

from coordinator.diagnosis.blame import error_details
from coordinator.diagnosis.evidence import Child, Evidence, RankError
from coordinator.diagnosis.hangs.explain import explain, who_is_awaited
from coordinator.diagnosis.hangs.waits import Waits
from coordinator.diagnosis.hints import hints_for
from coordinator.diagnosis.operations import Frame
from tests.diagnosis.samples import RUNTIME, SITE, World, by_rank, entry, key_wait, user

FOUR = World(4)
ERROR = RankError("ValueError", "bad shard", "")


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
        (FOUR.waiting(2)._replace(view=None, forced_stack=user()), "waits in all_reduce", "GIL"),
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
    assert "NCCL_P2P_DISABLE" in overdue(World(4, "nccl").all_wait_but()).hints[0]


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
    assert who_is_awaited(Waits({}), [1, 2])[1] == "waiting for ranks 1-2"


def test_a_slow_step_says_who_is_waited_for_and_where():
    _, line = who_is_awaited(Waits(FOUR.all_wait_but(FOUR.working(2))), range(4))
    assert line.startswith("waiting for rank 2: rank 2 is in load (model.py:10) while")


def test_a_wait_on_the_store_is_a_rendezvous_and_idleness_is_not():
    waits = Waits(FOUR.all_wait_but(FOUR.blocked(1, key_wait()), FOUR.rank(3, RUNTIME, step=None)))
    assert waits.all_waiting([0, 1, 2])
    assert not waits.all_waiting([0, 3])


def test_a_rank_is_stuck_where_its_loaders_worker_is():
    idle = Child(7, "pt_data_worker", "S", True, (Frame(f"{SITE}/torch/worker.py", 3, "get"),))
    wedged = idle._replace(pid=8, stack=user("__getitem__"))
    evidence = FOUR.all_wait_but(FOUR.working(2)._replace(children=(idle, wedged)))
    _, line = who_is_awaited(Waits(evidence), range(4))
    assert line.endswith("; rank 2's child 8 is in __getitem__ (model.py:10)")


@pytest.mark.parametrize("weak", [True, False])
def test_a_thread_that_has_never_communicated_is_called_weak_doubt(weak):
    idle = FOUR.finished(2, threads={"metrics": user()}, background=True, weak_doubt=weak)
    verdict = overdue(FOUR.all_wait_but(idle), (0, 1, 3))
    assert verdict.ranks == (2,)
    assert ("never communicated, such as rank 2's 'metrics'" in str(verdict.details)) == weak


def test_without_logs_no_rank_is_blamed_for_where_its_stack_is():
    evidence = FOUR.all_wait_but(FOUR.working(2))
    verdict = overdue({rank: seen._replace(log=None) for rank, seen in evidence.items()})
    assert verdict.ranks == ()
    assert "not recorded" in verdict.hints[0]


def test_a_deadline_too_blames_the_one_rank_that_entered_more():
    assert overdue(by_rank(FOUR.waiting(0), *map(FOUR.finished, (1, 2, 3))), [0]).ranks == (0,)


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


def test_a_rank_that_waits_on_the_store_is_still_missing_from_the_collective():
    in_store = FOUR.blocked(2, key_wait())
    assert overdue(FOUR.all_wait_but(in_store)).ranks == (2,)


def test_a_key_that_nobody_sets_is_not_put_down_to_the_network():
    verdict = overdue(by_rank(*(FOUR.blocked(r, key_wait()) for r in range(4))))
    assert (verdict.ranks, verdict.hints) == ((), ())


def test_a_rank_that_does_not_answer_is_not_said_to_have_stayed_away():
    assert overdue(FOUR.all_wait_but(Evidence(2, "T", 1.0))).details == ()


def through_a_thread(world, rank, group):
    asleep = (*user(), Frame("/usr/lib/python3.11/threading.py", 327, "wait"))
    barrier = entry("barrier", group)
    return world.rank(rank, asleep, barrier, log={"other_waits": (barrier,)})


def test_a_rank_that_others_wait_for_is_not_excused_by_a_thread_in_another_collective():
    world = World(4, side=(2, 3))
    evidence = world.all_wait_but(through_a_thread(world, 2, "side"), world.working(3))
    assert overdue(evidence).ranks == (2, 3)


def test_a_wait_for_an_unknown_side_is_neither_blamed_nor_put_down_to_the_network():
    waiter = FOUR.blocked(0, entry("wait()", series=None))
    verdict = overdue(by_rank(waiter, *map(FOUR.finished, (1, 2, 3))), [0])
    assert (verdict.ranks, verdict.hints) == ((), ())
    assert verdict.summary.endswith(" while ranks 1-3 have finished")


def test_a_cycle_through_other_threads_blames_its_smaller_side():
    world = World(4, saver=(0, 1, 2, 3))
    saving = (through_a_thread(world, rank, "saver") for rank in (0, 1, 3))
    assert overdue(world.all_wait_but(*saving)).ranks == (2,)


def test_a_long_message_keeps_its_last_line():
    quoted = "\n".join(["Caught in worker 0.", *["  File ..."] * 9, "OSError: disk full"])
    assert error_details(ERROR._replace(message=quoted))[-2:] == ["...", "OSError: disk full"]
