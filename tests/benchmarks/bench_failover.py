"""From a rank's SIGKILL to the next right token of GPT-2 at TP=2, and a standby's memory."""

import asyncio
import datetime
import math
import os
import runpy
import signal
import statistics
import time
import types
from functools import partial

import psutil

import coordinator
from tests.benchmarks.measure import Row
from tests.examples.models import EXAMPLES, GPT2, fetch, plain_texts

PROMPT, ROUNDS = "The moon is", 7
SPEC = coordinator.GroupSpec(2, device="cpu", env={"HF_HUB_OFFLINE": "1"})


def without_weights(shard, ctx):
    ctx.keep = lambda key, build: {}
    return shard(ctx)


def without_keep(shard, ctx):
    ctx.keep = lambda key, build: build()
    return shard(ctx)


def first_token(ctx):
    return next(ctx.worker.generate(PROMPT, 1))


async def recovery(supervisor, right, turn):
    """Milliseconds. The request is made at the moment of the kill."""
    await supervisor.ready(standby=True)
    call = partial(supervisor.options(retries=1, reply_from=0).call, first_token)
    assert await call() == right
    await asyncio.sleep(0.5)
    victim, began = supervisor.status().ranks[turn % 2].pid, time.perf_counter()
    os.kill(victim, signal.SIGKILL)
    assert await call() == right
    seconds = time.perf_counter() - began
    await supervisor.ready(standby=True)
    return seconds * 1000


class RayShard:
    """The same model on gloo, in an actor that Ray restarts."""

    def __init__(self, shard, rank):
        import torch
        import torch.distributed as dist

        def all_reduce(tensor):
            dist.all_reduce(tensor)
            return tensor

        os.environ["HF_HUB_OFFLINE"] = "1"
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        tp = types.SimpleNamespace(rank=rank, size=2, all_reduce=all_reduce)
        self.ctx = types.SimpleNamespace(tp=tp, progress=lambda _: None)
        self.ctx.worker = without_keep(shard, self.ctx)

    def join(self, port):
        import torch.distributed as dist

        if dist.is_initialized():
            dist.destroy_process_group()
        address, limit = f"tcp://127.0.0.1:{port}", datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", address, limit, 2, self.ctx.tp.rank)
        return os.getpid()

    def token(self):
        return first_token(self.ctx)


class RayActors:
    """At their best: only the dead one is restarted, and the caller knows of the death at once."""

    def __init__(self, shard):
        import ray

        remote = ray.remote(max_restarts=-1, max_task_retries=-1)(RayShard)
        self._actors, self._port = [remote.remote(shard, rank) for rank in range(2)], 29600
        self._join()

    def _all(self, method, *args):
        import ray

        return ray.get([getattr(actor, method).remote(*args) for actor in self._actors])

    def _join(self):
        self._port += 1
        self._pids = self._all("join", self._port)

    def recovery(self, right, turn):
        assert self._all("token") == [right] * 2
        began = time.perf_counter()
        os.kill(self._pids[turn % 2], signal.SIGKILL)
        self._join()
        assert self._all("token") == [right] * 2
        return (time.perf_counter() - began) * 1000


async def recoveries(shard, right):
    options = {"max_restarts": math.inf, "backoff": 0}
    actors, samples = RayActors(shard), [[], [], [], [], []]
    async with (
        coordinator.Supervisor(SPEC, worker=shard, standby=1, **options) as standby,
        coordinator.Supervisor(SPEC, worker=shard, **options) as kept,
        coordinator.Supervisor(SPEC, worker=partial(without_keep, shard), **options) as plain,
    ):
        await asyncio.gather(*(each.ready(standby=True) for each in (standby, kept, plain)))
        for turn in range(ROUNDS):
            for supervisor, times in zip((standby, kept, plain), samples, strict=False):
                times.append(await recovery(supervisor, right, turn))
            samples[3].append(actors.recovery(right, turn))
            began = time.perf_counter()
            await plain.call(first_token)
            samples[4].append((time.perf_counter() - began) * 1000)
    return samples


async def memory(worker, standby):
    """The proportional set sizes of all its processes, and the bytes of its weights."""
    async with coordinator.Supervisor(SPEC, worker=worker, standby=standby) as supervisor:
        await supervisor.ready(standby=True)
        sizes = await supervisor.call(lambda c: sum(w.nbytes for w in c.worker.weights.values()))
        family = psutil.Process().children(recursive=True)
        return sum(each.memory_full_info().pss for each in family), sum(sizes)


async def standby_memory(shard):
    """What a standby adds beyond one without weights, in percent of the weights."""
    cases = [(w, standby) for w in (shard, partial(without_weights, shard)) for standby in (1, 0)]
    (both, weights), (one, _), (bare_both, _), (bare_one, _) = [await memory(*c) for c in cases]
    bare = bare_both - bare_one
    return 100 * (both - one - bare) / weights, bare / 2**20, weights / 2**20


def run():
    import ray

    from tests import ray_fixtures  # Not above: the ranks import this module.

    shard = runpy.run_path(str(EXAMPLES / "gpt2_server.py"))["Shard"]
    fetch(GPT2)
    (right,) = plain_texts(GPT2, [PROMPT], 1)
    measured = [asyncio.run(standby_memory(shard)) for _ in range(3)]
    shares, bare, weights = zip(*measured, strict=True)
    network, cluster = ray_fixtures.Network(), ray_fixtures.SharedCluster()
    with network.entered():
        try:
            ray_fixtures.connect(cluster.address)
            standby, kept, plain, actors, token = asyncio.run(recoveries(shard, right))
        finally:
            ray.shutdown()
            cluster.close()
    name, size = "SIGKILL to next token", statistics.median(weights)
    floor = {"floor_name": "a token", "floor": token}
    return [
        Row(f"{name}, standby", "ms", standby, "Ray actors", actors, **floor),
        Row(f"{name}, `keep` alone", "ms", kept, "Ray actors", actors),
        Row(f"{name}, neither", "ms", plain, "Ray actors", actors),
        Row("A standby's bare processes", "MiB", list(bare)),
        Row(f"Its share of {size:.0f} MiB kept", "%", list(shares)),
    ]
