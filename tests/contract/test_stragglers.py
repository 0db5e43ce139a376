"""Who is always last, on real ranks."""

import asyncio
import contextlib
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import GroupSpec, start, start_blocking
from tests.contract.launchers import on
from tests.support import Events, wait_until


def train(ctx, steps, slow=(), team="world", path="gloo"):
    import torch
    import torch.distributed as dist

    for _ in range(steps):
        time.sleep(0.08 if ctx.rank in slow else 0.05)
        for name in filter(None, team.split("+")):
            if path == "gloo":
                dist.all_reduce(torch.zeros(8), group=getattr(ctx, name).group)
            else:
                getattr(ctx, name).all_reduce(torch.zeros(8))


def pipeline(ctx, steps):
    """The last stage has twice the work, and the first waits for it in every step."""
    import torch
    import torch.distributed as dist

    first, other = ctx.pp.rank == 0, ctx.pp.ranks[1 - ctx.pp.rank]
    for _ in range(steps):
        if not first:
            dist.recv(torch.zeros(1), other)
        time.sleep(0.02 if first else 0.04)
        dist.all_reduce(torch.zeros(8), group=ctx.tp.group)
        dist.send(torch.zeros(1), other)
        if first:
            dist.recv(torch.zeros(1), other)
        dist.all_reduce(torch.zeros(1), group=ctx.world.group)


@on("local", among=("local", "hosts"))
def test_80_ms_among_50_is_named_within_60_steps(launcher):
    with start_blocking(GroupSpec(4), launcher=launcher(4), on_event=(events := Events())) as group:
        group.call(train, 60, slow=[2])
        found, status = group.inspect(), group.status()
    assert found.stragglers == (2,)
    assert 0.15 < found.straggler_costs[2] < 0.5  # It is 30 ms in 80.
    assert list(status.stragglers) == [2]
    assert min(status.ranks, key=lambda each: each.waited).rank == 2
    (event,) = events.of("straggler")
    assert event.rank == 2
    assert event.message.startswith("rank 2 is a straggler: it costs the others")
    assert "rank 2 is a straggler" in str(found)


def test_it_is_seen_across_short_calls_and_cleared_once_it_keeps_up(local):
    with start_blocking(GroupSpec(2), launcher=local) as group:
        for slow, named in ([0], (0,)), ([], ()):
            for _ in range(300):
                group.call(train, 1, slow, path="ours")
                if tuple(group.status().stragglers) == named:
                    break
            assert group.inspect().stragglers == named


def test_a_rank_that_a_straggler_holds_up_in_another_team_is_not_named(local):
    with start_blocking(GroupSpec(tensor_parallel=2, data_parallel=2), launcher=local) as group:
        group.call(train, 60, slow=[3], team="tp+dp")
        assert group.inspect().stragglers == (3,)


def test_nor_is_one_whose_wait_for_it_is_on_another_thread(local):
    def step_by_step(ctx):
        import torch

        with ThreadPoolExecutor(1) as pool:
            for _ in range(60):
                if ctx.rank == 2:
                    pool.submit(train, ctx, 1, team="tp").result()
                else:
                    train(ctx, 1, slow=[3], team="tp")
                ctx.dp.all_reduce(torch.zeros(8))

    with start_blocking(GroupSpec(tensor_parallel=2, data_parallel=2), launcher=local) as group:
        group.call(step_by_step)
        assert 2 not in group.inspect().stragglers


@pytest.mark.long
def test_work_without_collectives_clears_it(local):
    with start_blocking(GroupSpec(2), launcher=local) as group:
        group.call(train, 60, slow=[0])
        assert list(group.status().stragglers) == [0]
        wait_until(lambda: group.call(train, 5, team="") and not group.status().stragglers)


def undeclared_pipeline(ctx, steps):
    """The first stage is the slower, so the second waits longest at the end of a step too."""
    import torch
    import torch.distributed as dist

    for _ in range(steps):
        time.sleep(0.01)
        dist.recv(torch.zeros(1), 0) if ctx.rank else dist.send(torch.zeros(1), 1)
        time.sleep(0.01 if ctx.rank else 0.05)
        dist.all_reduce(torch.zeros(1))


@pytest.mark.parametrize(
    ("spec", "job"),
    [
        (GroupSpec(tensor_parallel=2, pipeline_parallel=2), pipeline),
        (GroupSpec(2), undeclared_pipeline),
    ],
    ids=["declared", "undeclared"],
)
@pytest.mark.long
def test_a_pipelines_bubble_names_nobody(local, spec, job):
    with start_blocking(spec, launcher=local, on_event=(events := Events())) as group:
        group.call(job, 60)
        assert group.inspect().stragglers == ()
    assert events.of("straggler") == []


@pytest.mark.parametrize(("lanes", "runs"), [(1, 1), pytest.param(5, 2, marks=pytest.mark.long)])
def test_an_even_job_under_load_names_nobody(local, lanes, runs):
    async def lane():
        for run in range(runs):
            events = Events()
            async with start(GroupSpec(4), launcher=local, on_event=events) as group:
                await group.call(train, 60, path="gloo" if run % 2 else "ours")
                assert (await group.inspect()).stragglers == ()
            assert events.of("straggler") == []

    async def main():
        await asyncio.gather(*(lane() for _ in range(lanes)))

    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(busy.kill)
        asyncio.run(main())
