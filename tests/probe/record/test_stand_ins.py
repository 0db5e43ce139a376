"""What the recorder does for GPUs and newer torch, in real ranks with stand-ins for the rest."""

import contextlib
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import coordinator
from coordinator import GroupSpec
from coordinator.diagnosis.operations import STREAM, Completion
from coordinator.probe import torch_private
from tests.probe.record.support import ones, own_log, recorded
from tests.support import Events

#: Preloaded, so that the recorder finds both when it is installed.
NEWER_TORCH = """
import torch, torch.distributed
library = torch.library.Library("c10d", "FRAGMENT")
library.define("shuffle_(Tensor x, __torch__.torch.classes.c10d.ProcessGroup process_group) -> ()")
library.impl("shuffle_", lambda x, group: None, "CPU")
from coordinator.probe import patches
patches.operators.cache_clear()  # It has listed torch's operators already.

class Estimating:
    def _start_time_estimate(self): pass
    def _end_time_estimate(self): return 1.5

torch._C._distributed_c10d.Estimating = Estimating
"""
EVENTS = Events()


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    folder = tmp_path_factory.mktemp("newer")
    (folder / "newer_torch.py").write_text(NEWER_TORCH)
    spec = GroupSpec(2, env={"PYTHONPATH": str(folder)})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        launcher = coordinator.Local(preload=["newer_torch"])
        with coordinator.start_blocking(spec, launcher=launcher, on_event=EVENTS) as group:
            yield group


def as_if_nccl(**options):
    """A gloo group that the recorder takes for NCCL's, and whether its timing was turned on."""
    timed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_private, "backend_names", lambda group: {"cuda": "nccl"})
        patch.setattr(dist.ProcessGroup, "_enable_collectives_timing", lambda g: timed.append(g))
        made = dist.new_group(**options)
    return made, timed == [made]


@contextlib.contextmanager
def on_a_gpu():
    """All tensors pass for GPU 3's. Gives a list, whose last item is the current stream."""
    streams = [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        patch.setattr(torch.Tensor, "device", torch.device("cuda", 3), raising=False)
        current = {3: streams}.get
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: current(i)[-1], False)
        yield streams


def functional_sum(group):
    return torch.ops._c10d_functional.all_reduce(ones(), "sum", group.group_name)


def test_a_wait_binds_the_stream_that_is_current_at_the_wait(group):
    def program(ctx):
        nccl, _ = as_if_nccl()
        with recorded() as entries, on_a_gpu() as streams:
            work, result = dist.all_reduce(ones(), group=nccl, async_op=True), functional_sum(nccl)
            streams.append(0x100)
            work.wait()
            streams.append(0x200)
            torch.ops._c10d_functional.wait_tensor(result)
        return [(e.outcome, e.queue, e.bound_queue - e.queue) for e in entries]

    default = STREAM | 3 << 56
    assert group.call(program)[0] == [(Completion.QUEUED, default, s) for s in (0x100, 0x200)]


def test_a_timeout_is_a_limit_on_gloo_even_with_a_tensor_on_the_gpu(group):
    def program(ctx):
        short, options = {"timeout": timedelta(seconds=25)}, dist.BarrierOptions()
        options.timeout = timedelta(seconds=20)
        groups = [dist.new_group(**short), as_if_nccl(**short)[0]]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
            groups.append(as_if_nccl(**short)[0])
        with recorded() as entries, on_a_gpu():
            for each in groups:
                each.barrier().wait()
                each.barrier(options).wait()
        return [entry.limit for entry in entries]

    assert group.call(program)[0] == [25, 20, 0, 0, 25, 20]


def test_every_nccl_group_is_timed_unless_the_user_has_chosen(group):
    def program(ctx):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCH_NCCL_ENABLE_TIMING", "0")
            chosen = as_if_nccl()[1]
        return as_if_nccl()[1], chosen

    assert group.call(program)[0] == (True, False)


def test_what_nccl_only_simulates_is_not_recorded(group):
    def program(ctx):
        nccl, backend = as_if_nccl()[0], torch._C._distributed_c10d.Estimating()
        with recorded() as entries:
            backend._start_time_estimate()
            dist.all_reduce(ones(), group=nccl)
            torch.ops._c10d_functional.wait_tensor(functional_sum(nccl))
            dist.barrier()
            thread = threading.Thread(target=dist.broadcast, args=(ones(), 0, nccl))
            thread.start()
            thread.join()
            estimate = backend._end_time_estimate()
            dist.reduce(ones(), 0, group=nccl)
        return estimate, [entry.op for entry in entries], entries[-1].sequence

    assert group.call(program)[0] == (1.5, ["barrier", "broadcast", "reduce"], 2)


def test_an_unknown_operator_runs_uncounted_and_gets_one_notice(group):
    def program(ctx):
        with recorded() as entries:
            for _ in range(2):
                torch.ops.c10d.shuffle_(ones(), dist.group.WORLD.boxed())
        return [(entry.op, entry.series) for entry in entries]

    assert group.call(program) == [[("shuffle", None)] * 2] * 2
    group.call(lambda ctx: ctx._notice("the end") if ctx.rank else None)
    EVENTS.wait_until(lambda event: event.message == "the end")
    assert len([each for each in EVENTS.of("notice") if "c10d::shuffle_" in each.message]) == 1


def test_a_kernel_that_another_tool_puts_in_later_ends_the_counting_with_a_notice(group):
    """It comes last, since this group's second rank is never counted again."""

    def program(ctx):
        if ctx.rank:
            ctx.state["tool"] = library = torch.library.Library("c10d", "IMPL")
            library.impl("alltoall_", lambda *args: None, "BackendSelect", allow_override=True)
        return own_log().complete, max(own_log().counts.values()) > 0

    assert group.call(program) == [(True, True), (False, False)]
    EVENTS.wait_until(lambda event: "replaced our kernel for c10d::alltoall_" in event.message)
