"""A hosted rank's NCCL operations raise when the group fails. tests/gpu has the real thing.

torch's fake backend stands in for NCCL: it too returns at once, and leaves no result.
"""

import contextlib
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the backend.

import coordinator
from coordinator import GroupError, GroupSpec
from coordinator.model.errors import PeerLost
from coordinator.rank.hosting.inline_nccl import InlineNccl
from coordinator.rank.startup.groups import ProcessGroups
from tests.support import PATIENCE, wait_until


@pytest.fixture
def gpu(monkeypatch):
    """`gpu.query()` is asked whether the stream is done."""
    gpu = SimpleNamespace(query=lambda: True, capturing=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    return gpu


@pytest.fixture
def guard(gpu, monkeypatch):
    """Over a default group whose handles never say that they are done."""
    monkeypatch.setattr(dist.Work, "is_completed", lambda handle: False)
    monkeypatch.delattr(torch._C._distributed_c10d.FakeWork, "wait")  # NCCL's handles have none.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # torch wraps it for good.
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
    with contextlib.ExitStack() as undo:
        undo.callback(dist.destroy_process_group)
        guard = InlineNccl(threading.Thread(), torch.device("cuda", 0), PATIENCE)
        guard.install(undo)
        guard.guard([dist.group.WORLD])
        yield guard


def in_a_backward_pass(_):
    """As DDP does, which waits in native code."""
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda grad: dist.all_reduce(grad.clone(), async_op=True) and None)
    weight.sum().backward()


def replay(gpu):
    gpu.capturing = True
    dist.all_reduce(torch.ones(1))
    gpu.capturing = False
    torch.cuda.CUDAGraph.replay(None)


WAYS = {
    "blocking": lambda _: dist.all_reduce(torch.ones(1)),
    "broadcast": lambda _: dist.broadcast(torch.ones(1), 1),
    "barrier": lambda _: dist.barrier(),
    "receive": lambda _: dist.recv(torch.ones(1), 1),
    "handle": lambda _: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "future": lambda _: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(),
    "functional": lambda _: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait(),
    "backward": in_a_backward_pass,
    "graph": replay,
}


@pytest.mark.parametrize("way", WAYS)
def test_it_returns_if_the_gpu_finishes_and_raises_if_an_abort_stops_the_kernel(guard, gpu, way):
    def stopped_by_the_abort():
        with guard.aborting():
            return True

    WAYS[way](gpu)
    guard._unfinished.clear()
    gpu.query = stopped_by_the_abort
    with pytest.raises(RuntimeError, match="this NCCL operation has no result"):
        WAYS[way](gpu)


def test_nothing_else_waits_for_the_gpu(guard, gpu):
    gpu.query = lambda: pytest.fail("it waited")
    owners = dist.new_group()
    dist.all_reduce(torch.ones(1), group=owners)
    dist.all_reduce(torch.ones(1), group=owners, async_op=True).wait()
    torch.cuda.CUDAGraph.replay(None)
    dist.all_reduce(torch.ones(1), async_op=True)
    guard._rank_thread = threading.current_thread()
    dist.all_reduce(torch.ones(1))


def test_the_wait_has_a_limit(guard, gpu):
    gpu.query, guard._timeout = lambda: False, 0.01
    with pytest.raises(PeerLost, match=r"Timed out after 0\.01 s"):
        dist.all_reduce(torch.ones(1))


def test_in_a_real_group_neither_the_caller_nor_its_rank_goes_on(local, gpu, monkeypatch):
    """The first operation runs on gloo, after which the stream is stuck until the abort."""
    stuck, aborted, went_on = threading.Semaphore(0), threading.Event(), []

    def interrupt(groups, *, abort_nccl):
        aborted.set()

    def stay_stuck():
        group.ctx.store.set("stuck", "")
        gpu.query = aborted.is_set

    def program(ctx):
        if ctx.rank == 0:
            stuck.release()
            aborted.wait(PATIENCE)  # As in `tensor.item()`.
            went_on.append(True)

    def fail_behind_the_caller(ctx):
        dist.all_reduce(torch.ones(1))
        ctx.store.wait(["stuck"])
        raise ValueError("no")

    monkeypatch.setattr(ProcessGroups, "on_nccl", lambda groups: list(groups._made))
    monkeypatch.setattr(ProcessGroups, "interrupt", interrupt)
    before = dist.Work.wait
    group = coordinator.start_blocking(GroupSpec(2, driver_rank=0), launcher=local)
    group.ctx.state["program"] = program
    group.options(ranks=[0]).submit(lambda ctx: ctx.state["program"](ctx))
    assert stuck.acquire(timeout=PATIENCE)
    theirs = group.options(ranks=[1]).submit(fail_behind_the_caller)
    gpu.query = stay_stuck
    with pytest.raises(PeerLost, match="has no result"):
        dist.all_reduce(torch.ones(1))
    error = theirs.exception(PATIENCE)
    assert isinstance(error, GroupError)
    assert error.ranks == (1,)
    wait_until(lambda: dist.Work.wait is before and not dist.is_initialized())
    assert not went_on
