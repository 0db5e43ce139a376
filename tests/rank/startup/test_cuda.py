"""The CUDA branches' decisions, against a pretend driver. tests/gpu has the real thing."""

import re
import shutil
import subprocess
import threading
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import coordinator
from coordinator import GroupError, GroupSpec
from coordinator.diagnosis.preflight import disagreement, objection, shared_gpu
from coordinator.model.errors import Diagnosis
from coordinator.rank.hosting.hosted import ActorThread
from coordinator.rank.hosting.own_process import OwnProcess
from coordinator.rank.startup import compatibility, device
from coordinator.rank.startup.groups import ProcessGroups
from coordinator.wire import gpu_tensors
from tests.support import ROOT, run_caller


def identity(local_rank):
    return SimpleNamespace(
        rank=local_rank + 8,
        local_rank=local_rank,
        host="box",
        host_index=0,
        gpu=None,
    )


def test_a_rank_takes_the_gpu_at_its_local_rank_whatever_the_entries_are(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-ab12,7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    assert (
        [device.claim("cuda", identity(1), OwnProcess(), False)]
        == chosen
        == [torch.device("cuda", 1)]
    )
    with pytest.raises(
        Diagnosis, match=r"needs GPU 2.*sees 2.*'GPU-ab12,7'.*share_gpus=True"
    ) as caught:
        device.claim("cuda", identity(2), OwnProcess(), False)
    assert (caught.value.kind, caught.value.ranks) == ("placement", (10,))


def test_an_actor_takes_the_one_gpu_it_sees(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert device.gpu_index(identity(3), ActorThread(), False) == 0


def test_bfloat16_is_refused_on_an_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    device.check_dtype(torch.device("cuda", 0), "float16")
    with pytest.raises(ValueError, match=r"Tesla T4 has 7\.5"):
        device.check_dtype(torch.device("cuda", 0), "bfloat16")


def test_ranks_must_agree_on_the_device_kind_and_on_nccl(monkeypatch):
    on_cpu = compatibility.gather("cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 27, 3))
    new = compatibility.gather(device.resolve_kind("auto"))
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 19, 0))
    old = compatibility.gather("cuda")
    assert "device kind is cpu on rank 0" in disagreement({0: on_cpu, 1: new, 2: new}).summary
    assert "NCCL version is 2.19.0 on rank 2" in disagreement({0: new, 1: new, 2: old}).summary


def test_two_ranks_on_one_gpu_are_refused():
    verdict = shared_gpu({0: {"gpu": "a"}, 1: {"gpu": "b"}, 2: {"gpu": "a"}})
    assert (verdict.kind, verdict.ranks) == ("placement", (0, 2))
    assert objection("device", {0: {"gpu": "a"}, 1: {"gpu": "a"}}, share_gpus=True) is None
    assert shared_gpu({0: {"device": "cpu"}, 1: {"device": "cpu"}}) is None


def test_cuda_without_a_visible_gpu_is_refused_before_nccl(local):
    spec = GroupSpec(2, device="cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(GroupError, match="sees 0") as caught:
        coordinator.start_blocking(spec, launcher=local)
    assert (caught.value.kind, caught.value.phase) == ("placement", "device")


@pytest.mark.skipif(not shutil.which("cc") or torch.version.cuda, reason="needs cc and CPU torch")
def test_the_driver_is_asked_whether_an_import_initialised_cuda(tmp_path):
    source = (
        "int state = 3; int cuDeviceGetCount(int *n) { return state; } void cuInit() { state = 0; }"
    )
    library = tmp_path / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    out, _ = run_caller(f"""
        import ctypes
        from coordinator.rank.hosting.forking import cuda_initialised, fork_hazard
        absent = cuda_initialised()
        driver = ctypes.CDLL({str(library)!r})
        loaded = cuda_initialised()
        driver.cuInit()
        print(absent, loaded, fork_hazard())
    """)
    assert out == "False False an import initialised CUDA\n"


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_ranks_that_share_a_gpu_are_on_different_hosts_to_nccl(monkeypatch, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    slots = [identity(rank) for rank in range(5)]
    places = [
        (device.gpu_index(s, OwnProcess(), True), *device.sharing_variables(s).values())
        for s in slots
    ]
    assert len(set(places)) == 5
    assert places[:gpus] == [(index,) for index in range(min(gpus, 5))]
    assert all(place[0] < gpus for place in places)


def test_a_group_is_not_split_from_a_world_that_is_bound_to_a_gpu(start_group):
    """gloo stands in for NCCL. It too can be split, and serves the device "cuda"."""

    def program(ctx):
        c10d, world = dist.distributed_c10d, ctx.world.group
        world.bound_device_id = torch.device("cuda", ctx.rank)
        # A split takes the other ranks too, by a method that gloo lacks.
        outcome = c10d._new_process_group_helper(
            1, None, [1 - ctx.rank], "gloo", ctx.store, "theirs", timeout=timedelta(seconds=60)
        )
        return outcome[0] == dist.GroupMember.NON_GROUP_MEMBER

    assert start_group.blocking(GroupSpec(2)).call(program) == [True, True]


def test_every_example_asks_for_cpus_or_can_share_gpus():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    code = [
        block for page in pages for block in re.findall(r"(?s)```python(.*?)```", page.read_text())
    ]
    code += [path.read_text() for path in (ROOT / "docs/examples").glob("*.py")]
    specs = [spec for text in code for spec in re.findall(r"(?:GroupSpec|mark\.ranks)\(.*", text)]
    assert len(specs) > 5
    assert [spec for spec in specs if not re.search('device="cpu"|share_gpus=True', spec)] == []


def test_graphs_are_reset_before_nccls_groups_are_destroyed(start_group, tmp_path):
    def program(ctx):
        class Graph:
            def reset(self):
                (tmp_path / "reset").write_text(f"in a group: {dist.is_initialized()}")

        torch.cuda.CUDAGraph, ctx.state["graph"] = Graph, Graph()
        ProcessGroups.on_nccl = lambda groups: groups.teams()

    with start_group.blocking(GroupSpec(1)) as group:
        group.call(program)
    assert (tmp_path / "reset").read_text() == "in a group: True"


def test_a_submitted_calls_tensors_come_to_the_gpu_of_the_thread_that_submitted(
    start_group, monkeypatch
):
    class FromGpu:
        def __reduce__(self):
            return gpu_tensors._arrive, (torch.zeros(1), False)

    group, caller = start_group.blocking(GroupSpec(1)), threading.get_ident()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3 * (threading.get_ident() == caller))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, gpu: tensor + gpu)
    assert group.submit(lambda ctx: FromGpu()).result()[0].item() == 3
