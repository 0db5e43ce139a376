"""The all-reduce as a user of `coordinator.start` meets it."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

from coordinator import GroupError, GroupSpec, Phase, Timeouts
from tests.allreduce import faults
from tests.allreduce.test_reducer import until_asleep


def broken(rank, fault):
    def run(ctx):
        if ctx.rank == rank:
            ctx.state["fault"] = fault()
            ctx.state["fault"].__enter__()

    return [Phase("break", run, before="custom_all_reduce")]


def sums(ctx):
    teams = (ctx.world, ctx.tp, ctx.pp, ctx.dp)
    return [team.all_reduce(torch.tensor([ctx.rank + 1.0])).item() for team in teams]


@pytest.mark.parametrize("process_group", ["default", "private"])
async def test_each_kind_of_group_sums_its_own_ranks_on_the_fast_path(start_group, process_group):
    spec = GroupSpec(
        tensor_parallel=2, pipeline_parallel=2, device="cpu", process_group=process_group
    )
    group = await start_group(spec)
    assert (group.status().all_reduce, group.status().all_reduce_reason) == ("shared_memory", None)
    assert await group.call(sums) == [[10, 3, 4, 1], [10, 3, 6, 2], [10, 7, 4, 3], [10, 7, 6, 4]]


@pytest.mark.ranks(2, device="cpu", custom_all_reduce="off")
def test_without_the_fast_path_views_and_sparse_tensors_are_still_summed(ctx):
    reduce = ctx.tp.all_reduce
    assert reduce(torch.tensor([1 + 1j]).conj().imag).tolist() == [-2]
    assert reduce(torch.tensor([1 + 1j]).conj()).tolist() == [2 - 2j]
    assert reduce(torch.ones(2, 2, requires_grad=True).t()).tolist() == [[2, 2], [2, 2]]
    assert reduce(torch.eye(2).to_sparse()).to_dense().tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize(
    ("rank", "fault", "why"),
    [
        (0, faults.no_room, "could not create shared memory"),
        (2, faults.other_pid_namespace, "could not open the shared memory"),
        (1, faults.crash_in_the_self_test, "failed the self-test: MemoryError"),
        (1, faults.deep_in_the_buffer, "failed the self-test: element 131071 of 131072"),
        (2, faults.only_sometimes, "failed the self-test"),
    ],
)
async def test_all_fall_back_together_and_the_status_says_why(start_group, rank, fault, why):
    group = await start_group(GroupSpec(3, device="cpu"), phases=broken(rank, fault))
    assert group.status().all_reduce == "gloo"
    assert group.status().all_reduce_reason.startswith(f"rank {rank} {why}")
    assert [totals[1] for totals in await group.call(sums)] == [6, 6, 6]


async def test_require_fails_the_start_and_names_the_rank(start_group):
    spec = GroupSpec(3, device="cpu", custom_all_reduce="require")
    with pytest.raises(GroupError, match="rank 1 failed the self-test") as caught:
        await start_group(spec, phases=broken(1, faults.only_sometimes))
    error = caught.value
    assert (error.kind, error.phase, error.ranks) == ("exception", "custom_all_reduce", (1,))


async def test_a_rank_with_another_dtype_of_the_same_width_is_a_mismatch(start_group):
    def reduce(ctx):
        ctx.tp.all_reduce(torch.ones(8, dtype=torch.int32 if ctx.rank == 1 else torch.float32))

    group = await start_group(GroupSpec(3, device="cpu"))
    with pytest.raises(GroupError, match="rank 1 passed 8 elements of int32") as caught:
        await group.call(reduce)
    assert (caught.value.kind, caught.value.ranks) == ("mismatch", (1,))


async def test_a_rank_that_skips_the_all_reduce_is_a_deadlock(start_group):
    group = await start_group(GroupSpec(3, device="cpu"))
    with pytest.raises(GroupError) as caught:
        await group.call(lambda ctx: ctx.rank == 2 or ctx.tp.all_reduce(torch.ones(8)))
    assert (caught.value.kind, caught.value.ranks) == ("deadlock", (2,))


async def test_a_rank_that_goes_on_after_an_interrupted_all_reduce_is_the_culprit(start_group):
    def reduce(ctx):
        if ctx.rank == 1:
            signal.signal(signal.SIGUSR1, signal.default_int_handler)
            threading.Thread(target=interrupt).start()
            with contextlib.suppress(KeyboardInterrupt):
                ctx.tp.all_reduce(torch.ones(1))
            ctx.tp.all_reduce(torch.ones(1))

    def interrupt():
        until_asleep()
        os.kill(os.getpid(), signal.SIGUSR1)

    group = await start_group(GroupSpec(2, device="cpu", timeouts=Timeouts(deadlock=math.inf)))
    with pytest.raises(GroupError, match="cut short by KeyboardInterrupt") as caught:
        await group.options(recover=Exception).call(reduce)
    assert (caught.value.kind, caught.value.ranks) == ("exception", (1,))


@pytest.mark.ranks(2, device="cpu")
def test_a_forked_child_cant_take_its_parents_turn(ctx):
    ctx.tp.all_reduce(torch.ones(1))
    if (pid := os.fork()) == 0:
        try:
            ctx.tp.all_reduce(torch.ones(1))
        except RuntimeError as error:
            os._exit(7 if "forked child" in str(error) else 1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    assert ctx.tp.all_reduce(torch.ones(1)).item() == 2


@pytest.mark.long
def test_a_compiled_function_may_all_reduce(start_group, compiling):
    def program(ctx):
        @torch.compile(backend="eager")
        def layer(tensor):
            return ctx.tp.all_reduce(tensor * 2) + 1

        sizes = enumerate((3, 3, 5, 400_000, 3))
        return [layer(torch.full((size,), float(value))).unique().item() for value, size in sizes]

    group = start_group.blocking(GroupSpec(2, device="cpu"), launcher=compiling)
    assert group.call(program) == [[1, 5, 9, 13, 17]] * 2


IN_A_CONTAINER = """
import os, coordinator

def reduce(ctx):
    import torch
    return bool(ctx.tp.all_reduce(torch.ones(72 << 18)).eq(2).all())

assert os.statvfs("/dev/shm").f_bavail == 0
spec = coordinator.GroupSpec(2, device="cpu", custom_all_reduce="require")
with coordinator.start_blocking(spec) as group:
    print(group.call(reduce), os.listdir("/dev/shm"))
"""


def test_a_full_64_mb_dev_shm_is_no_obstacle_to_a_larger_tensor():
    shrink = "mount -t tmpfs -o size=64m tmpfs /dev/shm && fallocate -l 64MiB /dev/shm/full"
    isolated = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*isolated, shrink], capture_output=True, timeout=30).returncode:
        pytest.skip("needs a mount namespace")
    command = [*isolated, f'{shrink} && exec "$0" -c "$1"', sys.executable, IN_A_CONTAINER]
    assert subprocess.check_output(command, text=True, timeout=120) == "[True, True] ['full']\n"
