"""The variables that decide which GPUs a process sees."""

import pytest
import torch

from coordinator.launchers.ray import gpus
from coordinator.launchers.ray.bundles.lease import _index_in_caller
from coordinator.model.errors import Diagnosis

CUDA, HIP, ROCR = (f"{kind}_VISIBLE_DEVICES" for kind in ("CUDA", "HIP", "ROCR"))


@pytest.fixture
def only(monkeypatch):
    def only(environ):
        for name in (CUDA, HIP, ROCR):
            monkeypatch.delenv(name, raising=False)
        for name, value in environ.items():
            monkeypatch.setenv(name, value)

    return only


@pytest.mark.parametrize("reserved", [["2", "1"], []])
@pytest.mark.parametrize(
    "node", [{}, {HIP: ""}, {HIP: "0,1,2"}, {ROCR: "4,5,6"}, {ROCR: "4,5,6", HIP: "0,1,2"}]
)
def test_torch_for_rocm_sees_exactly_the_reserved_gpus(node, reserved, only, monkeypatch):
    environ = gpus.restrict(node, reserved)
    only(environ)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert torch.cuda._parse_visible_devices() == list(map(int, reserved))
    assert environ.get(ROCR) == node.get(ROCR)


def test_a_shared_gpu_is_listed_once():
    assert gpus.restrict({}, ["3", "3", "0"]) == {CUDA: "3,0"}


@pytest.mark.parametrize(
    ("gpu", "environ", "index"),
    [
        ("5", {}, 5),
        ("5", {CUDA: "7, 5"}, 1),
        ("GPU-a", {CUDA: "GPU-a"}, 0),
        ("5", {HIP: "7,5"}, 1),
        ("5", {HIP: "7,5", CUDA: "5"}, 1),
        ("1", {ROCR: "4,5"}, 1),
    ],
)
def test_the_caller_finds_its_reserved_gpu_among_those_it_sees(gpu, environ, index, only):
    only(environ)
    assert _index_in_caller(gpu, 0) == index


@pytest.mark.parametrize(
    ("gpu", "environ", "named"),
    [("GPU-a", {}, CUDA), ("0", {CUDA: ""}, CUDA), ("0", {HIP: "1"}, HIP)],
)
def test_a_caller_that_cannot_see_its_gpu_is_told_which_variable_hides_it(
    gpu, environ, named, only
):
    only(environ)
    with pytest.raises(Diagnosis, match=f"the caller's {named} is"):
        _index_in_caller(gpu, 0)
