"""On NCCL a collective returns at once, so a rank is stuck later, wherever it waits for its GPU."""

import time

import pytest
import torch
import torch.distributed as dist

from coordinator import GroupError, GroupSpec, Timeouts
from tests.support import run_caller


def skips_then(wait):
    def step(ctx, x):
        if ctx.rank != 1:
            dist.all_reduce(x)
            wait(x)

    return step


def skips_a_replay(ctx, x):
    with torch.cuda.graph(graph := ctx.state.setdefault("graph", torch.cuda.CUDAGraph())):
        dist.all_reduce(x)
    if ctx.rank != 1:
        graph.replay()
        x[0].item()


def never_sends(ctx, x):
    if ctx.rank == 0:
        dist.recv(x, 1)
        x[0].item()


def has_a_stuck_kernel(ctx, x):
    if ctx.rank == 1:
        torch.cuda._sleep(10**11)
    dist.all_reduce(x)
    x[0].item()


def returns_a_failed_kernels_result(ctx, x):
    return x[torch.tensor([5000], device=x.device)] if ctx.rank == 1 else None


def replays_while_a_peer_runs_it_eagerly(ctx, x):
    with torch.cuda.graph(graph := ctx.state.setdefault("graph", torch.cuda.CUDAGraph())):
        dist.all_reduce(x)
    dist.all_reduce(x) if ctx.rank == 1 else graph.replay()
    if ctx.rank != 1:
        torch.cuda._sleep(5 * 10**9)
    x[0].item()


def computes_after_a_batch_of_transfers(ctx, x):
    ring = [(dist.isend, x, (ctx.rank + 1) % 3), (dist.irecv, x.clone(), (ctx.rank - 1) % 3)]
    for work in dist.batch_isend_irecv([dist.P2POp(*op) for op in ring]):
        work.wait()
    end = time.monotonic() + 3 * (ctx.rank == 0)
    while time.monotonic() < end:
        pass


def run(start_group, step):
    spec = GroupSpec(3, share_gpus=True, timeouts=Timeouts(call=15, deadlock=1))
    with start_group.blocking(spec) as group:
        group.call(lambda ctx: step(ctx, torch.ones(1024, device=ctx.device)))
    return group.status().state


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        pytest.param(skips_then(lambda x: float(x[0])), "deadlock", id="skips_then_reads"),
        pytest.param(skips_then(lambda x: None), "deadlock", id="skips_then_closes"),
        (skips_a_replay, "deadlock"),
        (never_sends, "deadlock"),
        (has_a_stuck_kernel, "timeout"),
        (returns_a_failed_kernels_result, "exception"),
    ],
)
def test_the_rank_at_fault_is_named(start_group, step, kind):
    with pytest.raises(GroupError) as caught:
        run(start_group, step)
    assert (caught.value.kind, caught.value.ranks) == (kind, (1,)), caught.value


@pytest.mark.parametrize(
    "step", [replays_while_a_peer_runs_it_eagerly, computes_after_a_batch_of_transfers]
)
def test_a_healthy_program_is_left_alone(start_group, step):
    assert run(start_group, step) == "closed"


def test_a_caller_that_is_a_rank_outlives_its_peer_and_starts_again():
    out, _ = run_caller("""
        def step(ctx, die):
            import torch
            if die and ctx.rank:
                os.abort()
            return ctx.tp.all_reduce(torch.ones(1, device=ctx.device)).item()

        spec = coordinator.GroupSpec(2, driver_rank=0, share_gpus=True)
        for die in (True, False):
            try:
                with coordinator.start_blocking(spec) as group:
                    print(group.call(step, die))
            except coordinator.GroupError as error:
                print(error.kind, error.ranks)
    """)
    assert out == "exit (1,)\n[2.0, 2.0]\n"
