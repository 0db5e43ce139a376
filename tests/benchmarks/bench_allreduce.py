"""The all-reduce beside gloo's, in real groups that record, by turns."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import coordinator
from tests.benchmarks.measure import Row
from tests.support import free_address

KIB, MIB = 1 << 10, 1 << 20
ROUNDS = 15
CPUS = sorted(os.sched_getaffinity(0))[:2]


def loop(ctx, ours, size, count, cpus):
    """Microseconds for each all-reduce."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cpus)
    reduce = ctx.tp.all_reduce if ours else dist.all_reduce
    reduce(tensor := torch.zeros(size // 4))  # Also lines the ranks up.
    began = time.perf_counter()
    for _ in range(count):
        reduce(tensor)
    return 1e6 * (time.perf_counter() - began) / count


def time_of(group, ours, size, cpus=CPUS, *, seconds=0.1):
    """One sample that takes about that long."""
    run = group.options(reply_from=0).call
    count = max(3, int(seconds * 1e6 / run(loop, ours, size, 3, cpus)))
    return run(loop, ours, size, count, cpus)


@contextlib.contextmanager
def busy_neighbour(_):
    spin = f"import os; os.sched_setaffinity(0, {CPUS}); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def own_cpu_cgroup():
    """Under cgroup v1, if we may make one below it."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    folders = (Path(f"/sys/fs/cgroup/{name}{path}") for _, name, path in lines if name == "cpu")
    return next((folder for folder in folders if os.access(folder, os.W_OK)), None)


@contextlib.contextmanager
def quota_of_one_core(group):
    own, pids = own_cpu_cgroup(), [str(rank.pid) for rank in group.status().ranks]
    (limited := own / f"benchmark-{os.getpid()}").mkdir()
    try:
        (limited / "cpu.cfs_quota_us").write_text((limited / "cpu.cfs_period_us").read_text())
        for pid in pids:
            (limited / "cgroup.procs").write_text(pid)
        yield
    finally:
        for pid in pids:
            (own / "cgroup.procs").write_text(pid)
        limited.rmdir()


def beside_gloo(group, what, size, **options):
    turns = [[time_of(group, ours, size, **options) for ours in (1, 0)] for _ in range(ROUNDS)]
    ours, gloo = map(list, zip(*turns, strict=True))
    amount = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"
    return Row(f"{amount}, {what}", "µs", ours, "gloo", gloo)


def two_ranks(launcher):
    spec, always = (
        coordinator.GroupSpec(2, device="cpu", custom_all_reduce=mode)
        for mode in ("auto", "always")
    )
    with (
        coordinator.start_blocking(spec, launcher=launcher) as group,
        coordinator.start_blocking(always, launcher=launcher) as rerouted,
    ):
        cases = {
            "2 ranks": (group, True, CPUS, contextlib.nullcontext),
            "2 ranks on one core": (group, True, CPUS[:1], contextlib.nullcontext),
            "2 ranks, a busy neighbour": (group, True, CPUS, busy_neighbour),
            "2 ranks, one core's quota": (group, True, CPUS, quota_of_one_core),
            '2 ranks, torch\'s with `"always"`': (rerouted, False, CPUS, contextlib.nullcontext),
        }
        if not own_cpu_cgroup():
            del cases["2 ranks, one core's quota"]
        rows = {what: Row(f"4 KiB, {what}", "µs", [], "gloo") for what in cases}
        for _ in range(ROUNDS):
            for what, (fast, ours, cpus, condition) in cases.items():
                with condition(group):  # Several of the quota's periods make a sample.
                    rows[what].ours.append(time_of(fast, ours, 4 * KIB, cpus, seconds=0.3))
                    rows[what].peer.append(time_of(group, False, 4 * KIB, cpus, seconds=0.3))
        return [*rows.values(), beside_gloo(group, "2 ranks", 8 * MIB)]


@contextlib.contextmanager
def two_hosts():
    with tempfile.NamedTemporaryFile("w") as token:
        print(os.urandom(16).hex(), file=token, flush=True)
        address = free_address()
        join = [sys.executable, "-m", "coordinator", "join", address, "--token-file", token.name]
        with subprocess.Popen(join), coordinator.Hosts(address, 2, token_file=token.name) as hosts:
            yield hosts


def run():
    spec = coordinator.GroupSpec(4, device="cpu")
    with coordinator.Local() as local:
        rows = two_ranks(local)
        with coordinator.start_blocking(spec, launcher=local) as group:
            rows += [beside_gloo(group, "4 ranks", size) for size in (4 * KIB, 8 * MIB)]
    with two_hosts() as hosts, coordinator.start_blocking(spec, launcher=hosts) as group:
        what = "2 hosts of 2 ranks"
        return [
            *rows,
            beside_gloo(group, what, 4 * KIB),
            beside_gloo(group, what, 8 * MIB, seconds=0.3),
        ]
