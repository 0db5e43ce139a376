"""With `custom_all_reduce="always"`, torch's all-reduce means what it means on gloo."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import coordinator
from coordinator import GroupSpec
from coordinator.rank.reroute import queue

SIZE = 3


def count_fast_sums(ctx):
    """Counts those of this rank in `ctx.state`."""
    real, ctx.state["fast"] = queue._add, []

    def add(reducer, tensors):
        ctx.state["fast"].append(None)
        real(reducer, tensors)

    queue._add = add


@pytest.fixture(scope="module", params=["local", "compiling", "hosts"])
def launcher_kind(request):
    """On `compiling`, ranks have no log, and torch's compiler is imported before our hooks."""
    return request.param


@pytest.fixture(scope="module")
def run(request, launcher_kind):
    """Runs a function on every rank. Gives its results, and how many of its sums were fast."""
    launcher = request.getfixturevalue(launcher_kind)
    spec = GroupSpec(SIZE, custom_all_reduce="always", record=launcher_kind != "compiling")
    with coordinator.start_blocking(spec, launcher=launcher) as group:
        group.call(count_fast_sums)

        def run(program):
            def counted(ctx):
                ctx.state["fast"].clear()
                result = program(ctx)
                dist.barrier()
                return result, len(ctx.state["fast"])

            results, counts = zip(*group.call(counted), strict=True)
            return list(results), max(counts)

        yield run


def own(ctx, *shape):
    return torch.full(shape or (1,), ctx.rank + 1.0)


def test_ranks_choose_alike_however_their_tensors_and_calls_differ(run):
    class Tagged(torch.Tensor):
        pass

    def program(ctx):
        with torch.inference_mode():
            inference = own(ctx, 4, 2)
        kinds = [
            own(ctx, 4, 2),
            own(ctx, 4, 4)[:, ::2],
            torch.nn.Parameter(own(ctx, 4, 2)),
            own(ctx, 4, 2).as_subclass(Tagged),
            inference,
        ]
        for turn in range(len(kinds)):
            tensor = kinds[(turn + ctx.rank) % len(kinds)]
            if work := dist.all_reduce(tensor, async_op=(turn + ctx.rank) % 2 == 1):
                work.wait()
        return all(each.eq(6).all() for each in kinds)

    assert run(program) == ([True] * SIZE, 5)


def test_every_rank_gets_the_same_bits_and_they_are_close_to_the_exact_sum(run):
    def noise(rank):
        return torch.randn(700_001, generator=torch.Generator().manual_seed(rank))

    def program(ctx):
        dist.all_reduce(total := noise(ctx.rank))
        return total

    results, fast = run(program)
    assert fast == 1
    assert all(torch.equal(each, results[0]) for each in results)
    torch.testing.assert_close(results[0], sum(noise(r).double() for r in range(SIZE)).float())


def test_what_does_not_qualify_goes_to_the_backend(run):
    def program(ctx):
        dist.all_reduce(largest := own(ctx), dist.ReduceOp.MAX)
        dist.all_reduce(product := own(ctx), dist.ReduceOp.PRODUCT)
        dist.all_reduce(flags := torch.tensor([ctx.rank == 1, False]))
        dist.all_reduce(sparse := torch.eye(2).to_sparse())
        return largest.item(), product.item(), flags.tolist(), sparse.to_dense().trace().item()

    assert run(program) == ([(3, 6, [True, False], 6)] * SIZE, 0)


def test_an_asynchronous_one_neither_blocks_nor_needs_a_wait_to_go_on(run):
    def program(ctx):
        tensors, note = [own(ctx, size) for size in (1, 400_000, 3)], torch.ones(1)
        if ctx.rank == 0:
            works = [dist.all_reduce(each, async_op=True) for each in tensors]
            assert not any(work.is_completed() for work in works)
            with pytest.raises(RuntimeError, match="timed out"):
                works[0].wait(timedelta(milliseconds=10))
            dist.send(note, 1)
            dist.recv(note, 1)
            assert all(work.wait(timedelta(seconds=60)) and work.is_completed() for work in works)
            assert works[0].get_future().wait()[0].item() == 6
        else:
            ctx.rank == 1 and dist.recv(note, 0)
            for each in tensors:
                dist.all_reduce(each)
            ctx.rank == 1 and dist.send(note, 0)
        return all(each.eq(6).all() for each in tensors)

    assert run(program) == ([True] * SIZE, 3)


def test_the_handle_of_a_blocking_one_has_its_own_tensors(run):
    def program(ctx):
        options = dist.AllreduceOptions()
        options.asyncOp = False
        works = [ctx.world.group.allreduce([own(ctx) * scale], options) for scale in (1, 10)]
        return [[each.item() for each in work.get_future().wait()] for work in works]

    assert run(program) == ([[[6], [60]]] * SIZE, 2)


def test_they_keep_their_order_and_a_barrier_ends_after_them(run):
    def program(ctx):
        tensor, others = own(ctx, 600_000), [own(ctx) for _ in range(4)]
        for other in others:
            dist.all_reduce(tensor, async_op=True)
            dist.broadcast(other, 2)
        dist.all_reduce(tensor)
        after_a_blocking_one = tensor.unique().tolist()
        for _ in range(4):
            dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        return after_a_blocking_one, tensor.unique().tolist(), sum(others).item()

    assert run(program) == ([([6 * 3**4], [6 * 3**8], 12)] * SIZE, 9)


def test_groups_that_the_user_makes_qualify_and_are_independent(run):
    def program(ctx):
        first, second, pair = dist.new_group(), dist.new_group(), dist.new_group([0, 1])
        tensors = {first: own(ctx), second: own(ctx) * 10}
        order = [first, second] if ctx.rank else [second, first]
        works = [dist.all_reduce(tensors[each], group=each, async_op=True) for each in order]
        ctx.world.all_reduce(mixed := own(ctx))
        for work in works:
            work.wait()
        paired = own(ctx)
        if ctx.rank < 2:
            dist.all_reduce(paired, group=pair)
        for each in (first, second, pair):
            dist.destroy_process_group(each)
        return [each.item() for each in (*tensors.values(), mixed, paired)]

    assert run(program) == ([[6, 60, 6, 3]] * SIZE, 3)


def test_destroying_a_group_lets_its_last_sum_end_and_frees_all_it_held(run):
    def held():
        with open("/proc/self/maps") as maps:
            segments = sum("memfd:coordinator-" in line for line in maps)
        return segments, len(os.listdir("/proc/self/fd"))

    def program(ctx):
        from tests.support import wait_until

        before = held()
        group, tensor = dist.new_group(), own(ctx, 600_000)
        dist.all_reduce(tensor, group=group, async_op=ctx.rank == 0)
        dist.destroy_process_group(group)
        del group
        wait_until(lambda: all(now <= was for now, was in zip(held(), before, strict=True)))
        return tensor.unique().tolist()

    assert run(program) == ([[6]] * SIZE, 1)


def test_functional_collectives_and_dtensor_take_it(run):
    def program(ctx):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Partial

        world, mesh = dist.group.WORLD, init_device_mesh("cpu", (SIZE,))
        plain = functional.all_reduce(own(ctx), "sum", world) + 0
        several = functional.all_reduce_coalesced([own(ctx, 2, 2), own(ctx)], "sum", world)
        whole = DTensor.from_local(own(ctx), mesh, [Partial()]).full_tensor()
        return [(each + 0).sum().item() for each in (plain, *several, whole)]

    assert run(program) == ([[6, 24, 6, 6]] * SIZE, 3)


def test_autograd_does_not_see_the_sum(run):
    def program(ctx):
        leaf = own(ctx).requires_grad_()
        saved = leaf * 1
        loss = (saved * saved).sum()
        dist.all_reduce(saved.detach())
        loss.backward()
        return leaf.grad.item()

    assert run(program) == ([12] * SIZE, 1)


@pytest.mark.parametrize("hooked", [False, True])
def test_ddp_takes_it_even_with_a_hook_that_waits_in_a_callback(run, hooked):
    def twice(_, bucket):
        def again(future):
            return dist.all_reduce(future.value()[0] / 9, async_op=True).get_future().wait()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    def program(ctx):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        if hooked:
            model.register_comm_hook(None, twice)
        model(own(ctx, 1, 2)).sum().backward()
        return model.module.weight.grad.round(decimals=4).tolist()

    assert run(program) == ([[[2, 2]]] * SIZE, 1 + hooked)
