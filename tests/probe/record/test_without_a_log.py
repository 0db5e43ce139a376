"""Recording that is turned off, can't be installed, or is taken out again."""

import sys
import time

import pytest
import torch
import torch.distributed as dist

from coordinator import GroupError, GroupSpec, SpecError, Timeouts
from tests.probe.record.support import ones, own_log
from tests.support import run_caller, world_sum

OFF = GroupSpec(3, record=False, timeouts=Timeouts(deadlock=0.1))


def hooks(ctx=None):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")
    wrapped = (dist.Work.wait, dist.Store.wait, dist.ProcessGroup.allreduce)
    return [has_kernel, *(hasattr(function, "__wrapped__") for function in wrapped)]


def test_switched_off_it_leaves_torch_untouched_and_a_hang_blames_nobody(start_group):
    def skips(ctx):
        with ctx.collective("fused"):
            time.sleep(600) if ctx.rank == 1 else dist.barrier()

    group = start_group.blocking(OFF)
    assert group.call(lambda ctx: (hooks(), own_log(), world_sum(ctx)))[0] == ([False] * 4, None, 3)
    with pytest.raises(GroupError, match="Operations are not recorded") as caught:
        group.options(timeout=1).call(skips)
    assert (caught.value.kind, caught.value.ranks) == ("timeout", ())


def test_switched_off_nothing_proves_that_a_failed_call_left_nothing_half_done(start_group):
    def program(ctx):
        if ctx.rank:
            ctx.state["work"] = dist.all_reduce(ones(), async_op=True)
        raise ValueError("a bad request")

    with pytest.raises(GroupError, match="a bad request"):
        start_group.blocking(OFF).options(recover=(ValueError,)).call(program)


def test_the_template_loads_the_recorder_so_that_no_rank_has_to(start_group):
    def is_loaded(ctx):
        return "coordinator.probe.record.recorder" in sys.modules

    assert start_group.blocking(OFF).call(is_loaded) == [True] * 3


def test_a_stall_limit_needs_the_log():
    with pytest.raises(SpecError, match="stall"):
        GroupSpec(2, record=False, timeouts=Timeouts(stall=5))


def test_a_rank_other_than_the_first_says_that_its_hooks_do_not_fit():
    out, _ = run_caller("""
        import torch
        library = torch.library.Library("c10d", "IMPL")
        library.impl("alltoall_", lambda *args: None, "BackendSelect")
        say = lambda event: event.kind == "notice" and print(event.rank, event.message)
        with coordinator.start_blocking(coordinator.GroupSpec(2, driver_rank=1), on_event=say):
            pass
    """)
    assert out.startswith("1 operations can't be recorded")
    assert "another tool has a kernel for c10d::alltoall_" in out
    assert "a timeout that names no culprit" in out


@pytest.mark.long
def test_a_hosted_rank_takes_its_hooks_out_and_a_second_group_is_recorded_again():
    out, _ = run_caller("""
        from tests.probe.record.test_without_a_log import hooks, own_log
        for _ in range(2):
            with coordinator.start_blocking(coordinator.GroupSpec(2, driver_rank=0)) as group:
                print(group.call(world_sum), set(hooks()), own_log().recent[-1].op)
            print(set(hooks()), own_log())
    """)
    assert out.splitlines() == ["[2, 2] {True} all_reduce", "{False} None"] * 2
