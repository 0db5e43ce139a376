"""What the operation log and its watchers cost: the same work with `record` on and off."""

import contextlib
import itertools
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import coordinator
from coordinator.probe import patches
from tests.benchmarks.measure import Row, sample

ROUNDS = 15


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


def through_an_empty_kernel(ctx, count):
    """What any Python kernel in torch's dispatcher costs, before it records anything."""
    operator = patches.operators()["c10d::allreduce_"]
    redispatch, below = patches.redispatcher(operator)
    with contextlib.ExitStack() as undo:
        patches.intercept(operator, lambda keys, *args: redispatch(keys & below, *args), undo)
        return loop(ctx, "gloo", count)


def with_only_its_line(ctx, count):
    """What it costs to find the call site, before anything is stored."""
    find, reduce = ctx._probe.log.sites.find, ctx.tp.all_reduce
    reduce(tensor := torch.zeros(1024))
    began = time.perf_counter()
    for _ in range(count):
        reduce(tensor)
        find(0, 0)
    return 1e6 * (time.perf_counter() - began) / count


def in_turns(*measures):
    """Which goes first rotates."""
    samples = [[] for _ in measures]
    for turn in range(ROUNDS):
        for at in range(turn, turn + len(measures)):
            samples[at % len(measures)].append(measures[at % len(measures)]())
    return samples


def cost(launcher, name, size, path, count, floor_name, floor):
    """Each call lasts long enough to be probed and compared."""
    with on_and_off(launcher, size) as (on, off):
        ours, unrecorded, least = in_turns(
            lambda: on.call(loop, path, count)[0],
            lambda: off.call(loop, path, count)[0],
            lambda: off.call(floor, count)[0],
        )
    return Row(name, "µs", ours, "unrecorded", unrecorded, floor_name, least)


def no_op_call(launcher):
    def microseconds(group):
        return sample(lambda: group.call(nothing), rounds=1, repeat=1000, scale=1e6)[0]

    with on_and_off(launcher, 4) as (on, off):
        ours, unrecorded = in_turns(lambda: microseconds(on), lambda: microseconds(off))
    return Row("A call that does nothing, 4 ranks", "µs", ours, "unrecorded", unrecorded)


def nothing(ctx):
    pass


def disagree(ctx, stamp, step):
    for each in itertools.count():
        is_odd = (ctx.rank, each) == (1, step)
        if is_odd:
            stamp.write_text(repr(time.time()))
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if is_odd else torch.float32))


def mismatch_named(launcher):
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for step in range(100, 1500, 200):
            stamp = Path(folder, "stamp")
            with (
                contextlib.suppress(coordinator.GroupError),  # It is what is being timed.
                coordinator.start_blocking(coordinator.GroupSpec(3), launcher=launcher) as group,
            ):
                group.submit(disagree, stamp, step).exception()
                seconds.append(time.time() - float(stamp.read_text()))
    return Row("A mismatch named amid all-reduces", "s", seconds)


def growth(launcher):
    with coordinator.start_blocking(coordinator.GroupSpec(2), launcher=launcher) as group:
        rank = psutil.Process(group.status().ranks[0].pid)
        group.call(loop, "shared memory", 200_000)  # This fills the history.
        before = {process: process.memory_info().rss for process in (rank, rank.parent())}
        group.call(loop, "shared memory", 1_000_000)
        grown = max(process.memory_info().rss - rss for process, rss in before.items())
    return Row("Growth in a million further all-reduces", "MiB", [grown / 2**20])


def run():
    kernel, line = (
        ("an empty kernel", through_an_empty_kernel),
        ("its line alone", with_only_its_line),
    )
    with coordinator.Local() as launcher:
        return [
            cost(launcher, "gloo's all-reduce, 1 rank", 1, "gloo", 6000, *kernel),
            cost(launcher, "Our all-reduce, 2 ranks", 2, "shared memory", 60_000, *line),
            no_op_call(launcher),
            mismatch_named(launcher),
            growth(launcher),
        ]
