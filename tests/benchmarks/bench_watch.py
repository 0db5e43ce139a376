"""What watching for deadlocks costs a loop of small collectives.

Ranks are probed only in a step that has run for half a second. So the same loop is watched in one
long call and unwatched in several short ones, and the two take turns.
"""

import threading
import time

import psutil
import torch
import torch.distributed as dist

import coordinator
from tests.benchmarks.measure import Row

ROUNDS = 15
SHORT, PIECES = 0.25, 6
#: Watching has begun this long into a call.
LEAD_IN = 0.6


def loop(ctx, path, count, lead_in=0.0):
    """Seconds for `count` all-reduces of 4 KiB."""
    reduce = dist.all_reduce if path == "gloo" else ctx.tp.all_reduce
    tensor = torch.zeros(1024)
    time.sleep(lead_in)
    reduce(tensor)
    began = time.perf_counter()
    for _ in range(count):
        reduce(tensor)
    return time.perf_counter() - began


def side_cpu(ctx):
    (side,) = (thread for thread in threading.enumerate() if thread.name == "coordinator-side")
    return time.clock_gettime(time.pthread_getcpuclockid(side.ident))


def watchers_cpu(group):
    """Of everything that takes part in a probe: this process, the agent and the side threads."""
    agent = psutil.Process(group.status().ranks[0].pid).ppid()
    with open(f"/proc/{agent}/schedstat") as file:
        nanoseconds = int(file.read().split()[0])
    return time.process_time() + nanoseconds / 1e9 + sum(group.call(side_cpu))


def rows(group, path):
    run = group.options(reply_from=0).call
    count = max(1, int(SHORT * 200 / run(loop, path, 200)))
    count = max(1, int(SHORT * count / run(loop, path, count)))
    watched, unwatched, shares = [], [], []
    for _ in range(ROUNDS):
        unwatched.append(sum(run(loop, path, count) for _ in range(PIECES)))
        used, began = watchers_cpu(group), time.perf_counter()
        watched.append(run(loop, path, count * PIECES, LEAD_IN))
        probed_for = time.perf_counter() - began - 0.5
        shares.append(100 * (watchers_cpu(group) - used) / probed_for)
    ours, peer = ([1e6 * s / (count * PIECES) for s in times] for times in (watched, unwatched))
    name = f"4 KiB all-reduce on {path}, 2 ranks"
    return [
        Row(f"{name}, watched", "µs", ours, "unwatched", peer, target=1 / 1.02),
        Row(f"{name}: CPU spent on watching", "% of a core", shares, limit=2),
    ]


def run():
    with coordinator.start_blocking(coordinator.GroupSpec(2, device="cpu")) as group:
        return [*rows(group, "gloo"), *rows(group, "shared memory")]
