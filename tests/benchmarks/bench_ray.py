"""Us beside hand-written Ray actors, on a cluster that is already running."""

import contextlib
import io
import os
import select
import subprocess
import sys
import tempfile
import time

import coordinator
from coordinator import GroupError, GroupSpec, Local, Ray
from coordinator.system.syscalls import pidfd_open
from tests.benchmarks.measure import Row, by_turns
from tests.launchers.ray.cluster import Cluster
from tests.machines import why_not
from tests.ray_fixtures import Network, SharedCluster, Tenant, connect

ROUNDS = 3
ACTORS = "Ray actors"


def first_sum(_ctx=None):
    import torch
    import torch.distributed as dist

    dist.all_reduce(torch.ones(1))
    return os.getpid()


def fail_on_rank_one(_ctx=None):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        raise ValueError("benchmark")
    dist.barrier()


class Worker:
    def __init__(self, ctx=None):
        pass

    def join(self, rendezvous, rank, size):
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=size)
        return first_sum()

    def fail(self):
        fail_on_rank_one()

    def nothing(self):
        pass

    def read(self, tensor):
        return float(tensor.sum())


@contextlib.contextmanager
def stopwatch(samples, scale=1.0):
    began = time.perf_counter()
    yield
    samples.append((time.perf_counter() - began) * scale)


def wait_for_exits(pidfds):
    for pidfd in pidfds:
        assert select.select([pidfd], [], [], 60)[0], "a rank is still alive"
        os.close(pidfd)


def our_life(launcher, starts, faults):
    with stopwatch(starts):
        group = coordinator.start_blocking(GroupSpec(8, device="cpu"), launcher=launcher)
        pids = group.call(first_sum)
    pidfds = list(map(pidfd_open, pids))
    with stopwatch(faults, 1e3):
        with contextlib.suppress(GroupError):
            group.call(fail_on_rank_one)
        wait_for_exits(pidfds)


def their_life(ray, starts, faults):
    with tempfile.TemporaryDirectory() as folder:
        with stopwatch(starts):
            actors = [ray.remote(num_cpus=1)(Worker).remote() for _ in range(8)]
            joins = [a.join.remote(f"file://{folder}/store", i, 8) for i, a in enumerate(actors)]
            pids = ray.get(joins)
        pidfds = list(map(pidfd_open, pids))
        with stopwatch(faults, 1e3):
            ray.wait([actor.fail.remote() for actor in actors])
            for actor in actors:
                ray.kill(actor)
            wait_for_exits(pidfds)


def lives(ray):
    start = Row("Start on Ray, 8 ranks", "s", [], ACTORS)
    fault = Row("From fault to 8 ranks gone, on Ray", "ms", [], ACTORS)
    for _ in range(ROUNDS):
        our_life(Ray(), start.ours, fault.ours)
        their_life(ray, start.peer, fault.peer)
    warm = Row("Warm start on Ray, 8 ranks", "s", [], ACTORS, start.peer)
    with Ray() as launcher:
        our_life(launcher, [], [])
        for _ in range(ROUNDS):
            our_life(launcher, warm.ours, [])
    return [start, warm, fault]


def calls(ray):
    import torch

    tensor = torch.ones(16 << 20)
    actors = [ray.remote(Worker).remote() for _ in range(4)]

    def put_and_read():
        stored = ray.put(tensor)
        return ray.get([actor.read.remote(stored) for actor in actors])

    spec = GroupSpec(4, device="cpu")
    with (
        coordinator.start_blocking(spec, worker=Worker, launcher=Local()) as here,
        coordinator.start_blocking(spec, worker=Worker, launcher=Ray()) as there,
    ):
        no_ops = [
            lambda: ray.get([actor.nothing.remote() for actor in actors]),
            lambda: here.call("nothing"),
            lambda: there.call("nothing"),
        ]
        larges = [put_and_read, lambda: here.call("read", tensor)]
        by_turns(no_ops, rounds=1, repeat=200)
        plain, local, through_ray = by_turns(no_ops, rounds=15, repeat=300, scale=1e6)
        by_turns(larges, rounds=1)
        put, lent = by_turns(larges, rounds=7, scale=1e3)
    for actor in actors:
        ray.kill(actor)
    return [
        Row("No-op call, 4 ranks", "µs", local, ACTORS, plain),
        Row("No-op call, 4 ranks on Ray", "µs", through_ray, ACTORS, plain),
        Row("64 MiB argument, 4 ranks", "ms", lent, "`ray.put`", put),
    ]


def freeze_a_node():
    """Prints how long we take to report it, and then how long Ray takes."""
    import ray

    figures, sys.stdout = sys.stdout, io.StringIO()  # Ray prints its own news of the node.
    nodes = {"far": (["--num-cpus=2", "--num-gpus=0"], {})}
    with Network().entered(), contextlib.closing(Cluster(nodes)) as cluster:
        connect(cluster.address)
        actor = ray.remote(num_cpus=1)(Tenant).remote()
        ray.get(actor.ping.remote())
        group = coordinator.start_blocking(GroupSpec(1), launcher=Ray())
        with cluster.nodes[0].frozen():
            began, ping = time.perf_counter(), actor.ping.remote()
            with contextlib.suppress(GroupError):
                group.wait()
            print(time.perf_counter() - began, file=figures, flush=True)
            assert ray.wait([ping], timeout=300)[0], "Ray has not noticed"
            print(time.perf_counter() - began, file=figures, flush=True)
        ray.shutdown()


def run():
    import ray

    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        stack.enter_context(network.entered())
        frozen = None
        if reason := why_not(network):
            print(f"leaving out the frozen node: {reason}", file=sys.stderr)
        else:
            # Ray's minute passes in the background, idle, while the rest is measured.
            command = [sys.executable, "-m", __spec__.name]
            frozen = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(frozen.kill)
            ours = float(frozen.stdout.readline())
        cluster = SharedCluster(object_store_memory=2 << 30)
        stack.enter_context(contextlib.closing(cluster)).connect()
        rows = [*lives(ray), *calls(ray)]
        if frozen:
            theirs = float(frozen.stdout.readline())
            frozen.wait(60)
            rows.append(Row("Frozen node reported", "s", [ours], "Ray", [theirs]))
        return rows


if __name__ == "__main__":
    freeze_a_node()
