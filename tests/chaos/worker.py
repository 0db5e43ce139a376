"""What the ranks of a chaos run do."""

import subprocess
import threading

import torch

HOPS = 4


class Worker:
    """Appends a byte to the file `work` for each piece of work that must not be lost."""

    def __init__(self, ctx, daemon):
        self.ctx = ctx
        if daemon and ctx.rank == 0:
            self.daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)

    def reduce(self):
        work = self.ctx.world.group.allreduce([torch.ones(8)])
        self.ctx.tp.all_reduce(torch.ones(1024))
        work.wait()
        return self.ctx.world.all_reduce(torch.ones(4))[0].item()

    def tokens(self):
        for _ in range(3):
            yield self.reduce()

    def scatter(self):
        self.relay(HOPS)
        hold = self.ctx.peers.hold()
        threading.Timer(0.005, lambda: (self.note(), hold.release())).start()

    def relay(self, hops):
        following = (self.ctx.rank + 1) % self.ctx.world_size
        if not hops:
            self.note()
        elif hops % 2:
            self.ctx.peers.call(following, "relay", hops - 1).result()
        else:
            self.ctx.peers.send(following, "relay", hops - 1)

    def note(self):
        with open("work", "ab") as file:
            file.write(b".")

    def close(self):
        self.relay(2)
