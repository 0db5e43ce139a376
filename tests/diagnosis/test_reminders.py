import pytest

from coordinator.diagnosis.hangs.waits import Waits
from coordinator.diagnosis.reminders import Reminders, Work
from tests.diagnosis.samples import World, by_rank, entry

TWO = World(2)


def call(id=1, began=0, name="step"):
    return Work(id, name, range(2), range(2), began)


def one_waits(now, line=10, **log):
    return by_rank(TWO.blocked(0, entry(line=line), log=log), TWO.working(1))


def times(reminders, step, evidence, until):
    """When it reminds, with a probe every second."""
    found = []
    for now in range(step.progressed, until):
        reminders.observe(now, step, Waits(evidence(now)))
        found += [now] * bool(reminders.due(now))
    return found


def test_the_first_comes_after_five_seconds_and_the_pauses_double_up_to_an_hour():
    due = times(Reminders({}), call(), one_waits, 13_000)
    assert (due[:4], due[-3:]) == ([5, 10, 20, 40], [5120, 8720, 12320])


def test_operations_that_complete_are_progress():
    def evidence(now):
        return by_rank(TWO.blocked(0, entry(sequence=now // 4), log={"completions": now // 4}))

    assert times(Reminders({}), call(), evidence, 100) == []


def test_a_heartbeat_on_another_group_does_not_hide_a_long_wait():
    assert times(Reminders({}), call(), lambda now: one_waits(now, completions=now), 31) == [30]


@pytest.mark.parametrize(("cpu", "first"), [(1.0, 60), (0.0, 5)])
def test_ranks_that_all_compute_get_longer_than_ranks_that_all_sleep(cpu, first):
    def evidence(now):
        return by_rank(*(TWO.working(rank)._replace(cpu_seconds=cpu * now) for rank in range(2)))

    assert times(Reminders({}), call(), evidence, 100)[0] == first


def test_a_wait_that_is_always_long_is_mentioned_once_and_again_when_it_doubles():
    reminders = Reminders({})
    steps = [times(reminders, call(n, 10 * n), one_waits, 10 * n + 9) for n in range(4)]
    assert steps == [[5], [], [], []]
    assert times(reminders, call(4, 40), one_waits, 60) == [56]


def test_what_is_learnt_of_one_place_does_not_hush_another():
    reminders = Reminders({})
    times(reminders, call(), one_waits, 100)
    assert times(reminders, call(2, 100), lambda now: one_waits(now, line=11), 106) == [105]
    assert times(reminders, call(3, 200, "other"), one_waits, 206) == [205]


def test_a_stall_counts_only_while_some_rank_waits_and_nothing_completes():
    def stalled(evidence):
        times(reminders := Reminders({}), step := call(), evidence, 21)
        return reminders.stalled_for(20, step)

    assert stalled(one_waits) == 20
    assert stalled(lambda now: one_waits(now, completions=min(now, 17))) == 3
    assert stalled(lambda now: by_rank(TWO.working(0), TWO.working(1))) == 0
