"""The verdicts, checked against `model.py` on seeded random programs."""

import random

import pytest

from tests.diagnosis.hangs.model import Run, plant_a_bug, random_programs
from tests.diagnosis.samples import watch

SEEDS = range(400)
backends = pytest.mark.parametrize("backend", ["gloo", "nccl"])


def verdict_on(run):
    return watch(run.evidence(), grace=0.5, ticks=4)[0]


def pauses(rng, programs):
    chosen = (rank for rank in programs if rng.random() < 0.4)
    return {rank: rng.randint(0, 2 * len(programs[rank])) for rank in chosen}


@backends
def test_no_correct_program_is_aborted_wherever_its_slow_ranks_pause(backend):
    waited = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        world, programs = random_programs(rng, backend)
        assert not Run(world, programs, {}).blocked, seed
        run = Run(world, programs, pauses(rng, programs))
        waited += bool(run.blocked)
        assert verdict_on(run) is None, seed
    assert waited > len(SEEDS) / 3


@backends
def test_a_faulty_program_is_aborted_only_if_it_would_never_end_or_has_a_mismatch(backend):
    aborted = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        world, programs = random_programs(rng, backend)
        plant_a_bug(rng, programs)
        if verdict := verdict_on(Run(world, programs, pauses(rng, programs))):
            aborted += 1
            assert Run(world, programs, {}).blocked or "as collective" in verdict.summary, seed
    assert aborted > len(SEEDS) / 8


@backends
def test_every_hang_is_found_and_blamed_on_the_faulty_rank_or_the_other_end(backend):
    hangs = exact = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        # Where ranks wait at different points, two faults may look alike.
        world, programs = random_programs(rng, backend, deferred=0)
        rank, changed = plant_a_bug(rng, programs)
        run = Run(world, programs, {})
        # If all wait for keys, somebody outside the group may be about to set them.
        if run.blocked and not run.all_wait_for_keys:
            verdict = verdict_on(run)
            assert verdict, seed
            hangs, exact = hangs + 1, exact + (verdict.ranks == (rank,))
            # Of two ranks that disagree, an observer can't tell which has left the program.
            pairs = (world.communicators[part.group].members for part in changed)
            suspects = {rank, *(other for pair in pairs if len(pair) == 2 for other in pair)}
            suspects |= {part.rank for part in changed if part.op in ("send", "recv")}
            assert not verdict.ranks or suspects.intersection(verdict.ranks), seed
    assert hangs > len(SEEDS) / 3
    assert exact > 0.75 * hangs
