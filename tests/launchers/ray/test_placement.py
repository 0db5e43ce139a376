import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator import GroupSpec
from coordinator.launchers.ray import placement
from coordinator.launchers.ray.placement import Node

GPU, CPU = {"GPU": 1.0}, {"CPU": 1.0}


def cluster(*totals):
    return [
        Node(f"n{i}", f"node{i}", f"10.0.0.{i}", {"memory": 1e9, **t}) for i, t in enumerate(totals)
    ]


def sizes(spec, each, nodes, ranks_per_node=None):
    return [len(bundle.ranks) for bundle in placement.plan(spec, each, nodes, "n0", ranks_per_node)]


@pytest.mark.parametrize(
    ("tensor", "pipeline", "gpus", "expected"),
    [
        (4, 2, (6, 6), [4, 4]),
        (8, 1, (8, 8), [8]),
        (16, 1, (8, 8), [8, 8]),
        (4, 2, (6, 2), [2, 2, 2, 2]),
        (3, 1, (2, 2), [1, 1, 1]),
        (8, 4, (8,), [8, 8, 8, 8]),
        (2, 1, (0,), [1, 1]),
    ],
)
def test_a_tensor_parallel_group_is_split_no_further_than_the_nodes_demand(
    tensor, pipeline, gpus, expected
):
    spec = GroupSpec(tensor_parallel=tensor, pipeline_parallel=pipeline)
    assert sizes(spec, GPU, cluster(*({"GPU": count} for count in gpus))) == expected


def test_ranks_per_node_decides_alone_and_the_last_node_takes_the_rest():
    assert sizes(GroupSpec(5), CPU, cluster({"CPU": 64}), ranks_per_node=2) == [2, 2, 1]


def test_the_driver_rank_reserves_a_gpu_but_no_cpu():
    spec, nodes = GroupSpec(2, driver_rank=1), cluster({"CPU": 4, "GPU": 2})
    (bundle,) = placement.plan(spec, CPU | GPU, nodes, "n0", None)
    assert bundle == ((0, 1), {"CPU": 1, "GPU": 2}, True)


def test_a_driver_on_a_head_without_cpus_gets_a_bundle_of_its_own():
    nodes = cluster({}, {"CPU": 8})
    bundles = placement.plan(GroupSpec(4, driver_rank=0), CPU, nodes, "n0", None)
    assert [bundle.pinned for bundle in bundles] == [True, False, False, False]
    assert placement.fits(bundles, nodes, "n0")


@pytest.mark.parametrize(
    ("device", "gpus", "asked", "expected"),
    [
        ("auto", 0, {}, CPU),
        ("auto", 8, {}, GPU),
        ("auto", 8, {"GPU": 0}, CPU),
        ("cpu", 8, {}, CPU),
        ("cuda", 0, {"CPU": 4}, {"GPU": 1, "CPU": 4}),
        ("cpu", 0, {"CPU": 0, "nic": 1}, {"nic": 1}),
    ],
)
def test_a_rank_reserves_what_its_device_needs(device, gpus, asked, expected):
    spec, nodes = GroupSpec(2, device=device), cluster({"CPU": 8, "GPU": gpus})
    assert placement.resources_per_rank(spec, nodes, asked, embedded=False) == expected


def test_neighbouring_ranks_share_a_node_however_ray_scattered_the_bundles():
    bundles = placement.plan(GroupSpec(data_parallel=4), CPU, cluster({"CPU": 4}), "n0", None)
    assert placement.assign_ranks(bundles, ["a", "b", "a", "b"]) == [(0,), (2,), (1,), (3,)]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 8), st.integers(1, 4), st.none() | st.integers(1, 5), st.data())
def test_every_rank_gets_one_seat_and_the_driver_keeps_its_own(tensor, pipeline, per_node, data):
    world = tensor * pipeline
    driver = data.draw(st.none() | st.integers(0, world - 1))
    spec = GroupSpec(tensor_parallel=tensor, pipeline_parallel=pipeline, driver_rank=driver)
    nodes = cluster(*({"GPU": n} for n in data.draw(st.lists(st.integers(0, 9), min_size=1))))
    bundles = placement.plan(spec, GPU, nodes, "n0", per_node)
    slots = placement.assign_ranks(bundles, [data.draw(st.sampled_from("abc")) for _ in bundles])
    assert sorted(rank for ranks in slots for rank in ranks) == list(range(world))
    for bundle, ranks in zip(bundles, slots, strict=True):
        assert bundle.resources == {"GPU": len(ranks)}
        assert bundle.pinned == (driver in ranks)


def test_a_shortage_in_a_large_cluster_lists_only_the_freest_nodes():
    nodes = cluster(*[{"GPU": 8}] * 100)
    text = placement.describe_shortage([{"GPU": 8}] * 2, nodes, {"n42": {"GPU": 7}})
    assert text.startswith("asked for 2 x (8 GPU); free: node42 has 7 of 8 GPU; node0 has 0 of 8")
    assert text.endswith("92 more nodes have no more")


def test_a_shortage_does_not_show_the_filler_of_an_empty_bundle():
    nodes = cluster(CPU)
    for each, text in ({}, "the cluster has 1 node"), (CPU, "asked for 1 x (1 CPU); free: node0"):
        bundles = placement.plan(GroupSpec(2, driver_rank=0), each, nodes, "n0", 1)
        shown = placement.describe_shortage([bundle.resources for bundle in bundles], nodes, {})
        assert shown.startswith(text) and "memory" not in shown


def test_nodes_get_distinct_printable_names():
    hosts = [("a\x1b", "1"), ("b", "2"), ("b", "3"), ("b", "3")]
    named = placement.name_nodes([(f"id{i}", *host, {}) for i, host in enumerate(hosts)])
    assert [node.name for node in named.values()] == ["a\\x1b", "2", "b/id2", "b/id3"]


def test_a_caller_that_has_a_gpu_reserves_no_second_one():
    spec, nodes = GroupSpec(2, driver_rank=0), cluster({"GPU": 2})
    (bundle,) = placement.plan(spec, GPU, nodes, "n0", None, caller_has_gpu=True)
    assert bundle.resources == GPU


def shared(world, gpus, per_node=None, driver=None, **options):
    spec = GroupSpec(world, share_gpus=True, driver_rank=driver)
    nodes = cluster(*({"GPU": count} for count in gpus))
    bundles = placement.plan(spec, GPU, nodes, "n0", per_node, **options)
    return [bundle.resources.get("GPU") for bundle in bundles]


@pytest.mark.parametrize(
    ("world", "gpus", "per_node", "amounts"),
    [
        (4, (8,), None, [4]),
        (2, (1,), None, [0.5] * 2),
        (3, (1,), None, [0.3333] * 3),
        (7, (1,), None, [0.1428] * 7),
        (4, (2, 1), None, [0.5] * 4),
        (8, (2, 2), 4, [2, 2]),
        (8, (3, 1), 4, [1, 1]),
        (2, (0,), None, [1, 1]),
    ],
)
def test_ranks_that_may_share_reserve_fractions_only_if_gpus_are_too_few(
    world, gpus, per_node, amounts
):
    assert shared(world, gpus, per_node) == amounts


def test_ranks_share_the_gpus_that_the_caller_does_not_hold_or_else_the_one_it_does():
    assert shared(3, (2,), driver=0, caller_has_gpu=True) == [None, 0.5, 0.5]
    assert shared(3, (1,), driver=0, caller_has_gpu=True) == [None]


def test_a_draining_node_has_no_room_but_its_gpus_keep_the_ranks_off_cpus():
    large, small, other = cluster({"GPU": 4}, {"GPU": 2}, {"GPU": 2})
    leaving = large._replace(draining=True)
    assert sizes(GroupSpec(4), GPU, [leaving, small, other]) == [2, 2]
    assert placement.resources_per_rank(GroupSpec(4), [leaving], {}, embedded=False) == GPU
