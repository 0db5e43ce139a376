"""Start-up, memory, faults and idling, beside torchrun and mp.spawn."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil

import coordinator
from coordinator import GroupError, GroupSpec, Local
from tests.benchmarks.measure import Row, sample

ROUNDS = 9
PROGRAM = str(Path(__file__).with_name("first_reduce.py"))


def command(tool, size):
    if tool == "torchrun":
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        meet = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        return [sys.executable, *launcher, *meet, PROGRAM, tool, str(size)]
    return [sys.executable, PROGRAM, tool, str(size)]


def cold(tool, size):
    """Seconds to the first all-reduce, MiB of the whole tree, and seconds to report a raise."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    began = time.perf_counter()
    with subprocess.Popen(command(tool, size), env=env, text=True, **pipes) as process:
        pid = int(process.stdout.readline().split()[-1])
        took = time.perf_counter() - began
        root = psutil.Process(process.pid)
        memory = sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)])
        began = time.perf_counter()
        os.kill(pid, signal.SIGUSR1)
        next(
            line
            for line in process.stderr
            if "FailedError" in line or "Raised" in line or "GroupError" in line
        )
        told = time.perf_counter() - began
        process.communicate()
    return took, memory / 2**20, told


def importing(code):
    """Seconds in a fresh interpreter, from its start to the end of `code`."""
    return sample(
        lambda: subprocess.run([sys.executable, "-c", f"{code}; import os; os._exit(0)"]), rounds=1
    )


def colds():
    """By tool and size, what `cold` gives; and `import torch`. By turns, as the machine drifts."""
    runs, torch = defaultdict(lambda: defaultdict(list)), []
    for round in range(ROUNDS):
        slow = ["torchrun"] * (round % 3 == 0)
        for size, peers in ((4, ["torchrun", "spawn"]), (16, slow), (64, [])):
            torch += importing("import torch")
            for tool in ("ours", *peers):
                runs[tool][size].append(cold(tool, size))
    return (
        {
            tool: {size: list(map(list, zip(*each, strict=True))) for size, each in sizes.items()}
            for tool, sizes in runs.items()
        },
        torch,
    )


def fault_latency(launcher, kind):
    def strike(ctx):
        import torch

        torch.distributed.barrier()
        if ctx.rank != 2:
            torch.distributed.all_reduce(torch.ones(1))
        ctx.progress(repr(time.perf_counter()))
        if kind == "exception":
            raise ValueError
        os.kill(os.getpid(), signal.SIGKILL)

    with coordinator.start_blocking(GroupSpec(4), launcher=launcher) as group:
        with contextlib.suppress(GroupError):
            group.call(strike)
        return time.perf_counter() - float(group.status().ranks[2].progress)


def tree_of(group):
    keeper = psutil.Process(group.status().ranks[0].pid).parent().parent()
    return [psutil.Process(), keeper, *keeper.children(recursive=True)]


def idle_percent(tree):
    def used():
        tasks = [task for each in tree for task in Path(f"/proc/{each.pid}/task").iterdir()]
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    before = used()
    time.sleep(3)
    return (used() - before) / 3 * 100


def growth(group, tree):
    """The most MiB that any process gains over 100,000 calls."""

    def calls(count):
        for _ in range(count // 50):
            for future in [group.submit("noop") for _ in range(50)]:
                future.result()
        return [each.memory_info().rss for each in tree]

    before = calls(5000)
    return max(b - a for a, b in zip(before, calls(100_000), strict=True)) / 2**20


def warm_rows(torchrun_start, torchrun_told):
    class Worker:
        def __init__(self, ctx):
            pass

        def noop(self):
            pass

    with Local() as launcher:
        starts = []
        for _ in range(10):
            began = time.perf_counter()
            with coordinator.start_blocking(GroupSpec(4), launcher=launcher):
                starts.append(time.perf_counter() - began)
        yield Row("Warm start, 4 ranks", "s", starts[1:], "torchrun", torchrun_start)
        for kind in ("exception", "SIGKILL"):
            times = [fault_latency(launcher, kind) for _ in range(9)]
            yield Row(f"From {kind} to 4 ranks gone", "s", times, "torchrun", torchrun_told)
        with coordinator.start_blocking(GroupSpec(4), worker=Worker, launcher=launcher) as group:
            tree = tree_of(group)
            idle = [idle_percent(tree) for _ in range(3)]
            yield Row("Idle, 4 ranks", "% of a core", idle)
            yield Row("Growth in 100,000 calls", "MiB", [growth(group, tree)])


def run():
    runs, torch = colds()
    floor = {"floor_name": "`import torch`", "floor": torch}
    ours, torchrun, spawn = runs["ours"], runs["torchrun"], runs["spawn"]
    return [
        Row("Cold start, 4 ranks", "s", ours[4][0], "torchrun", torchrun[4][0], **floor),
        Row("Cold start, 4 ranks", "s", ours[4][0], "mp.spawn", spawn[4][0]),
        Row("Cold start, 16 ranks", "s", ours[16][0], "torchrun", torchrun[16][0]),
        Row("Cold start, 64 ranks", "s", ours[64][0]),
        Row("Memory, 16 ranks", "MiB", ours[16][1], "torchrun", torchrun[16][1]),
        *warm_rows(torchrun[4][0], torchrun[4][2]),
    ]
