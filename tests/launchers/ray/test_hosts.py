"""Groups across the nodes of a real cluster, which is whole again after each test."""

import os
import re
import socket
import subprocess
import sys
import threading

import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import coordinator
from coordinator import GroupError, GroupSpec, Phase, Ray, RayActors, SpecError, Timeouts
from coordinator.launchers.ray.address import routable_address
from tests.contract.test_messages import Station
from tests.launchers.ray.support import (
    failure,
    is_gone,
    live_placement_groups,
    total,
    variable,
    wait_until_gone,
)
from tests.launchers.ray.test_bundles import sharing
from tests.ray_fixtures import connect
from tests.support import wait_until

pytestmark = [pytest.mark.xdist_group("ray-hosts"), pytest.mark.long]

#: Only declared to Ray: no host has them, so that ranks compute on CPUs everywhere.
GPUS = ("GPU-5ebe6c1d", "97", "92")
VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
HEARTBEAT = 2
QUICK = Timeouts(heartbeat=HEARTBEAT)


@pytest.fixture(scope="module")
def cluster(make_cluster):
    cluster = make_cluster(
        {
            "ant": (
                ["--num-cpus=3", "--num-gpus=3"],
                dict.fromkeys(VISIBLE, ",".join(GPUS)) | {"NCCL_IB_HCA": "mlx_a"},
            ),
            "bee": (["--num-cpus=3", "--num-gpus=0"], {"NCCL_IB_HCA": "mlx_b"}),
        }
    )
    connect(cluster.address)
    yield cluster
    ray.shutdown()


@pytest.fixture(scope="module")
def warm(cluster):
    with Ray() as launcher:
        yield launcher


@pytest.fixture
def spread(warm):
    return sharing(warm, ranks_per_node=1)


def cpu(*args, **kwargs):
    return GroupSpec(*args, device="cpu", **kwargs)


def ranks_on(group, node):
    return [rank for rank in group.status().ranks if rank.host == node.name]


def on(node):
    (found,) = (n["NodeID"] for n in ray.nodes() if n["NodeManagerAddress"] == node.address)
    return NodeAffinitySchedulingStrategy(found, soft=False)


def test_tensor_parallel_groups_stay_on_a_node_and_sums_cross_nodes(cluster, warm):
    def whereabouts(ctx):
        return socket.gethostname(), ctx.local_rank, os.environ["LOCAL_WORLD_SIZE"]

    with coordinator.start_blocking(
        cpu(tensor_parallel=2, pipeline_parallel=2), launcher=warm
    ) as group:
        assert group.call(total) == [10] * 4
        assert group.call(
            lambda ctx: ctx.peers.call(3 - ctx.rank, lambda peer: peer.rank).result()
        ) == [3, 2, 1, 0]
        found = group.call(whereabouts)
        hosts = [rank.host for rank in group.status().ranks]
    first, second = hosts[0], hosts[2]
    assert {first, second} == {"ant", "bee"}
    assert found == [(first, 0, "2"), (first, 1, "2"), (second, 0, "2"), (second, 1, "2")]


def test_a_drain_and_a_close_wait_for_messages_between_nodes(cluster, spread, tmp_path):
    with coordinator.start_blocking(cpu(2), worker=Station, launcher=spread) as group:
        assert {rank.host for rank in group.status().ranks} == {"ant", "bee"}
        assert group.call("ask") == [2.0, 4.0]
        group.options(ranks=[0]).call("hop", 199, None)
        group.drain()
        assert group.call(lambda ctx: len(ctx.worker.hops)) == [100, 100]
        ant, bee = cluster.nodes
        with ant.firewall(bee.address):  # What is sent meanwhile arrives late, and once.
            group.options(ranks=[0]).call("hop", 199, tmp_path)
    assert (tmp_path / "end").read_text() == "200"


SCRIPT = """
import os, socket, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(int(open(sys.argv[1]).read())))
print(socket.gethostname(), os.environ["LOCAL_RANK"], int(total), flush=True)
dist.barrier()
if socket.gethostname() == "bee" and os.environ["LOCAL_RANK"] == "1":
    sys.exit(3)
dist.barrier()
"""


def test_a_torchrun_script_runs_across_nodes_and_its_failure_names_the_host(cluster, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "data").write_text("5")
    options = f"--ray {cluster.address} --nnodes 2 --nproc-per-node 2 --device cpu train.py data"
    command = [sys.executable, "-m", "coordinator", "run", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    for line in ("ant 0 20", "ant 1 20", "bee 0 20", "bee 1 20"):
        assert line in done.stdout, done.stderr
    assert done.returncode == 1
    assert re.search(r"on bee.*status 3", done.stderr), done.stderr
    wait_until(lambda: not live_placement_groups())


def test_the_routable_address_is_used_though_names_resolve_to_loopback(cluster, spread):
    with coordinator.start_blocking(cpu(2), launcher=spread) as group:
        assert (
            group.call(lambda ctx: socket.gethostbyname(socket.gethostname())) == ["127.0.1.1"] * 2
        )
        assert group.call(variable, "GLOO_SOCKET_IFNAME") == ["eth0"] * 2
        assert group.call(variable, "MASTER_ADDR")[0] in [node.address for node in cluster.nodes]


def test_a_node_known_by_a_name_that_resolves_to_loopback_or_late_is_still_reached(cluster):
    node, head = cluster.nodes[0], cluster.head.address

    def find():
        def publish():
            with open("/etc/hosts", "a") as hosts:
                hosts.write(f"{head} late-head\n")

        threading.Timer(0.3, publish).start()
        return routable_address("ant", ["late-head"]), routable_address("unknown", [head])

    found = ray.remote(find).options(scheduling_strategy=on(node)).remote()
    assert ray.get(found, timeout=60) == (node.address, node.address)


def test_a_difference_between_hosts_is_a_mismatch_that_says_who_holds_what(spread):
    def pretend(ctx):
        import torch

        if socket.gethostname() == "bee":
            torch.__version__ = "1.0.0"

    error = failure(cpu(2), launcher=spread, phases=[Phase("pretend", pretend, before="preflight")])
    assert (error.kind, error.phase) == ("mismatch", "preflight")
    assert "1.0.0 on rank" in str(error)


def test_env_is_forwarded_and_each_hosts_own_settings_stay(spread, monkeypatch):
    monkeypatch.setenv("NCCL_IB_HCA", "the caller's")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with coordinator.start_blocking(
        cpu(2, env=lambda rank: {"SEAT": str(rank)}), launcher=spread
    ) as group:
        assert group.call(variable, "SEAT") == ["0", "1"]
        assert sorted(group.call(variable, "NCCL_IB_HCA")) == ["mlx_a", "mlx_b"]
        assert group.call(variable, "CUDA_VISIBLE_DEVICES") == ["", ""]


def test_a_firewall_before_the_store_names_both_ends_and_another_interface_avoids_it(
    cluster, spread
):
    ant, bee = cluster.nodes
    with ant.firewall(bee.address):
        error = failure(cpu(2, timeouts=QUICK), launcher=spread)
        with coordinator.start_blocking(cpu(2, interface="fast0"), launcher=spread) as group:
            assert group.call(total) == [3, 3]
    assert error.kind == "unreachable"
    assert error.phase in ("launch", "preflight")
    assert f"{ant.address}:" in str(error) or f"{bee.address}:" in str(error)
    assert ant.address in str(error) and bee.address in str(error)


def test_a_firewall_between_one_pair_of_three_hosts_names_that_pair(cluster, spread):
    ant, bee = cluster.nodes
    with ant.firewall(bee.address):
        error = failure(cpu(3, driver_rank=0, timeouts=QUICK), launcher=spread)
    assert (error.kind, error.phase, error.ranks) == ("unreachable", "preflight", (1, 2))
    assert f"ant ({ant.address}) can't reach bee at {bee.address}:" in str(error)
    with coordinator.start_blocking(cpu(3, driver_rank=0), launcher=spread) as group:
        assert group.status().ranks[0].host == "head"
        assert group.call(total) == [6, 6, 6]


def test_ranks_see_exactly_the_gpus_that_ray_reserved_as_opaque_entries(warm):
    other = ray.util.placement_group([{"GPU": 1}])
    assert other.wait(30)
    try:
        with coordinator.start_blocking(GroupSpec(2), launcher=warm) as group:
            first, second = group.call(variable, "CUDA_VISIBLE_DEVICES")
            assert group.call(variable, "HIP_VISIBLE_DEVICES") == [first, first]
    finally:
        ray.util.remove_placement_group(other)
    assert first == second
    assert sorted(first.split(",")) == sorted(GPUS[1:])


def gpus_seen(spec, launcher):
    with coordinator.start_blocking(spec, launcher=launcher) as group:
        (visible,) = set(group.call(variable, "CUDA_VISIBLE_DEVICES"))
    assert set(visible.split(",")) <= set(GPUS)
    return visible.split(",")


@pytest.mark.parametrize(("ranks", "gpus"), [(2, 2), (4, 2)])
def test_ranks_that_may_share_gpus_see_each_once_and_share_only_if_they_must(warm, ranks, gpus):
    seen = gpus_seen(GroupSpec(ranks, share_gpus=True), warm)
    assert len(seen) == len(set(seen)) == gpus


def test_ranks_get_the_gpus_of_the_bundles_that_they_are_given_in_that_order(warm):
    reserved = ray.util.placement_group([{"CPU": 1}, {"GPU": 1}, {"GPU": 2}])

    def given(*bundles):
        return sharing(warm, placement_group=reserved, bundles=bundles)

    try:
        (single,) = gpus_seen(GroupSpec(1), given(1))
        seen = gpus_seen(GroupSpec(3), given(2, 2, 1))
        assert (sorted(seen), seen[2]) == (sorted(GPUS), single)
        assert gpus_seen(GroupSpec(3, share_gpus=True), given(2, 2, 2)) == seen[:2]
        with pytest.raises(SpecError, match="has 1 GPU: it needs one for each rank, unless share_"):
            coordinator.start_blocking(GroupSpec(2), launcher=given(1, 1))
        with pytest.raises(SpecError, match="no GPU for rank 1"):
            coordinator.start_blocking(GroupSpec(2), launcher=given(1, 0))
    finally:
        ray.util.remove_placement_group(reserved)


def test_two_ranks_on_one_gpu_are_refused_before_any_rank_starts_unless_they_may_share(warm):
    halves = ray.util.placement_group([{"GPU": 0.5}] * 2)
    try:
        launcher = sharing(warm, placement_group=halves)
        error = failure(GroupSpec(2), launcher=launcher)
        assert len(gpus_seen(GroupSpec(2, share_gpus=True), launcher)) == 1
    finally:
        ray.util.remove_placement_group(halves)
    assert (error.kind, error.phase, error.ranks) == ("placement", "launch", (0, 1))
    assert "the same GPU" in error.summary and "share_gpus" in error.summary


def test_fewer_gpus_than_ranks_is_announced_and_then_a_placement_error_by_node(warm):
    events = []
    spec = GroupSpec(4, device="cuda", timeouts=Timeouts(phases={"launch": 2.5}))
    error = failure(spec, launcher=warm, on_event=events.append)
    assert (error.kind, error.phase) == ("placement", "launch")
    for text in ("asked for 2 x (2 GPU)", "of 3 GPU", "bee has 0 of 0 GPU", "share_gpus=True"):
        assert text in str(error)
        assert any(text in event.message for event in events if event.kind == "waiting")
    assert not live_placement_groups()


def test_the_driver_ranks_bundle_must_be_on_the_callers_node(warm):
    elsewhere = ray.util.placement_group([{"CPU": 1}] * 2)
    try:
        error = failure(cpu(2, driver_rank=0), launcher=sharing(warm, placement_group=elsewhere))
    finally:
        ray.util.remove_placement_group(elsewhere)
    assert error.kind == "placement"
    assert "not on the caller's node" in error.summary


def test_an_actor_can_be_a_rank_beside_another_nodes_and_brings_its_gpu_to_a_group_of_its_own(warm):
    @ray.remote(num_gpus=1, num_cpus=0)
    class Trainer:
        def train(self):
            with coordinator.start_blocking(GroupSpec(3, driver_rank=1), launcher=Ray()) as group:
                identity = group._coordinator.hosts.hosted.runtime.identity
                return identity.gpu, group.call(variable, "CUDA_VISIBLE_DEVICES")

    launcher = RayActors([trainer := Trainer.remote()])
    launcher._pool = warm._agents()
    with coordinator.start_blocking(cpu(2, driver_rank=0), launcher=launcher) as group:
        assert [rank.host for rank in group.status().ranks] == ["head", "ant"]
        for host in group._coordinator.plan.lease.hosts:  # The store starts with these variables.
            assert not any(map(host.environ.get, VISIBLE))
        assert group.call(total) == [3, 3]

    index, (first, own, last) = ray.get(trainer.train.remote(), timeout=120)
    ray.kill(trainer)
    assert first == last
    assert sorted(first.split(",")) == sorted(GPUS)
    assert (index, first.split(",")[1]) == (0, own)


def test_a_cut_off_node_is_unreachable_and_its_ranks_end_themselves(cluster, spread):
    ant, bee = cluster.nodes
    group = coordinator.start_blocking(cpu(2, timeouts=QUICK), launcher=spread)
    ((near,), (far,)) = ranks_on(group, ant), ranks_on(group, bee)
    with bee.firewall(cluster.head.address, ant.address):
        with pytest.raises(GroupError) as caught:
            group.call(total)
        assert is_gone(near.pid)
        wait_until_gone([far.pid])
    assert (caught.value.kind, caught.value.host, caught.value.ranks) == (
        "unreachable",
        "bee",
        (far.rank,),
    )


def test_a_frozen_node_is_unreachable_long_before_ray_notices(cluster, spread):
    bee = cluster.nodes[1]
    group = coordinator.start_blocking(cpu(2, timeouts=QUICK), launcher=spread)
    (far,) = ranks_on(group, bee)
    with bee.frozen():
        with pytest.raises(GroupError) as caught:
            group.wait()
        assert all(node["Alive"] for node in ray.nodes())
    assert (caught.value.kind, caught.value.host, caught.value.ranks) == (
        "unreachable",
        "bee",
        (far.rank,),
    )
    wait_until_gone([far.pid])
    assert not live_placement_groups()
