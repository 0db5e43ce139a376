"""Messages between ranks, on every launcher."""

import pytest
import torch

import coordinator
from coordinator import GroupError, GroupSpec
from tests.contract.launchers import on


class Station:
    def __init__(self, ctx):
        self.ctx = ctx
        self.hops = []

    def double(self, tensor):
        return tensor * 2

    async def relay(self, tensor):
        return await self.ctx.peers.call(1 - self.ctx.rank, "double", tensor)

    def ask(self):
        tensor = torch.full((1 << 16,), self.ctx.rank + 1.0)
        return self.ctx.peers.call(1 - self.ctx.rank, "relay", tensor).result().mean().item()

    def hop(self, left, folder):
        self.hops.append(left)
        if left:
            self.ctx.peers.send(1 - self.ctx.rank, "hop", left - 1, folder)
        elif folder:
            (folder / "end").write_text(str(len(self.hops)))

    def reject(self):
        raise LookupError("no such parcel")


async def test_messages_are_answered_drained_and_outlast_the_close(launcher, tmp_path):
    async with coordinator.start(GroupSpec(2), worker=Station, launcher=launcher(2)) as group:
        assert await group.call("ask") == [2.0, 4.0]
        await group.options(ranks=[0]).call("hop", 199, None)
        await group.drain()
        assert await group.call(lambda ctx: len(ctx.worker.hops)) == [100, 100]
        await group.options(ranks=[0]).call("hop", 199, tmp_path)
    assert (tmp_path / "end").read_text() == "200"


@on("local")
async def test_a_handler_that_raises_fails_the_group_with_its_own_exception(launcher):
    with pytest.raises(GroupError) as caught:
        async with coordinator.start(GroupSpec(2), worker=Station, launcher=launcher(2)) as group:
            await group.options(ranks=[0]).call(lambda ctx: ctx.peers.send(1, "reject"))
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))
    assert isinstance(caught.value.__cause__, LookupError)
