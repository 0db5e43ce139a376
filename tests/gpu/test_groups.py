import json
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from coordinator import GroupError, GroupSpec
from tests.service.harness import coordinator
from tests.support import PATIENCE, run_caller
from tests.test_package import EXAMPLES


@pytest.mark.parametrize("mode", ["default", "private"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_group_reduces_on_gpus_and_is_bound_to_them(start_group, gpus, size, mode):
    def reduce(ctx):
        total = ctx.tp.all_reduce(torch.ones(4, device=ctx.device))
        group = ctx.world.group
        assert group.bound_device_id == ctx.device
        return torch.cuda.current_device(), group.name(), total.sum().item()

    spec = GroupSpec(size, device="cuda", dtype="float16", process_group=mode, share_gpus=True)
    with start_group.blocking(spec) as group:
        assert group.call(reduce) == [(rank % gpus, "nccl", 4 * size) for rank in range(size)]


def test_too_few_gpus_are_refused_with_the_way_to_share_them(start_group, gpus):
    with pytest.raises(GroupError, match="share_gpus=True") as caught:
        start_group.blocking(GroupSpec(gpus + 1))
    assert (caught.value.kind, caught.value.ranks) == ("placement", (gpus,))


def test_results_start_no_cuda_in_the_caller_and_follow_it_once_it_has():
    out, _ = run_caller("""
        import torch

        class Marked(torch.Tensor):
            pass

        def results(ctx):
            x = torch.arange(6.0, device=ctx.device).view(2, 3)
            layer = torch.nn.Linear(1, 1, device=ctx.device, dtype=torch.bfloat16)
            return [x.t(), torch.nn.Parameter(x), x.as_subclass(Marked), x.to_sparse()], layer

        with coordinator.start_blocking(coordinator.GroupSpec(1, device="cuda")) as group:
            for _ in range(2):
                [(tensors, layer)] = group.call(results)
                assert [t.to_dense().sum().item() for t in tensors] == [15] * 4
                assert [type(t) for t in tensors[1:3]] == [torch.nn.Parameter, Marked]
                kinds = {t.device.type for t in (*tensors, layer.weight)}
                print(kinds, torch.cuda.is_initialized())
                torch.cuda.init()
    """)
    assert out == "{'cpu'} False\n{'cuda'} True\n"


def test_a_recoverable_error_after_whole_operations_spares_the_group(start_group):
    def step(ctx, bad):
        x = ctx.tp.all_reduce(torch.ones(1, device=ctx.device))
        dist.recv(x, 0) if ctx.rank else dist.send(x, 1)
        if bad:
            raise ValueError("late")
        return x.item()

    with start_group.blocking(GroupSpec(2, share_gpus=True)) as group:
        calls = group.options(recover=ValueError)
        assert isinstance(calls.submit(step, True).exception().errors[1], ValueError)
        assert calls.call(step, False) == [2, 2]


def test_the_readmes_check_passes_with_any_number_of_gpus():
    done = coordinator("check", "-n", "4", "--json")
    assert done.returncode == 0, done.stderr
    assert all(rank["device"].startswith("cuda") for rank in json.loads(done.stdout)["ranks"])


def test_a_script_for_torchrun_runs_on_shared_gpus(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).cuda())
model(torch.full((1,), float(dist.get_rank())).cuda()).backward()
print("gradient", round(model.module.weight.grad.item(), 3))
""")
    done = coordinator("run", "-n", "3", "--share-gpus", script)
    assert (done.returncode, re.findall(r"gradient (.*)", done.stdout)) == (0, ["1.0"] * 3), done
    assert "destructors" not in done.stderr


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_in_the_manual_runs_beside_gpus(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
