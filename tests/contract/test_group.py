"""A healthy group behaves the same on every launcher."""

import os

import pytest

import coordinator
from coordinator import CallError, GroupError, GroupSpec, Phase
from coordinator.model.spec import BUILT_IN_PHASES
from tests.contract.launchers import on
from tests.support import Events, world_sum


def make_worker():
    class Worker:  # Local, so it travels by value.
        def __init__(self, ctx):
            self.ctx = ctx

        def scale(self, value, by=1):
            return value * by + self.ctx.rank

        def count(self, upto):
            yield from range(upto)

        def reject(self):
            raise ValueError("no")

    return Worker


async def test_a_group_starts_answers_and_closes(launcher, launcher_kind):
    events = Events()
    spec = GroupSpec(2, env=lambda rank: {"WHO": f"r{rank}"})
    phase = Phase("load", lambda ctx: ctx.state.update(who=os.environ["WHO"]), before="worker")
    starting = coordinator.start(
        spec, worker=make_worker(), phases=[phase], launcher=launcher(2), on_event=events
    )
    async with starting as group:
        assert await group.call("scale", 5, by=2) == [10, 11]
        assert await group.call_each("scale", [(1,), (10,)]) == [1, 11]
        assert await group.call(lambda ctx: ctx.state["who"]) == ["r0", "r1"]
        assert await group.call(lambda ctx: os.environ["RANK"]) == ["0", "1"]
        assert [item async for item in group.stream("count", 2)] == [[0, 0], [1, 1]]
        with pytest.raises(CallError) as caught:
            await group.options(recover=(ValueError,)).call("reject")
        assert {rank: type(e) for rank, e in caught.value.errors.items()} == dict.fromkeys(
            (0, 1), ValueError
        )
        assert await group.call(world_sum) == [2, 2]
        path = "gloo" if launcher_kind == "hosts" else "shared_memory"  # One rank on each node.
        assert group.status().all_reduce == path
    order = [*BUILT_IN_PHASES[:-1], "load", "worker"]
    assert [event.phase for event in events.of("phase_finished")] == order
    assert [event.kind for event in events[-3:]] == ["ready", "draining", "closed"]
    assert group.status().state == "closed" and list(group.status().timings) == order


@on("local", "hosts")
@pytest.mark.parametrize("mode", ["default", "private"])
def test_ranks_are_laid_out_as_in_vllm(launcher, mode):
    def look(ctx):
        import torch
        import torch.distributed as dist

        sums = []
        for team in (ctx.tp, ctx.pp, ctx.dp):
            ours, theirs = (torch.tensor([ctx.rank]) for _ in range(2))
            dist.all_reduce(theirs, group=team.cpu_group)
            assert team.all_reduce(ours) is ours and ours == theirs
            sums.append((team.ranks, team.rank, ours.item()))
        return sums, dist.is_initialized()

    spec = GroupSpec(tensor_parallel=2, data_parallel=2, process_group=mode)
    with coordinator.start_blocking(spec, launcher=launcher(4)) as group:
        teams, has_default = group.options(reply_from=3).call(look)
    assert teams == [((2, 3), 1, 5), ((3,), 0, 3), ((1, 3), 1, 4)]
    assert has_default == (mode == "default")


@on("local", "hosts", "ray")
async def test_an_abort_ends_calls_in_flight(launcher):
    async with coordinator.start(GroupSpec(2), launcher=launcher(2)) as group:
        stuck = group.options(ranks=[0]).submit(world_sum)
        await group.abort("enough")
        await group.abort("again")
        with pytest.raises(GroupError, match="enough") as caught:
            stuck.result(30)
    assert (caught.value.kind, caught.value.ranks) == ("aborted", ())
