"""What the operation log costs: the same work on a group that records and on one that does not."""

import contextlib
import runpy
import time

import psutil
import torch
import torch.distributed as dist

import coordinator
from tests.benchmarks.bench_gpt2 import tokens_per_second
from tests.benchmarks.measure import Row
from tests.examples.models import EXAMPLES, GPT2, fetch

ROUNDS = 41
OFF = "recording off"


@contextlib.contextmanager
def on_and_off(launcher, size, worker=None):
    def start(record):
        env = {"HF_HUB_OFFLINE": "1"}
        spec = coordinator.GroupSpec(size, device="cpu", record=record, env=env)
        return coordinator.start_blocking(spec, worker=worker, launcher=launcher)

    with start(True) as on, start(False) as off:
        yield on, off


def by_turns(groups, measure, rounds=ROUNDS):
    """Which group goes first alternates too. The first round only warms up."""
    samples = {group: [] for group in groups}
    for turn in range(rounds + 1):
        for group in groups[:: -1 if turn % 2 else 1]:
            samples[group].append(measure(group))
    return [each[1:] for each in samples.values()]


def loop(ctx, path, count):
    """Microseconds for each all-reduce of 4 KiB."""
    reduce = dist.all_reduce if path == "gloo" else ctx.tp.all_reduce
    reduce(tensor := torch.zeros(1024))
    began = time.perf_counter()
    for _ in range(count):
        reduce(tensor)
    return 1e6 * (time.perf_counter() - began) / count


def cost(launcher, size, path, count, limit):
    with on_and_off(launcher, size) as groups:
        on, off = by_turns(groups, lambda group: group.call(loop, path, count)[0])
    name = f"4 KiB all-reduce on {path}, {size} rank{'s' * (size > 1)}"
    added = [ours - theirs for ours, theirs in zip(on, off, strict=True)]
    rows = [Row(name, "µs", on, OFF, off), Row(f"{name}: added", "µs", added, limit=limit)]
    return rows if limit else rows[:1]


def growth(launcher, size, path):
    with coordinator.start_blocking(coordinator.GroupSpec(size), launcher=launcher) as group:
        rank = psutil.Process(group.status().ranks[0].pid)
        group.call(loop, path, 20_000)
        before = {process: process.memory_info().rss for process in (rank, rank.parent())}
        group.call(loop, path, 1_000_000)
        grown = max(process.memory_info().rss - rss for process, rss in before.items())
    name = f"most that a rank or its agent grows in a million all-reduces on {path}"
    return Row(name, "MiB", [grown / 2**20], limit=1)


def gpt2(launcher):
    fetch(GPT2)
    shard = runpy.run_path(str(EXAMPLES / "gpt2_server.py"))["Shard"]
    with on_and_off(launcher, 2, shard) as groups:
        on, off = by_turns(groups, tokens_per_second)
    return Row("GPT-2 example, recorded", "tokens/s", on, OFF, off, target=0.98, higher=True)


def run():
    with coordinator.Local() as launcher:
        return [
            *cost(launcher, 1, "gloo", 2000, 15),
            *cost(launcher, 2, "gloo", 100, None),
            *cost(launcher, 2, "shared memory", 10_000, 3),
            growth(launcher, 1, "gloo"),
            growth(launcher, 2, "shared memory"),
            gpt2(launcher),
        ]
