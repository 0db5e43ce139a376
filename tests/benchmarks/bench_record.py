"""What the operation log and its watchers cost: the same work with `record` on and off."""

import contextlib
import time

import psutil
import torch
import torch.distributed as dist

import coordinator
from tests.benchmarks.measure import Row

ROUNDS = 9


@contextlib.contextmanager
def on_and_off(launcher, size):
    def start(record):
        spec = coordinator.GroupSpec(size, device="cpu", record=record)
        return coordinator.start_blocking(spec, launcher=launcher)

    with start(True) as on, start(False) as off:
        yield on, off


def loop(ctx, path, count):
    """Microseconds for each all-reduce of 4 KiB."""
    reduce = dist.all_reduce if path == "gloo" else ctx.tp.all_reduce
    reduce(tensor := torch.zeros(1024))
    began = time.perf_counter()
    for _ in range(count):
        reduce(tensor)
    return 1e6 * (time.perf_counter() - began) / count


def cost(launcher, name, size, path, count):
    """Each call lasts long enough to be probed. Which group goes first alternates."""
    with on_and_off(launcher, size) as groups:
        samples = {group: [] for group in groups}
        for turn in range(ROUNDS):
            for group in groups[:: -1 if turn % 2 else 1]:
                samples[group].append(group.call(loop, path, count)[0])
    on, off = samples.values()
    return Row(name, "µs", on, floor_name="unrecorded", floor=off)


def growth(launcher):
    with coordinator.start_blocking(coordinator.GroupSpec(2), launcher=launcher) as group:
        rank = psutil.Process(group.status().ranks[0].pid)
        group.call(loop, "shared memory", 20_000)
        before = {process: process.memory_info().rss for process in (rank, rank.parent())}
        group.call(loop, "shared memory", 1_000_000)
        grown = max(process.memory_info().rss - rss for process, rss in before.items())
    return Row("Growth in a million all-reduces", "MiB", [grown / 2**20])


def run():
    with coordinator.Local() as launcher:
        return [
            cost(launcher, "gloo's all-reduce, 1 rank", 1, "gloo", 10_000),
            cost(launcher, "Our all-reduce, 2 ranks", 2, "shared memory", 80_000),
            growth(launcher),
        ]
