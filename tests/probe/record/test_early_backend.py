"""Verdicts on a backend whose operations return before they have run, as NCCL's do."""

import time
from concurrent.futures import Future

import pytest
import torch.distributed as dist

from coordinator import GroupError, GroupSpec, Timeouts
from tests.probe.record.support import early_groups, ones, synchronize
from tests.support import hang

SPEC = GroupSpec(3, timeouts=Timeouts(deadlock=0.3, call=60))


def skips(ctx, one, other):
    if ctx.rank != 1:
        dist.all_reduce(ones(), group=one)


def enters_another(ctx, one, other):
    dist.broadcast(ones(), 0, group=one) if ctx.rank == 1 else dist.all_reduce(ones(), group=one)


def swaps_two_groups(ctx, one, other):
    """Every rank has issued both, so only the order shows it."""
    for group in (other, one) if ctx.rank == 1 else (one, other):
        dist.all_reduce(ones(), group=group)


def never_sends(ctx, one, other):
    if ctx.rank == 0:
        dist.recv(ones(), 1, group=one)


def run(ctx, program):
    program(ctx, *early_groups(2))
    synchronize()


@pytest.mark.parametrize("program", [skips, enters_another, swaps_two_groups, never_sends])
def test_a_deadlock_is_judged_by_the_order_issued(start_group, program):
    with pytest.raises(GroupError) as caught:
        start_group.blocking(SPEC).call(run, program)
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (1,)), caught.value


def test_ranks_that_are_far_ahead_of_a_slow_one_are_left_alone(start_group):
    def program(ctx, one, other):
        time.sleep(2 * (ctx.rank == 1))
        for _ in range(300):
            dist.all_reduce(ones(), group=one)
            dist.broadcast(ones(), 2, group=other)

    assert start_group.blocking(SPEC).call(run, program) == [None] * 3


@pytest.mark.parametrize("defers", [False, True], ids=["synchronizes", "returns a future"])
def test_a_skipped_kernel_of_an_engines_is_judged_on_a_device_whatever_its_name(
    start_group, defers
):
    def on_a_device(ctx):
        import torch

        from coordinator.probe.engines import blocks

        ctx.device, blocks.stream_of = torch.device("meta"), lambda device: 7

    def step(ctx):
        if ctx.rank != 1:
            with ctx.collective("fused_kernel"):
                pass
            return Future() if defers else hang()

    group = start_group.blocking(GroupSpec(3, process_group="none", timeouts=SPEC.timeouts))
    group.call(on_a_device)
    with pytest.raises(GroupError) as caught:
        group.call(step)
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (1,)), caught.value
