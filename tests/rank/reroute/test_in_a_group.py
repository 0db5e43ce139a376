"""Failures, status and exits with `custom_all_reduce="always"`."""

import atexit
import contextlib
import gc
import os
import re
import subprocess
import sys
import textwrap
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from coordinator import GroupError, GroupSpec, Timeouts
from tests.allreduce import faults
from tests.service.harness import coordinator
from tests.support import PATIENCE, Events, wait_until, world_sum


def always(size=3, **spec):
    return GroupSpec(size, custom_all_reduce="always", timeouts=Timeouts(deadlock=0.3), **spec)


def blocking(tensor, group=None):
    dist.all_reduce(tensor, group=group)


def with_a_handle(tensor, group=None):
    dist.all_reduce(tensor, group=group, async_op=True).wait()


def with_a_future(tensor, group=None):
    dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()


def as_a_function(tensor, group=None):
    functional.all_reduce(tensor, "sum", group or dist.group.WORLD).wait()


def as_one_of_several(tensor, group=None):
    """As compiled code waits for coalesced collectives."""
    summed = torch.ops._c10d_functional.all_reduce_coalesced(
        [tensor, tensor], "sum", (group or dist.group.WORLD).group_name
    )
    if hasattr(torch.ops._c10d_functional, "wait_tensors"):  # From torch 2.15.
        torch.ops._c10d_functional.wait_tensors([torch.ones(1), *summed])
    else:
        torch.ops._c10d_functional.wait_tensor(summed[1])


WAYS = [blocking, with_a_handle, with_a_future, as_a_function, as_one_of_several]


@pytest.mark.parametrize(
    "spec", [{}, {"record": False}, {"process_group": "private", "driver_rank": 0}], ids=str
)
def test_the_status_has_the_share_that_took_the_fast_path(start_group, spec):
    def program(ctx):
        for op in (dist.ReduceOp.SUM,) * 3 + (dist.ReduceOp.MAX,):
            dist.all_reduce(torch.ones(1), op, ctx.world.group)

    group = start_group.blocking(always(2, **spec))
    assert (group.status().all_reduce, group.status().all_reduce_share) == ("shared_memory", None)
    group.call(program)
    wait_until(lambda: group.status().all_reduce_share == 0.75)
    assert "75.0% of torch's all-reduces took the fast path" in str(group.inspect())


@pytest.mark.parametrize(
    ("launcher_kind", "reduce"),
    [
        ("local", blocking),
        ("hosts", blocking),
        ("compiling", as_a_function),
        pytest.param("hosts", as_a_function, marks=pytest.mark.long),
    ],
)
def test_a_rank_that_skips_it_is_named(start_group, launcher, reduce):
    group = start_group.blocking(always(), launcher=launcher(3))
    with pytest.raises(GroupError, match="all_reduce") as caught:
        group.call(lambda ctx: ctx.rank == 2 or reduce(torch.ones(8)))
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (2,))


@pytest.mark.parametrize(
    ("odd", "kind"),
    [
        (lambda: dist.all_reduce(torch.ones(9)), "mismatch"),
        (lambda: dist.all_reduce(torch.ones(8), dist.ReduceOp.MAX), "mismatch"),
        (lambda: dist.all_reduce(torch.ones(8, dtype=torch.bool)), "mismatch"),
        (lambda: dist.broadcast(torch.ones(8), 0), "deadlock"),
    ],
    ids=["size", "reduction", "dtype", "operation"],
)
def test_a_rank_that_differs_is_named(start_group, odd, kind):
    with pytest.raises(GroupError) as caught:
        start_group.blocking(always()).call(
            lambda ctx: odd() if ctx.rank == 1 else blocking(torch.ones(8))
        )
    assert (caught.value.kind, caught.value.ranks) == (kind, (1,))


def test_a_rank_whose_own_sum_failed_is_named_although_it_caught_the_error(start_group):
    def program(ctx):
        tensor = torch.ones(1).expand(2) if ctx.rank == 1 else torch.ones(2)  # It can't be written.
        with contextlib.suppress(RuntimeError):
            blocking(tensor)
        blocking(torch.ones(2))

    with pytest.raises(GroupError, match="rank 1's earlier all-reduce was cut short") as caught:
        start_group.blocking(always()).call(program)
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))


def test_even_without_a_log_nobody_waits_for_a_script_that_has_exited(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(1)) if dist.get_rank() == 0 else os._exit(0)\n"
    )
    done = coordinator("run", "-n", "2", "--no-record", "--all-reduce", "always", str(script))
    assert (done.returncode, "rank 1 exited with status 0" in done.stderr) == (1, True), done.stderr


def test_a_groups_timeout_can_be_caught_however_the_caller_waits(start_group, compiling):
    def program(ctx):
        from coordinator.wire.error_origin import lost_peer

        for reduce in WAYS:
            group = dist.new_group()
            group.set_timeout(timedelta(milliseconds=50))
            if ctx.rank == 0:
                with pytest.raises(RuntimeError, match=r"Timed out after 0\.05 s") as caught:
                    reduce(torch.ones(1), group)
                assert lost_peer(caught.value)
            dist.barrier()
        return world_sum(ctx)

    assert start_group.blocking(always(2), launcher=compiling).call(program) == [2, 2]


def test_a_forked_childs_exit_leaves_its_parents_sums_alone(start_group):
    def program(ctx):
        with_a_handle(torch.ones(1))
        if ctx.rank == 0:
            if (pid := os.fork()) == 0:
                atexit._run_exitfuncs()
                os._exit(0)
            os.waitpid(pid, 0)
        dist.barrier()
        return [world_sum(ctx, value) for value in (1, 2, 3)]

    assert start_group.blocking(always(2)).call(program) == [[2, 4, 6]] * 2


def test_if_one_rank_cant_set_it_up_all_stay_with_gloo(start_group):
    def program(ctx):
        with faults.other_pid_namespace() if ctx.rank == 1 else contextlib.nullcontext():
            group = dist.new_group(group_desc="experts")
        dist.all_reduce(total := torch.ones(1), group=group)
        return total.item()

    group = start_group.blocking(always(2), on_event=(events := Events()))
    assert group.call(program) == [2, 2]
    wait_until(lambda: group.status().all_reduce_share == 0)
    [notice] = events.of("notice")
    assert "on experts stays with gloo: rank 1 could not open the shared memory" in notice.message


def test_a_group_with_a_process_from_outside_stays_with_gloo(start_group, tmp_path):
    address = f"file://{tmp_path}/store"
    source = f"""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", {address!r}, rank=RANK, world_size=3)
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == 3
        dist.barrier()
    """

    def program(ctx):
        exec(textwrap.dedent(source), {"RANK": ctx.rank})

    group = start_group.blocking(always(2, process_group="none"))
    outside = [sys.executable, "-c", "RANK = 2" + textwrap.dedent(source)]
    with subprocess.Popen(outside, env={"GLOO_SOCKET_IFNAME": "lo"}) as outsider:
        try:
            group.call(program)
            assert outsider.wait(PATIENCE) == 0
        finally:
            outsider.kill()
    wait_until(lambda: group.status().all_reduce_share == 0)


def test_the_callers_own_rank_is_freed_and_its_process_left_as_it_was(start_group):
    def program(ctx):
        if ctx.rank == 1:
            ctx.store.wait(["issued"])
            raise ValueError("no")
        work = dist.all_reduce(torch.ones(1), async_op=True)
        ctx.store.set("issued", "")
        work.wait()

    def state():
        with open("/proc/self/maps") as maps:
            arenas = {line for line in maps if re.search("memfd:coordinator-[0-9a-f]{24}", line)}
        return dist.Work.wait, dist.ProcessGroup.allreduce, arenas

    gc.collect()
    before = state()
    with pytest.raises(GroupError) as caught:
        start_group.blocking(always(2, driver_rank=0)).call(program)
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))
    wait_until(lambda: state() == before)
    assert start_group.blocking(always(2, driver_rank=0)).call(world_sum) == [2, 2]
