"""Ranks that disagree and do not hang, in real groups."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
import torch.distributed as dist

from coordinator import GroupError, GroupSpec, Phase
from tests.support import PATIENCE, Events, wait_until

SPEC = GroupSpec(3)


def odd_dtype(ctx):
    dist.all_reduce(torch.ones(4, dtype=torch.bfloat16 if ctx.rank == 1 else torch.float16))


def odd_reduction(ctx):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.MAX if ctx.rank == 1 else dist.ReduceOp.SUM)


def odd_functional_reduction(ctx):
    ops = torch.ops._c10d_functional
    name = dist.group.WORLD.group_name
    ops.wait_tensor(ops.all_reduce(torch.ones(4), "min" if ctx.rank == 1 else "sum", name))


def on_a_thread_after_the_return(ctx):
    ctx.state["pool"] = concurrent.futures.ThreadPoolExecutor(1)
    return ctx.state["pool"].submit(odd_dtype, ctx)


def and_then_for_ever(ctx):
    odd_dtype(ctx)
    while True:
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (odd_dtype, "rank 1 gives BFloat16[4], ranks 0,2 give Half[4]"),
        (odd_reduction, "rank 1 gives MAX, ranks 0,2 give SUM"),
        (odd_functional_reduction, "rank 1 gives MIN"),
        (on_a_thread_after_the_return, "dtypes differ"),
        (and_then_for_ever, "dtypes differ"),
    ],
)
def test_a_call_in_which_ranks_disagree_does_not_succeed(start_group, program, words):
    with pytest.raises(GroupError) as caught:
        start_group.blocking(SPEC).call(program)
    assert (caught.value.kind, caught.value.ranks) == ("mismatch", (1,))
    assert words in str(caught.value)
    assert f"in call {program.__name__!r}" in str(caught.value)
    assert str(caught.value).count("all_reduce(torch.ones(4") >= 2


def test_ranks_that_disagree_in_a_phase_do_not_start(start_group):
    with pytest.raises(GroupError) as caught:
        start_group.blocking(SPEC, phases=[Phase("load", odd_dtype)])
    assert (caught.value.kind, caught.value.ranks, caught.value.phase) == ("mismatch", (1,), "load")


def test_ranks_that_disagree_as_they_close_do_not_close_well(start_group):
    class Worker:
        def __init__(self, ctx):
            self.ctx = ctx

        def close(self):
            odd_reduction(self.ctx)

    group = start_group.blocking(SPEC, worker=Worker)
    with pytest.raises(GroupError, match="mismatch while closing"):
        group.close()


def test_a_message_is_compared_in_the_later_call_that_receives_it(start_group):
    def send(ctx):
        ctx.state["open"] = [dist.isend(torch.ones(4), 1) for _ in range(2)]

    group = start_group.blocking(SPEC)
    group.options(ranks=[0]).call(send)
    receiver = group.options(ranks=[1])
    assert receiver.call(lambda ctx: dist.recv(torch.ones(4), 0)) == [0]
    with pytest.raises(GroupError, match="dtypes differ in message 2") as caught:
        receiver.call(lambda ctx: dist.recv(torch.ones(4, dtype=torch.int32), 0))
    assert caught.value.ranks == (0, 1)


def test_calls_whose_check_takes_questions_are_still_answered_in_order(start_group):
    def as_bytes(ctx):
        tensor = torch.full((2,), float(ctx.rank))
        dist.broadcast(tensor.view(torch.uint8) if ctx.rank == 1 else tensor, 1)
        return tensor.tolist()

    group, ended = start_group.blocking(SPEC, on_event=(events := Events())), []
    futures = [group.submit(as_bytes if n % 3 == 0 else lambda ctx: 0) for n in range(12)]
    for n, future in enumerate(futures):
        future.add_done_callback(lambda _, n=n: ended.append(n))
    assert [each.result()[0] for each in futures] == [[1, 1], 0, 0] * 4
    group.close()
    assert (ended, events.of("notice")) == (list(range(12)), [])


@pytest.mark.parametrize("path", ["gloo", "ours"])
def test_ranks_that_slip_get_one_notice_and_go_on(start_group, path):
    def program(ctx):
        reduce = dist.all_reduce if path == "gloo" else ctx.tp.all_reduce
        for step in range(30):
            if (ctx.rank, step) != (2, 10):
                reduce(torch.ones(1))  # loss
            reduce(torch.ones(1))  # tokens
        if ctx.rank == 2:
            reduce(torch.ones(1))

    group = start_group.blocking(SPEC, on_event=(events := Events()))
    for _ in range(2):
        group.call(program)
    group.close()
    (notice,) = events.of("notice")
    assert "rank 2 has slipped out of step with ranks 0-1 at collective #" in notice.message
    assert [line.rpartition("# ")[2] for line in notice.details if "# " in line] == [
        "tokens",
        "loss",
    ]


def test_uneven_inputs_under_join_are_neither_a_mismatch_nor_a_slip(start_group, compiling):
    def program(ctx):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        for epoch in range(12):
            with model.join():
                for _ in range(3 + (0 if epoch < 6 else (ctx.rank + epoch) % 3)):
                    model(torch.randn(4, 2)).sum().backward()

    group = start_group.blocking(SPEC, launcher=compiling, on_event=(events := Events()))
    with contextlib.closing(group):
        group.call(program)
    assert events.of("notice") == []


def test_without_the_log_nothing_is_compared(start_group):
    assert start_group.blocking(GroupSpec(3, record=False)).call(odd_dtype) == [None] * 3


def test_threads_that_disagree_between_calls_are_compared_at_the_close(start_group, tmp_path):
    def program(ctx):
        def later():
            wait_until((tmp_path / "go").exists, PATIENCE)
            odd_dtype(ctx)

        threading.Thread(target=later).start()

    group = start_group.blocking(SPEC)
    group.call(program)
    (tmp_path / "go").touch()
    with pytest.raises(GroupError, match="dtypes differ"):
        group.close()
