"""Each way to communicate leaves its entries in a real rank's log."""

import contextlib
import copy
import functools
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import coordinator
from coordinator import CallError, GroupSpec
from coordinator.diagnosis.operations import Completion
from tests.probe.record.support import ones, own_log, recorded

# Older torch has only the second names, and newer torch warns of them.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@pytest.fixture(scope="module")
def group(local):
    with coordinator.start_blocking(GroupSpec(2), launcher=local) as group:
        yield group


def pair():
    return [ones(), ones()]


def batch(ctx):
    transfers = [dist.P2POp(op, ones(), 1 - ctx.rank) for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()


def functional(ctx):
    from torch.distributed import _functional_collectives as funcol

    return funcol.all_reduce(ones(), "sum", dist.group.WORLD) + 1


def engine(ctx):
    with ctx.collective("moe_dispatch"):
        pass


CALLS = {
    "all_reduce": lambda ctx: dist.all_reduce(ones()),
    "all_reduce, later": lambda ctx: dist.all_reduce(ones(), async_op=True).wait(),
    "all_reduce, future": lambda ctx: dist.all_reduce(ones(), async_op=True).get_future().wait(),
    "all_reduce, method": lambda ctx: dist.group.WORLD.allreduce([ones()]).wait(),
    "all_reduce, ours": lambda ctx: ctx.tp.all_reduce(ones()),
    "all_reduce, functional": functional,
    "broadcast": lambda ctx: dist.broadcast(ones(), 1),
    "broadcast broadcast": lambda ctx: dist.broadcast_object_list(["text"], 0),
    "reduce": lambda ctx: dist.reduce(ones(), 1),
    "all_gather": lambda ctx: dist.all_gather(pair(), ones()),
    "all_gather_into_tensor": lambda ctx: all_gather_single(torch.ones(8), ones()),
    "reduce_scatter_tensor": lambda ctx: reduce_scatter_single(ones(), torch.ones(8)),
    "gather": lambda ctx: dist.gather(ones(), None if ctx.rank else pair(), 0),
    "scatter": lambda ctx: dist.scatter(ones(), None if ctx.rank else pair(), 0),
    "all_to_all_single": lambda ctx: dist.all_to_all_single(ones(), ones()),
    "barrier": lambda ctx: dist.barrier(),
    "monitored_barrier": lambda ctx: dist.monitored_barrier(),
    "new_group": lambda ctx: dist.new_group(),
    "send": lambda ctx: dist.recv(ones(), 0, tag=5) if ctx.rank else dist.send(ones(), 1, tag=5),
    "recv": lambda ctx: dist.send(ones(), 0) if ctx.rank else dist.recv(ones()),
    "send recv": batch,
    "moe_dispatch": engine,
}


def entries_of(ctx, name):
    with recorded() as entries:
        CALLS[name](ctx)
    assert own_log().waits == ()
    return entries


@pytest.mark.parametrize("name", CALLS)
def test_an_operation_is_recorded_once_with_its_end_and_the_users_line(group, name):
    ours, theirs = group.call(entries_of, name)
    assert [entry.op for entry in ours] == name.partition(",")[0].split()
    assert [e.series.group for e in ours] == [e.series.group for e in theirs]
    if ours[0].series.role == "collective":
        assert [e.sequence for e in ours] == [e.sequence for e in theirs]
    for entry in ours:
        assert entry.outcome == Completion.DONE
        assert "entries_of" in [frame.function for frame in entry.site]


def test_an_operation_that_is_not_waited_on_stays_pending(group):
    def program(ctx):
        with recorded() as entries:
            work = dist.all_reduce(torch.ones(2, 3, dtype=torch.int64), async_op=True)
        work.wait()
        return [(e.sizes, e.dtypes, e.nbytes, e.outcome) for e in entries]

    assert group.call(program)[0] == [(((2, 3),), ("Long",), 48, Completion.PENDING)]


def test_an_operation_that_the_backend_refuses_does_not_put_the_rank_out_of_step(group):
    def program(ctx):
        if ctx.rank == 0:
            with pytest.raises((RuntimeError, ValueError)):
                dist.all_gather([ones()], ones())
        with recorded() as entries:
            dist.barrier()
        return entries[0].sequence

    assert len(set(group.call(program))) == 1


def test_a_wait_says_whether_it_has_a_limit_of_its_own(group):
    def program(ctx):
        with pytest.raises(dist.DistStoreError):
            ctx.store.wait(["never"], timedelta(seconds=0.05))
        return own_log().failed

    wait = group.call(program)[0]
    assert (wait.op, wait.keys, wait.limit) == ("store.wait", ("never",), 0.05)


def test_a_timeout_that_is_shortened_later_is_a_limit(group):
    def program(ctx):
        made = dist.new_group()
        with warnings.catch_warnings(action="ignore"):  # Newer torch has a public name for it.
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=25), made)
        with recorded() as entries:
            dist.barrier(made)
        return entries[0].limit

    assert group.call(program) == [25, 25]


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="needs torch 2.14")
def test_a_gather_into_one_tensor_is_recorded(group):
    def program(ctx):
        before = own_log().issued
        with contextlib.suppress(RuntimeError):  # gloo refuses it, but only behind our kernel.
            dist.gather_single(ones(), torch.ones(8) if ctx.rank else None, 1)
        return own_log().issued - before

    assert group.call(program) == [1, 1]


@pytest.mark.skipif(
    not hasattr(torch.ops._c10d_functional, "wait_tensors"), reason="needs torch 2.15"
)
def test_a_wait_for_several_tensors_ends_each_of_their_operations(group):
    def program(ctx):
        name = dist.group.WORLD.group_name
        with recorded() as entries:
            both = torch.ops._c10d_functional.all_reduce_coalesced(
                [ones(), 2 * ones()], "sum", name
            )
            third = torch.ops._c10d_functional.all_reduce(3 * ones(), "sum", name)
            results = torch.ops._c10d_functional.wait_tensors([*both, ones(), third])
        return [each[0].item() for each in results], [entry.outcome for entry in entries]

    assert group.call(program)[0] == ([2, 4, 1, 6], [Completion.DONE] * 2)


def test_a_wait_for_a_result_that_the_recorder_has_dropped_is_still_a_wait(group):
    def program(ctx):
        name = dist.group.WORLD.group_name
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("coordinator.probe.record.native_waits._MOST_TENSORS", 2)
            results = [torch.ops._c10d_functional.all_reduce(ones(), "sum", name) for _ in range(5)]
        before = own_log().completions
        for result in results:
            torch.ops._c10d_functional.wait_tensor(result)
        return own_log().completions - before

    assert group.call(program) == [5, 5]


def test_destroyed_groups_give_their_counters_back(group):
    def program(ctx):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("coordinator.oplog.counters.KEPT_GROUPS", 0)
            patch.setattr("coordinator.oplog.counters.KEPT_SECONDS", 0)
            sizes = []
            for _ in range(3):
                dist.barrier(made := dist.new_group())
                dist.destroy_process_group(made)
                del made
                sizes.append(len(own_log().counts))
        return len(set(sizes)), own_log().forgetful

    assert group.call(program) == [(1, True)] * 2


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def ddp_with_a_hook(model):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    (wrapped := ddp(model)).register_comm_hook(None, allreduce_hook)
    return wrapped


def fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


@pytest.mark.parametrize(
    ("wrap", "op"),
    [(ddp, "all_reduce"), (ddp_with_a_hook, "all_reduce"), (fsdp, "reduce_scatter_tensor")],
)
def test_the_collectives_of_training_are_recorded_and_end(group, wrap, op):
    def program(ctx):
        with recorded() as entries:
            model = wrap(torch.nn.Linear(4, 4))
            for _ in range(3):
                model(ones()).sum().backward()
        return entries, own_log().waits

    entries, waits = group.call(program)[0]
    assert [entry.op for entry in entries].count(op) == 3
    assert ({entry.outcome for entry in entries}, waits) == ({Completion.DONE}, ())


def test_a_dispatch_mode_sees_each_operation_once_and_what_it_swallows_is_not_recorded(group):
    def program(ctx):
        from torch.utils._python_dispatch import TorchDispatchMode

        class Mode(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(str(func))
                if "broadcast" in seen[-1]:
                    raise LookupError
                return func(*args, **kwargs)

        seen, x = [], ones()
        with recorded() as entries, Mode():
            dist.all_reduce(x)
            with pytest.raises(LookupError):
                dist.broadcast(x, 0)
        return seen, [entry.op for entry in entries], x[0].item()

    seen = ["c10d.allreduce_.default", "c10d.broadcast_.default"]
    assert group.call(program)[0] == (seen, ["all_reduce"], 2)


def test_a_ddp_model_can_still_be_copied(group):
    def program(ctx):
        return copy.deepcopy(ddp(torch.nn.Linear(4, 1)))(ones()).shape

    assert group.call(program)[0] == (1,)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((7,), "name must be text, not 7"),
        (("sum", [0, 1, 2]), "ranks has 2, but the ranks are 0-1"),
        (("sum", ["0"]), "ranks has '0'"),
        (("sum", []), "is not in ranks=\\[\\]"),
    ],
)
def test_a_bad_collective_of_an_engine_is_refused_and_the_group_goes_on(group, arguments, error):
    with pytest.raises(CallError, match=error):
        group.options(recover=(Exception,)).call(lambda ctx: ctx.collective(*arguments))
    assert group.call(lambda ctx: ctx.rank) == [0, 1]


@pytest.mark.long
def test_compiled_code_is_recorded_when_it_runs_and_neither_breaks_nor_warns(group):
    """It comes last, since no error is recovered once an engine's block has been compiled."""

    def program(ctx):
        def layer(x):
            dist.all_reduce(x := x * 2)
            with ctx.collective("fused"):
                return x + 1

        def stage(x):
            dist.recv(x, 0) if ctx.rank else dist.send(x + 1, 1)
            return x * 2

        compile = functools.partial(torch.compile, backend="aot_eager")
        whole, broken = compile(layer, fullgraph=True), compile(stage)
        with recorded() as entries, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [whole(ones())[0].item() for _ in range(3)] + [broken(ones())[0].item()]
        ours = [str(w.message) for w in caught if "coordinator" in f"{w.message} {w.filename}"]
        return results, [entry.op for entry in entries], ours

    assert group.call(program)[1] == ([5, 5, 5, 4], ["all_reduce"] * 3 + ["recv"], [])
