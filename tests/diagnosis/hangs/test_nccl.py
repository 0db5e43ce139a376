"""Verdicts on evidence in the shapes that NCCL ranks give. tests/gpu has the real thing."""

import signal

import pytest
from torch.distributed import DistBackendError

from coordinator.diagnosis import blame
from coordinator.diagnosis.evidence import Exited, Failed, OnGpu
from coordinator.diagnosis.hangs.explain import explain
from coordinator.diagnosis.operations import STREAM, Completion
from coordinator.wire.exceptions import capture
from tests.diagnosis.samples import World, by_rank, entry, transfer, watch

THREE = World(3, "nccl", other=(0, 1, 2))


def queued(op="all_reduce", group="world", **more):
    return entry(op, group, outcome=Completion.QUEUED, **more)


def culprits(*ranks):
    verdict, _ = watch(by_rank(*ranks))
    return verdict and verdict.ranks


def test_a_rank_that_skips_a_collective_is_named_though_the_others_have_gone_on():
    verdict, _ = watch(by_rank(THREE.finished(1), *(THREE.working(r, queued()) for r in (0, 2))))
    assert verdict.summary == (
        "rank 1 has finished while ranks 0,2 wait in all_reduce #5 of group 'world' on the device"
    )


def test_two_orders_deadlock_though_every_count_agrees():
    def run(**first):
        usual = (THREE.working(r, queued(), queued(group="other")) for r in (0, 2))
        return culprits(THREE.working(1, queued(group="other", **first), queued()), *usual)

    assert run() == (1,)
    assert run(queue=2) is None, "it is on another stream"
    assert run(binds_after=2) is None, "it was waited for only after the second was issued"


def test_a_wait_on_a_side_stream_holds_only_that_stream():
    def run(**first):
        usual = [queued(queue=STREAM), queued(group="other", queue=STREAM)]
        ahead = THREE.working(1, queued(group="other", queue=STREAM, **first), usual[0])
        return culprits(ahead, *(THREE.working(rank, *usual) for rank in (0, 2)))

    assert [run(bound_queue=STREAM), run(bound_queue=STREAM + 256)] == [(1,), None]


def test_a_rank_whose_side_stream_is_held_may_still_issue_on_its_default_stream():
    def run(stream):
        usual = (THREE.working(rank, queued(), queued(group="other")) for rank in (0, 2))
        return culprits(THREE.working(1, queued(group="other", queue=stream)), *usual)

    assert [run(STREAM), run(STREAM + 256)] == [(1,), None]


def test_a_rank_with_a_stuck_queue_may_still_do_its_part_on_the_host():
    world = World(2, "nccl", cpu=(0, 1)).changed("cpu", backend="gloo", blocking=True)
    assert culprits(world.working(0, queued()), world.waiting(1, group="cpu")) is None


def test_a_receive_is_hopeless_only_if_its_sender_has_not_begun():
    def receiving(sent):
        receiver = THREE.working(0, transfer("recv", 1, 2, outcome=Completion.QUEUED))
        sender = THREE.finished(1, transfer("send", 0, sent, outcome=Completion.QUEUED))
        return culprits(receiver, sender, THREE.finished(2))

    assert [receiving(1), receiving(2)] == [(1,), None]


def test_a_send_may_be_buffered():
    sender = THREE.working(0, transfer("send", 1, outcome=Completion.QUEUED))
    assert culprits(sender, *map(THREE.finished, (1, 2))) is None


def test_a_rank_that_got_through_the_wrong_collective_is_named():
    others = (THREE.working(rank, queued()) for rank in (0, 2))
    assert culprits(THREE.finished(1, queued("broadcast")), *others) == (1,)


def test_a_gpu_that_has_not_reached_the_collective_is_named_only_if_anothers_has():
    def blamed(*started):
        ranks = [THREE.working(r, queued(), on_gpu=OnGpu("0", 5, r in started)) for r in range(3)]
        return explain(by_rank(*ranks), range(3), "call", overdue=True).ranks

    assert [blamed(0, 2), blamed(), blamed(0, 1, 2)] == [(1,), (), ()]


#: How nccl2 begins the last line before its abort.
ABORTING = "[E ProcessGroupNCCL.cpp:702] [TC][rank=0][name=0] Aborting process on rank 0 due to "
REMOTE = "remote process exited or there was a network error"


def aborted(line):
    return Exited(0, -signal.SIGABRT, (line, "Fatal Python error: Aborted"))


def raised(message, kind=DistBackendError):
    return Failed(0, 1, capture(kind(message)))


@pytest.mark.parametrize(
    "report",
    [
        aborted("what(): [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2"),
        aborted(f"{ABORTING}timeout - timeout watchdog detected operation timeout"),
        aborted(f"{ABORTING}timeout - collective operation timed out"),
        raised(
            "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, "
            "OpType=ALLREDUCE, Timeout(ms)=5000) ran for 5001 milliseconds before timing out."
        ),
        raised("Watchdog caught collective operation timeout: NCCL operation timed out"),
        raised("NCCL operation timed out"),
        raised("Work timed out during finalize"),
        raised("NCCL timeout in: NCCLUtils.cpp:170"),
    ],
)
def test_a_rank_whose_wait_ran_out_is_a_victim_of_the_rank_that_never_came(report):
    assert blame.weigh(report) == blame.Weight.VICTIM
    evidence = by_rank(THREE.working(1), *(THREE.working(rank, queued()) for rank in (0, 2)))
    verdict = blame.from_victims({0: report}, explain(evidence, [1, 2], "call", failed=[0]), None)
    assert (verdict.kind, verdict.ranks) == ("timeout", (1,))


@pytest.mark.parametrize(
    "report",
    [
        aborted(f"{ABORTING}error - nccl hit async error: {REMOTE}"),
        aborted(f"{ABORTING}error - NCCL Async Error: {REMOTE} "),
        raised("NCCL operation failed"),
    ],
)
def test_a_rank_whose_connection_broke_is_not_blamed(report):
    assert blame.weigh(report) == blame.Weight.VICTIM
    verdict = blame.from_victims({0: report}, None, None)
    assert (verdict.kind, verdict.ranks) == ("unreachable", ())


@pytest.mark.parametrize(
    "report",
    [
        aborted(f"{ABORTING}error - timeout watchdog detected operation error"),
        aborted(f"{ABORTING}error - nccl hit async error: unhandled cuda error"),
        raised("NCCL error in: NCCLUtils.cpp:94, invalid usage"),
        raised("NCCL operation timed out", ValueError),
    ],
)
def test_a_ranks_own_trouble_with_nccl_is_still_a_cause(report):
    assert blame.weigh(report) > blame.Weight.VICTIM
