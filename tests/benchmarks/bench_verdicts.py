"""How long the coordinator takes to judge a hang, from evidence that is made up for it."""

import gc
import time

from coordinator.diagnosis.hangs.deadlock import DeadlockDetector
from coordinator.diagnosis.hangs.waits import Waits
from tests.benchmarks.measure import Row
from tests.diagnosis.samples import World, by_rank, entry, transfer

SMALL, LARGE = 2048, 16384
#: Linear growth is 1. The rest allows for caches.
LINEAR = 1.5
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


HANGS = {
    "one skips a collective": skipped,
    "one enters another collective": different,
    "a chain of receives": pipeline,
}


def seconds(evidence):
    """For the probe that gives the verdict."""
    running = {rank: seen.view.step for rank, seen in evidence.items()}
    detector, members = DeadlockDetector(3), {1: list(evidence)}
    assert detector.observe(0, Waits(evidence), running, members, ()) is None
    gc.collect()
    began = time.process_time()
    verdict = detector.observe(3, Waits(evidence), running, members, ())
    took = time.process_time() - began
    assert verdict.ranks == (0,)
    return took


def run():
    rows = []
    for name, hang in HANGS.items():
        # One at a time, or the garbage collector's walks over the large would be put on the small.
        turns = ([seconds(hang(World(size))) for size in (SMALL, LARGE)] for _ in range(7))
        few, many = zip(*turns, strict=True)
        growth = [(b / LARGE) / (a / SMALL) for a, b in zip(few, many, strict=True)]
        rows += [
            Row(f"judging {SMALL:,} ranks, {name}", "s", list(few), limit=0.2),
            Row(f"the same for each rank, {LARGE:,} over {SMALL:,}", "x", growth, limit=LINEAR),
        ]
    return rows
