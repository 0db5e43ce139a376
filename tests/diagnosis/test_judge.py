"""The judge of a job of which it is told nothing but the evidence."""

from coordinator.diagnosis.evidence import WHOLE_JOB
from coordinator.diagnosis.judge import Judge, describe_holdup
from tests.diagnosis.samples import World, by_rank

THREE = World(3)
WAITING = by_rank(*(THREE.waiting(rank, step=WHOLE_JOB) for rank in (0, 1)))
ONE_WORKS = WAITING | by_rank(THREE.working(2, step=WHOLE_JOB))


def look_each_second(judge, evidence, seconds, left=()):
    return [judge.observe(now, evidence, left) for now in range(seconds + 1)]


def test_a_rank_that_works_draws_reminders_and_no_verdict():
    findings = look_each_second(Judge(grace=3), ONE_WORKS, 30)
    assert [seconds for each in findings for _, seconds in each.reminders] == [5, 10, 20]
    assert not any(each.deadlock or each.stuck for each in findings)
    line, _ = describe_holdup(findings[-1].waits, ONE_WORKS)
    assert line.startswith("waiting for rank 2: rank 2 is in load")


def test_a_rank_that_has_left_is_blamed_once_the_grace_is_over():
    *early, last = look_each_second(Judge(grace=3), ONE_WORKS, 3, left={2})
    assert not any(each.deadlock for each in early)
    assert (last.deadlock.kind, last.deadlock.ranks) == ("deadlock", (2,))


def test_ranks_stall_at_the_limit_and_a_pause_starts_the_count_again():
    judge = Judge(grace=3, stall=8)
    *early, last = look_each_second(judge, ONE_WORKS, 8)
    assert not any(each.stuck for each in early)
    assert (judge.holdups(last.stuck), last.deadlock) == ({2}, None)
    judge.forget_waits()
    assert judge.observe(9, ONE_WORKS).stuck is None
