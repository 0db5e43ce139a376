import functools
import math
import pickle
import threading

import psutil
import pytest

import coordinator
from coordinator import FailureKind, GroupError, GroupSpec, Local, Phase, SpecError, Timeouts
from coordinator.model.layout import teams_of
from coordinator.model.spec import order_phases

start = functools.partial(coordinator.start_blocking, GroupSpec(2))


@pytest.mark.parametrize(
    ("mistake", "field"),
    [
        (lambda: GroupSpec(world_size=3, tensor_parallel=2), "world_size is 3"),
        (lambda: GroupSpec(0), "world_size"),
        (lambda: GroupSpec(True), "world_size"),
        (lambda: GroupSpec("4"), "world_size"),
        (lambda: GroupSpec(10**9), "world_size"),
        (lambda: GroupSpec(tensor_parallel=1000, data_parallel=1000), "world_size"),
        (lambda: GroupSpec(pipeline_parallel=-1), "pipeline_parallel"),
        (lambda: GroupSpec(device="cdua"), "device.*did you mean 'cuda'"),
        (lambda: GroupSpec(dtype="int8"), "dtype"),
        (lambda: GroupSpec(seed=-1), "seed"),
        (lambda: GroupSpec(2, driver_rank=2), "driver_rank"),
        (lambda: GroupSpec(env={"A": 1}), r"env\['A'\]"),
        (lambda: GroupSpec(env={"RANK": "1"}), "RANK"),
        (lambda: GroupSpec(env={"A": "\ud800"}), r"env\['A'\] can't be encoded"),
        (lambda: GroupSpec(env={"A": "x" * (128 << 10)}), r"env\['A'\].*128 KiB"),
        (lambda: GroupSpec(process_group="none", custom_all_reduce="require"), "custom_all_reduce"),
        (lambda: Timeouts(call=math.nan), "timeouts.call"),
        (lambda: Timeouts(phase=0), "timeouts.phase"),
        (lambda: Timeouts(grace=math.inf), "timeouts.grace"),
        (lambda: Local(preload="torch"), "preload"),
        (lambda: Local(start_method="forkserver"), "start_method"),
        (lambda: coordinator.start(GroupSpec(env=lambda rank: 1 / 0)), r"env\(0\)"),
        (
            lambda: coordinator.start(GroupSpec(timeouts=Timeouts(phases={"warmpu": 1}))),
            "timeouts.phases.*did you mean 'warmup'",
        ),
        (
            lambda: start(worker=functools.partial(print, threading.Lock())),
            "worker can't be pickled",
        ),
        (lambda: start(worker="module:Class"), "worker"),
        (lambda: start(phases=[Phase("warmup", print)]), "'warmup' is taken"),
        (lambda: start(phases=[Phase("mine", print, after="nothing")]), "after"),
        (lambda: start(launcher=Local), "launcher"),
    ],
)
def test_a_mistake_names_its_field_before_any_process_starts(mistake, field):
    before = set(psutil.Process().children())
    with pytest.raises(SpecError, match=field):
        mistake()
    assert set(psutil.Process().children()) <= before


def test_sizes_fill_each_other_in():
    assert GroupSpec(4).tensor_parallel == 4
    assert GroupSpec(tensor_parallel=2, pipeline_parallel=3).world_size == 6
    assert Timeouts(phases={"device": 5}).phases == {"worker": 1800, "device": 5}


def test_phases_with_one_anchor_keep_the_order_given():
    anchors = {"a": {"after": "launch"}, "b": {"after": "launch"}, "c": {"before": "a"}, "d": {}}
    names = order_phases([Phase(name, print, **at) for name, at in anchors.items()], Timeouts())
    assert names[:5] == ["launch", "c", "a", "b", "preflight"] and names[-1] == "d"


def test_the_layout_follows_the_formula():
    tp, pp, dp = 2, 3, 4
    assert teams_of((2 * pp + 1) * tp + 1, tp, pp, dp) == {
        "tp": (14, 15),
        "pp": (13, 15, 17),
        "dp": (3, 9, 15, 21),
    }


def test_a_group_error_survives_pickling():
    error = GroupError("rank 1 died", FailureKind.EXIT, "call", [1], signal=9, details=["more"])
    assert pickle.loads(pickle.dumps(error)).to_dict() == error.to_dict()
