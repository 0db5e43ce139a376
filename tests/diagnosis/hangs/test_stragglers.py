"""The straggler rule, on jobs whose steps are written out as numbers."""

import random

import pytest

from coordinator.diagnosis.hangs.stragglers import StragglerDetector, WaitSample
from coordinator.diagnosis.operations import MutualWaits, WaitTotals


def named(work, steps=200, *, ranks=4, clocks=None, stage_of=lambda rank: 0, starved=None):
    """Every rank that is ever named, and its first step. `work(step, rank)` is in seconds."""
    detector, found = StragglerDetector(stage_of), {}
    now, sampled, waited, for_cpu = 0.0, -1.0, [0.0] * ranks, [0.0] * ranks
    for step in range(steps):
        if now - sampled >= 0.48:
            sampled = now
            totals = {
                rank: WaitTotals(
                    now + (clocks[rank] if clocks else 0),
                    waited[rank],
                    {"world": MutualWaits(step, waited[rank])},
                    for_cpu[rank],
                )
                for rank in range(ranks)
            }
            detector.observe(WaitSample(totals, 0.0, 1))
            found = {each.rank: step for each in detector.stragglers()} | found
        took = [work(step, rank) for rank in range(ranks)]
        now += max(took)
        for rank in range(ranks):
            waited[rank] += max(took) - took[rank]
            for_cpu[rank] += took[rank] - min(took) if rank == starved else 0
    return found


def slow(*ranks):
    return lambda step, rank: 0.08 if rank in ranks else 0.05


def test_hosts_clocks_make_no_difference():
    assert named(slow(2)).keys() == {2}
    assert named(slow(2), clocks=[0, 0, 86400, -3]) == named(slow(2))
    assert named(slow(), clocks=[0, 0, 86400, -3]) == {}


def test_half_the_ranks_can_be_named_but_not_more():
    assert named(slow(2, 3)).keys() == {2, 3}
    assert named(slow(1, 2, 3)) == {}


@pytest.mark.parametrize("seed", range(20))
def test_noise_names_nobody(seed):
    noise = random.Random(seed)
    assert named(lambda step, rank: 0.05 * noise.lognormvariate(0, 0.4), 2000) == {}


@pytest.mark.parametrize("every", [50, 1000])
def test_a_checkpoint_on_rank_0_now_and_then_is_no_straggling(every):
    assert named(lambda step, rank: 0.05 + (not rank and step % every == 40) * 0.2, 3000) == {}


def test_one_long_pause_is_no_straggling():
    assert named(lambda step, rank: 600 if (step, rank) == (40, 1) else 0.05) == {}


def test_a_small_delay_and_slow_steps_take_a_longer_window():
    assert named(lambda step, rank: 0.06 if rank == 1 else 0.05, 1000)[1] > 600
    assert named(lambda step, rank: 16 if rank == 1 else 10, 20).keys() == {1}


def test_a_rank_without_a_cpu_is_named_only_if_that_lasts():
    assert named(slow(1), 300, starved=1) == {}
    assert named(slow(1), 600, starved=1).keys() == {1}


def test_pipeline_stages_are_not_compared():
    assert named(slow(2, 3), stage_of=lambda rank: rank // 2) == {}
    assert named(slow(3), stage_of=lambda rank: rank // 2).keys() == {3}
