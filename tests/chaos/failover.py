"""Random faults against one supervisor with a standby, while 16 clients with retries call it.

Four more clients have no retries: their requests may fail, but must not run twice.
"""

import argparse
import asyncio
import contextlib
import gc
import itertools
import math
import random
import signal
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import psutil

from coordinator import CoordinatorError, GroupError, GroupSpec, Supervisor, Timeouts
from tests.control.supervision.support import all_kept_files, die, note, noted

SPEC = GroupSpec(2, device="cpu", timeouts=Timeouts(heartbeat=3, grace=0.2))
CLIENTS, UNRETRIED = 16, 4


class Worker:
    def __init__(self, ctx, folder, version, dies_in_keep=False):
        import torch

        def build():
            if dies_in_keep and ctx.rank == 1:
                die()
            return {"w": torch.full((1 << 20,), version + ctx.rank), "scratch": torch.zeros(1024)}

        self.ctx, self.folder, self.version = ctx, folder, version
        self.weights = ctx.keep(f"v{version}", build)
        self.is_pristine = not self.weights["scratch"].any()
        self.weights["scratch"] += 1

    def answer(self, number, once):
        if once:
            note(self.folder / f"runs{self.ctx.rank}", number)
        if self.ctx.rank == 1 and (order := self.folder / "raise").exists():
            order.unlink(missing_ok=True)
            raise RuntimeError("a planted error")
        product = self.weights["w"][number % (1 << 20)].reshape(1) * number
        return self.version, self.ctx.tp.all_reduce(product).item(), self.is_pristine


class Run:
    def __init__(self, supervisor, folder, rng):
        self.supervisor, self.folder, self.rng = supervisor, folder, rng
        self.numbers, self.versions = itertools.count(), itertools.count(2)
        self.counts, self.faults, self.complaints = Counter(), Counter(), []
        self.going = True

    async def client(self, retries):
        calls, newest = self.supervisor.options(retries=retries), 0
        while self.going:
            number = next(self.numbers)
            try:
                first, second = await calls.call("answer", number, not retries)
            except CoordinatorError as error:
                self.counts["failed without retries"] += not retries
                if retries or not isinstance(error, GroupError):
                    self.complaints.append(f"request {number} failed: {error}")
                continue
            version = max(first[0], newest)
            if not first == second == (version, (2 * version + 1) * number, True):
                self.complaints.append(f"request {number} got {first} and {second}")
            newest = version
            self.counts["answered"] += 1

    async def strike(self):
        faults = [self.kill, self.raise_, self.kill_standby, self.kill_both, self.kill_in_takeover]
        faults += [self.reload, self.kill_in_reload, self.kill_in_keep]
        fault = self.rng.choice([*faults * 4, self.kill_agent, self.stop])
        self.faults[fault.__name__.strip("_").replace("_", " ")] += 1
        await self.supervisor.ready(standby=self.rng.random() < 0.7)
        await asyncio.sleep(self.rng.uniform(0, 0.05))
        await fault()

    def _signal(self, statuses, number=signal.SIGKILL, whom=lambda rank: rank):
        for status in statuses:
            if pid := self.rng.choice(status.ranks).pid:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if (process := whom(psutil.Process(pid))) in psutil.Process().children(True):
                        process.send_signal(number)

    async def _until_it_fails(self, strike):
        group = await self.supervisor.ready()
        strike(group.status())
        with contextlib.suppress(GroupError):
            await group.wait()

    async def kill(self):
        self._signal([self.supervisor.status()])

    async def raise_(self):
        await self._until_it_fails(lambda _: (self.folder / "raise").touch())

    async def stop(self):
        await self._until_it_fails(lambda status: self._signal([status], signal.SIGSTOP))

    async def kill_agent(self):
        self._signal([self.supervisor.status()], whom=psutil.Process.parent)

    async def kill_standby(self):
        self._signal(self.supervisor.standbys)

    async def kill_both(self):
        self._signal([self.supervisor.status(), *self.supervisor.standbys])

    async def kill_in_takeover(self):
        standbys = self.supervisor.standbys
        await self.kill()
        await asyncio.sleep(self.rng.uniform(0, 0.08))
        self._signal(standbys)

    async def reload(self, **options):
        worker = partial(Worker, folder=self.folder, version=next(self.versions), **options)
        await self.supervisor.replace(worker=worker)

    async def kill_in_reload(self):
        reloading = asyncio.ensure_future(self.reload())
        await asyncio.sleep(self.rng.uniform(0, 0.3))
        await self.kill()
        await reloading

    async def kill_in_keep(self):
        with contextlib.suppress(GroupError):
            await self.reload(dies_in_keep=True)
            self.complaints.append("a worker that died in its build has replaced the old one")

    async def footprint(self):
        """Once it has settled: MiB of the caller and of its other processes, and some counts."""
        await self.supervisor.replace()
        await self.supervisor.ready(standby=True)
        gc.collect()
        own = psutil.Process()
        agents = [each for each in own.children(True) if each.name() == "coord-agent"]
        return {
            "caller MiB": own.memory_info().rss >> 20,
            "largest agent MiB": max(each.memory_info().rss for each in agents) >> 20,
            "agents": len(agents),
            "descriptors": own.num_fds(),
            "kept files": len(all_kept_files()),
        }


async def main(faults, seed, folder):
    options = {"max_restarts": math.inf, "backoff": 0.01, "max_backoff": 0.05}
    worker, footprints = partial(Worker, folder=folder, version=1), []
    async with Supervisor(SPEC, worker=worker, standby=1, **options) as supervisor:
        run = Run(supervisor, folder, random.Random(seed))
        clients = asyncio.gather(*map(run.client, [math.inf] * CLIENTS + [0] * UNRETRIED))
        for number in range(1, faults + 1):
            await asyncio.wait_for(run.strike(), 120)
            if number % max(faults // 4, 10) == 0 or number == faults:
                footprints.append(await run.footprint())
                print(f"after {number} faults: {footprints[-1]}", flush=True)
        run.going = False
        await clients
        await supervisor.call("answer", 0, False)
    for rank in range(2):
        twice = [number for number, n in Counter(noted(folder / f"runs{rank}")).items() if n > 1]
        run.complaints += [f"request {number} ran twice on rank {rank}" for number in twice]
    run.complaints += [f"{each} is left" for each in psutil.Process().children(True)]
    run.complaints += [f"{each} are kept" for each in footprints if each["kept files"] > 2]
    print(dict(run.faults), dict(run.counts), f"{supervisor.restarts} restarts", sep="\n")
    return run.complaints


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.failover", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        complaints = asyncio.run(main(args.faults, args.seed, Path(scratch)))
    print(*complaints[:20], f"{len(complaints)} complaints", sep="\n")
    sys.exit(bool(complaints))
