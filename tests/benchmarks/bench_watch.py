"""What the watch costs: the same job with the variable, and without it."""

import contextlib
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

from coordinator.diagnosis.judge import Judge
from coordinator.diagnosis.questions import Inspected
from coordinator.watching import link
from coordinator.watching.host.observing import OBJECTS_PER_COLLECTION
from tests.benchmarks.bench_verdicts import different, pipeline, skipped
from tests.benchmarks.measure import Row
from tests.diagnosis.samples import World
from tests.watching.launcher import processes_in, reserved_port

RANKS, LARGE, PER_HOST = 2, 4096, 8
FIRST_SUM = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print(flush=True)
dist.destroy_process_group()
"""
#: For each line of input, it takes some steps and prints the milliseconds of each.
TRAINING = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = (torch.nn.Linear(512, 512) for _ in range(8))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(256, 512)
for line in sys.stdin:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(int(line)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    print(1000 * (time.perf_counter() - began) / int(line), flush=True)
dist.destroy_process_group()
"""
ENTRY_POINT = """
import importlib.metadata, time
(point,) = importlib.metadata.entry_points(group="torch.backends", name="coordinator")
began = time.perf_counter()
point.load()()
print(1000 * (time.perf_counter() - began))
"""


@contextlib.contextmanager
def job(source, watched):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = os.environ | {"COORDINATOR_WATCH": "1" if watched else "", "OMP_NUM_THREADS": "1"}
        env |= {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": "lo"}
        env["MASTER_PORT"] = str(stack.enter_context(reserved_port()))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-c", source]
        ranks = [
            subprocess.Popen(command, cwd=folder, env=env | {"RANK": str(rank)}, **pipes)
            for rank in range(RANKS)
        ]
        stack.callback(lambda: [rank.communicate() for rank in ranks])
        stack.callback(
            lambda: [rank.stdin.close() or setattr(rank, "stdin", None) for rank in ranks]
        )
        yield ranks, folder


def start(watched):
    began = time.perf_counter()
    with job(FIRST_SUM, watched) as (ranks, _):
        for rank in ranks:
            rank.stdout.readline()
        return time.perf_counter() - began


def steps(ranks, count):
    for rank in ranks:
        os.write(rank.stdin.fileno(), b"%d\n" % count)
    return max(float(rank.stdout.readline()) for rank in ranks)


def one_pair():
    """A step's milliseconds, the percent that the watch adds, and the observer's MiB and CPU."""
    with job(TRAINING, True) as (watched, folder), job(TRAINING, False) as (plain, _):
        samples = {True: [], False: []}
        for turn in range(81):
            for is_watched in (True, False)[:: -1 if turn % 2 else 1]:
                samples[is_watched].append(steps(watched if is_watched else plain, 3))
        (observer,) = (each for each in processes_in(folder) if each.name() == "coord-observer")

        def used():
            with open(f"/proc/{observer.pid}/schedstat") as file:
                return int(file.read().split()[0]) / 1e9, time.perf_counter()

        before = used()
        steps(watched, 200)
        cpu, seconds = (after - earlier for earlier, after in zip(before, used(), strict=True))
        memory = psutil.Process(observer.pid).memory_info().rss / 2**20
    slower = [100 * (on / off - 1) for on, off in zip(*samples.values(), strict=True)][1:]
    return statistics.median(samples[False]), statistics.median(slower), memory, 100 * cpu / seconds


def judging(hang):
    """From the hosts' bytes to the verdict."""
    evidence = list(hang(World(LARGE)).values())
    evidence = [seen._replace(view=seen.view._replace(work=0)) for seen in evidence]
    left = [0] if hang is not different else []
    parts = (evidence[at : at + PER_HOST] for at in range(0, LARGE, PER_HOST))
    frames, judge = [link.encode(Inspected(0, tuple(part))) for part in parts], Judge(3)
    del evidence

    def look(now):
        answers = (link.decode(frame[4], frame[5:]) for frame in frames)
        return judge.observe(now, {s.rank: s for answer in answers for s in answer.evidence}, left)

    look(0)
    gc.collect()
    began = time.process_time()
    assert look(3).deadlock.ranks == (0,)
    return time.process_time() - began


def run():
    starts = {True: [], False: []}
    for turn in range(20):
        for watched in (True, False)[:: -1 if turn % 2 else 1]:
            starts[watched].append(start(watched))
    later = [on - off for on, off in zip(*starts.values(), strict=True)]
    step, slower, memory, cpu = map(list, zip(*(one_pair() for _ in range(7)), strict=True))
    entry = [float(subprocess.check_output([sys.executable, "-c", ENTRY_POINT])) for _ in range(7)]
    gc.set_threshold(OBJECTS_PER_COLLECTION)
    slowest = [max(map(judging, (skipped, different, pipeline))) for _ in range(3)]
    return [
        Row("Added to a DDP step", "%", slower, floor_name="a step, in ms", floor=step),
        Row("Added to the start", "s", later, floor_name="unwatched", floor=starts[False]),
        Row("An observer's memory", "MiB", memory),
        Row("An observer's CPU", "% of a core", cpu),
        Row("`import torch` without the variable, added", "ms", entry),
        Row(f"Decoding and judging a hang, {LARGE:,} ranks", "s", slowest),
    ]
