"""A plain `mp.spawn` job with a deadlock, whose parent observes and judges it. It prints JSON."""

import asyncio
import contextlib
import json
import socket
import sys
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from coordinator.diagnosis import blame
from coordinator.diagnosis.judge import Judge
from coordinator.diagnosis.questions import Depth, Inspect
from coordinator.observer.observer import ObservedRank, Observer
from coordinator.probe.probe import Probe
from coordinator.probe.side_thread import SideThread
from coordinator.probe.view.frames import enable_stack_dump
from coordinator.wire.channel import Channel

RANKS = 3


def loaded_packages():
    return sorted({name.split(".")[1] for name in sys.modules if name.startswith("coordinator.")})


def train(rank, sockets, store, loaded):
    undo = contextlib.ExitStack()
    probe = Probe(rank, RANKS, lambda message, topic: print(message, file=sys.stderr), undo)
    probe.record()
    probe.serve(SideThread(sockets[rank], lambda: None), enable_stack_dump(undo))

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    dist.all_reduce(loss := torch.ones(4))
    loaded.put(loaded_packages())
    if rank == 2:
        dist.recv(loss, 0)
    dist.all_reduce(loss)


class SpawnedRank(ObservedRank):
    def __init__(self, rank, pid, sock):
        super().__init__(rank, pid)
        self.channel = Channel(sock, self.hear_probe, lambda: None)

    def send_to_probe(self, question):
        self.channel.send(question)


async def until_deadlock(pids, sockets):
    observer = Observer({r: SpawnedRank(r, pids[r], sockets[r]) for r in range(RANKS)})
    judge = Judge(grace=1.0)

    async def look(depth):
        return {seen.rank: seen for seen in await observer.examine(Inspect(0, depth))}

    while not (verdict := judge.observe(time.monotonic(), await look(Depth.LIGHT)).deadlock):
        await asyncio.sleep(0.2)
    evidence = await look(Depth.LIVE)
    return blame.place(verdict, blame.Stage("job", "in the job"), {}, evidence)


def main(store):
    ours, theirs = zip(*(socket.socketpair() for _ in range(RANKS)), strict=True)
    loaded = mp.get_context("spawn").SimpleQueue()
    job = mp.spawn(train, (theirs, store, loaded), RANKS, join=False, daemon=True)
    try:
        verdict = asyncio.run(asyncio.wait_for(until_deadlock(job.pids(), ours), 120))
    finally:
        for process in job.processes:
            process.kill()
    found = {name: getattr(verdict, name) for name in ("kind", "ranks", "summary", "details")}
    found["logs"] = [[each.op for each in seen.log.recent] for seen in verdict.evidence.values()]
    found["loaded"] = [loaded_packages(), *(loaded.get() for _ in range(RANKS))]
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
