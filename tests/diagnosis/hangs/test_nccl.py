"""Verdicts on evidence in the shapes that NCCL ranks give. tests/gpu has the real thing."""

import math
import signal

from coordinator.diagnosis.hangs.cuda_graphs import with_replays

from coordinator.diagnosis import blame
from coordinator.diagnosis.evidence import LAUNCHES, OTHER, Collective, Communicator, Exited, Wait
from coordinator.diagnosis.hangs.deadlock import DeadlockDetector
from coordinator.diagnosis.hangs.explain import explain
from coordinator.diagnosis.stacks import WORK
from tests.diagnosis.samples import World, by_rank

THREE = World(3)


def on_nccl(seen, issued, key="nccl:world", **changes):
    communicators = {key: Communicator("world", (0, 1, 2), issued)}
    return seen._replace(view=seen.view._replace(communicators=communicators, **changes))


def entry(op="all_reduce", key="nccl:world", done=False, started=False):
    return Collective(key, 5, op, ((4,),), ("Float",), done, started)


def waiting(rank, pending, **changes):
    return on_nccl(THREE.working(rank, pending), 5, wait=Wait(WORK), **changes)


def deadlock(*ranks):
    evidence, detector = with_replays(by_rank(*ranks)), DeadlockDetector(3)
    running = {rank: seen.view.step for rank, seen in evidence.items()}
    verdicts = [
        detector.observe(now, evidence, running, {1: (0, 1, 2)}, ()) for now in (0, math.pi)
    ]
    return verdicts[-1] and verdicts[-1].ranks


def test_a_rank_that_skips_a_replay_is_named_only_while_the_others_spin():
    def replayed(spins, launches=4):
        key = "nccl:world" + LAUNCHES
        others = (on_nccl(THREE.working(r), 5, key, may_wait_for_gpu=spins) for r in (0, 2))
        return deadlock(on_nccl(THREE.finished(1), launches, key), *others)

    assert [replayed(True), replayed(False), replayed(True, launches=5)] == [(1,), None, None]


def test_a_member_that_has_replayed_a_collective_is_not_absent_from_it():
    def replayed(rank, launches):
        seen = on_nccl(THREE.finished(rank), 4)
        seen.view.communicators["nccl:world" + LAUNCHES] = Communicator("", (0, 1, 2), launches)
        return seen

    assert deadlock(waiting(0, entry()), replayed(1, 5), replayed(2, 5)) is None
    assert deadlock(waiting(0, entry()), replayed(1, 4), replayed(2, 5)) == (1,)


def test_a_receive_is_hopeless_only_if_its_sender_has_not_begun():
    def receiving(sent):
        receiver = waiting(0, entry("recv 0<-1", "nccl" + OTHER), transfers={("0", 1, 0): 2})
        sender = on_nccl(THREE.finished(1), 5, transfers={("0", 1, 0): sent})
        return deadlock(receiver, sender, on_nccl(THREE.finished(2), 5))

    assert [receiving(1), receiving(2)] == [(1,), None]


def test_a_rank_that_got_through_the_wrong_collective_is_named():
    through = on_nccl(THREE.finished(1, entry("broadcast", done=True)), 5)
    assert deadlock(waiting(0, entry()), through, waiting(2, entry())) == (1,)


def test_a_gpu_that_has_not_reached_the_collective_is_named_only_if_anothers_has():
    def culprits(*started):
        ranks = [waiting(rank, entry(started=rank in started)) for rank in range(3)]
        return explain(by_rank(*ranks), range(3), "call", overdue=True).ranks

    assert [culprits(0, 2), culprits(), culprits(0, 1, 2)] == [(1,), (), ()]


def test_a_rank_that_the_watchdog_aborted_is_a_victim_of_a_timeout():
    line = "what(): [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2"
    aborted = Exited(0, -signal.SIGABRT, (line,))
    assert blame.weigh(aborted) == blame.Weight.VICTIM
    assert blame.from_victims({0: aborted}, None, None).kind == "timeout"
