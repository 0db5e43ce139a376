"""Who counts as which rank, and which endings are a failure."""

import signal

import pytest

from coordinator.diagnosis import rules
from coordinator.diagnosis.evidence import Evidence, RankError
from coordinator.diagnosis.operations import Completion
from coordinator.watching.judging.losses import find_loss
from coordinator.watching.judging.roster import Departure, RankRoster
from coordinator.watching.messages import Goodbye, JobMember, Presence
from tests.diagnosis.samples import World, by_rank, entry


def member(rank, serial=0, **facts):
    return JobMember(f"observer{rank}", serial, "host", 100 + rank, rank, 2)._replace(**facts)


def ended(rank, status, serial=0, presence=Presence.ENDED, **facts):
    final = Evidence(rank, "X", 0.0)
    return member(rank, serial, presence=presence, status=status, final=final, **facts)


def roster_of(*members, **options):
    roster = RankRoster(**options)
    for now, each in enumerate(members):
        roster.update(now, each)
    return roster


def test_ranks_of_two_groups_in_succession_make_no_complete_job():
    assert not roster_of(member(0, turn=1), member(1)).is_complete
    assert roster_of(member(0, turn=1), member(1, turn=1)).is_complete


def test_a_new_judge_ignores_what_it_hears_of_earlier_groups():
    earlier, current = ended(0, 0, presence=Presence.MOVED_ON), member(0, 1, turn=1)
    assert roster_of(earlier, current, complete_as=(2, 1)).holders == {0: current}


def test_a_rank_that_ended_before_all_had_come_proves_nothing_and_is_replaced():
    roster = roster_of(ended(0, 1), member(1))
    assert roster.gone_for_good == set()
    roster.update(5, member(0, 1))
    assert (roster.is_complete, roster.departures) == (True, [])
    roster.update(6, ended(0, 1, 1))
    assert roster.gone_for_good == {0}


def test_a_wrong_size_is_named_also_once_the_others_have_ended_but_not_after_a_restart():
    first, odd = [member(rank, size=3) for rank in (0, 1)], member(2, size=4)
    gone = [ended(rank, 0, size=3) for rank in (0, 1)]
    assert roster_of(*first, odd, *gone).misnumbering().ranks == (2,)
    assert roster_of(*first, *gone, odd).misnumbering() is None


@pytest.mark.parametrize(("size", "is_held"), [(65536, True), (65537, False), (-1, False)])
def test_a_job_may_have_65536_ranks(size, is_held):
    assert bool(roster_of(member(0, size=size)).holders) == is_held


def blamed(*members, evidence=None, running=()):
    departures = [Departure(each, at) for at, each in enumerate(members)]
    evidence = evidence or {each.rank: each.final for each in members}
    loss = find_loss(departures, running, evidence, {})
    return loss and rules.decide(loss.facts).ranks


TERM, KILL = -signal.SIGTERM, -signal.SIGKILL
LOST_PEER = Goodbye(RankError("RuntimeError", "Connection closed", "", lost_peer=True))


@pytest.mark.parametrize(
    ("statuses", "culprits"),
    [
        ((0, 0), None),
        ((7, 7), None),
        ((TERM, TERM), None),
        ((143, KILL), None),
        ((KILL, KILL), None),
        ((None, None), None),
        ((0, TERM), None),
        ((3, TERM), (0,)),
        ((KILL, TERM), (0,)),
        ((0, -signal.SIGSEGV), (1,)),
    ],
)
def test_statuses_alone_blame_only_a_rank_that_failed_by_itself(statuses, culprits):
    assert blamed(*(ended(rank, status) for rank, status in enumerate(statuses))) == culprits


def test_a_rank_whose_status_is_unknown_is_blamed_once_it_has_a_victim():
    assert blamed(ended(0, None), ended(1, 1, goodbye=LOST_PEER)) == (0,)


@pytest.mark.parametrize(("backend", "culprit"), [("nccl", 1), ("gloo", 0)])
def test_a_rank_that_nccls_watchdog_aborts_is_a_victim(backend, culprit):
    world = World(2, backend)
    aborted = world.working(0, entry(outcome=Completion.QUEUED))
    evidence = by_rank(aborted.as_gone(), world.working(1))
    assert blamed(ended(0, -signal.SIGABRT), evidence=evidence, running=[1]) == (culprit,)
