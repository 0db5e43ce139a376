"""How long the coordinator takes to judge a hang, from evidence that is made up for it."""

import gc
import time

from coordinator.diagnosis.hangs.deadlock import DeadlockDetector
from coordinator.diagnosis.hangs.waits import Waits
from tests.benchmarks.measure import Row
from tests.diagnosis.samples import World, by_rank, entry, transfer

SMALL, LARGE = 2048, 16384
#: As many entries as a probe brings from each rank.
HISTORY = 16


def _history():
    return [entry(sequence=5 + n, done=True) for n in range(HISTORY - 1)]


def skipped(world):
    stuck = entry(sequence=4 + HISTORY)
    waiting = (world.blocked(rank, *_history(), stuck) for rank in world.ranks[1:])
    return by_rank(world.finished(0, *_history()), *waiting)


def different(world):
    return skipped(world) | {
        0: world.blocked(0, *_history(), entry("barrier", sequence=4 + HISTORY))
    }


def pipeline(world):
    waiting = (world.blocked(r, *_history(), transfer("recv", r - 1)) for r in world.ranks[1:])
    return by_rank(world.finished(0, *_history()), *waiting)


HANGS = skipped, different, pipeline


def seconds(evidence):
    """For the probe that gives the verdict."""
    running = {rank: seen.view.work for rank, seen in evidence.items()}
    detector, members = DeadlockDetector(3), {1: list(evidence)}
    assert detector.observe(0, Waits(evidence), running, members, ()) is None
    gc.collect()
    began = time.process_time()
    verdict = detector.observe(3, Waits(evidence), running, members, ())
    took = time.process_time() - began
    assert verdict.ranks == (0,)
    return took


def run():
    """The slowest kind of hang to judge, at each size."""
    rows = []
    for size in (SMALL, LARGE):
        # One at a time, or the garbage collector's walks over one would be put on another.
        slowest = [max(seconds(hang(World(size))) for hang in HANGS) for _ in range(3)]
        rows.append(Row(f"Judging a hang, {size:,} ranks", "s", slowest))
    return rows
