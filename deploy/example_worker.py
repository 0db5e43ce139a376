"""A stand-in for a model, so that the files in this folder work as they are."""

import torch


class Shard:
    def __init__(self, ctx, scale=1.0):
        self.ctx = ctx
        self.scale = scale

    def total(self, numbers):
        """Each rank adds up its share, and an all-reduce adds up the ranks."""
        everything = torch.tensor(numbers, dtype=torch.float32, device=self.ctx.device)
        share = everything[self.ctx.tp.rank :: self.ctx.tp.size].sum().reshape(1)
        return self.ctx.tp.all_reduce(share).item() * self.scale

    def running_totals(self, numbers):
        for count in range(len(numbers)):
            yield self.total(numbers[: count + 1])
