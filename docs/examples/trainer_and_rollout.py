"""A trainer group and a rollout group that exchange weights and episodes.

    python trainer_and_rollout.py

The two share no communicator, so the rollout's death can't leave the trainer in a collective. All
goes through this program, and each request names the weights it needs: a group that lacks them, as
one that has just taken over does, says so and gets them. Kill a rollout rank while it runs.
"""

import argparse
import asyncio
import math

import coordinator

ARMS, BEST, EPISODES, SYNC_EVERY = 8, 5, 64, 4


class StaleWeights(Exception):
    pass


class Trainer:
    """Learns which arm of a bandit pays, by policy gradient. Each rank takes half the episodes."""

    def __init__(self, ctx):
        import torch

        self.ctx, self.logits = ctx, torch.zeros(ARMS, requires_grad=True)

    def weights(self):
        return {"logits": self.logits.detach()}

    def learn(self, episodes):
        import torch

        arms, rewards = map(torch.tensor, episodes[self.ctx.dp.rank])
        loss = -(self.logits.log_softmax(0)[arms] * (rewards - rewards.mean())).mean()
        (gradient,) = torch.autograd.grad(loss, self.logits)
        self.logits.data -= 2 * self.ctx.dp.all_reduce(gradient)


class Rollout:
    def __init__(self, ctx):
        self.ctx, self.version = ctx, None

    def play(self, version, seed, weights=None):
        """The same request gives the same episodes, so it is safe to repeat."""
        import torch

        if weights is not None:
            self.version, self.logits = version, weights["logits"]
        if self.version != version:
            raise StaleWeights
        chance = torch.Generator().manual_seed(seed * self.ctx.world_size + self.ctx.rank)
        arms = self.logits.softmax(0).multinomial(EPISODES, replacement=True, generator=chance)
        return arms.tolist(), (arms == BEST).float().tolist()


async def play(rollout, version, seed, weights):
    calls = rollout.options(retries=3, recover=StaleWeights)
    try:
        return await calls.call("play", version, seed)
    except coordinator.CallError as error:
        if not error.errors:  # No group was ready in time.
            raise
    # The weights travel with the request, so whichever group gets it has them.
    return await calls.call("play", version, seed, weights)


async def main(steps):
    spec = coordinator.GroupSpec(data_parallel=2, device="cpu")
    async with (
        coordinator.Supervisor(spec, worker=Rollout, standby=1, max_restarts=math.inf) as rollout,
        coordinator.start(spec, worker=Trainer) as trainer,
    ):
        for step in range(steps):
            if step % SYNC_EVERY == 0:
                version, weights = step, await trainer.options(reply_from=0).call("weights")
            episodes = await play(rollout, version, step, weights)
            await trainer.call("learn", episodes)
            reward = sum(sum(rewards) for _, rewards in episodes) / (2 * EPISODES)
            pids = [rank.pid for rank in rollout.status().ranks]
            print(f"step {step}: reward {reward:.3f}; rollout pids {pids}", flush=True)
    print(f"the rollout was restarted {rollout.restarts} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a policy with a rollout group beside it.")
    parser.add_argument("--steps", type=int, default=1000)
    asyncio.run(main(parser.parse_args().steps))
