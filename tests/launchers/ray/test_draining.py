"""Nodes that Ray removes. Each test has nodes of its own, told apart by a resource."""

import contextlib
import re
import time

import pytest
import ray
from ray.core.generated import autoscaler_pb2

import coordinator
from coordinator import GroupSpec, Ray, Timeouts
from coordinator.launchers.ray import actor_pool
from coordinator.launchers.ray.bundles.lease import BundleLease
from tests.launchers.ray.support import failure, live_actors, total
from tests.ray_fixtures import connect
from tests.support import Events, wait_until

ONE = GroupSpec(1, device="cpu")


@pytest.fixture(scope="module", autouse=True)
def cluster(make_cluster):
    def node(resource):
        return ["--num-cpus=2", "--num-gpus=0", f'--resources={{"{resource}": 2}}'], {}

    cluster = make_cluster({"ant": node("spot"), "bee": node("spot"), "cat": node("spare")})
    connect(cluster.address)
    yield cluster
    ray.shutdown()


def node_named(name):
    (node,) = (node for node in ray.nodes() if node["NodeManagerHostname"] == name)
    return node


def drain(name, reason, deadline=0):
    """Whether the node accepts it. This is the request that Ray's autoscaler makes."""
    code = autoscaler_pb2.DrainNodeReason.Value(f"DRAIN_NODE_REASON_{reason}")
    head = ray._private.worker.global_worker.gcs_client
    return head.drain_node(node_named(name)["NodeID"], code, "a test", int(deadline * 1000))[0]


def test_a_preemption_is_a_notice_and_later_starts_avoid_the_node_or_name_it(monkeypatch):
    events = Events()
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(Ray(resources_per_rank={"spot": 1}))
        group = stack.enter_context(
            coordinator.start_blocking(ONE, launcher=launcher, on_event=events)
        )
        doomed, (actor,) = group.status().ranks[0].host, live_actors()
        there = ray.util.placement_group([{f"node:{node_named(doomed)['NodeManagerAddress']}": 1}])
        stack.callback(ray.util.remove_placement_group, there)
        assert there.wait(30)
        assert drain(doomed, "PREEMPTION", time.time() + 600)
        (notice,) = events.wait_for("notice")
        expected = rf"Ray is draining {doomed} \(rank 0\), which may be removed in \d+ s"
        assert re.fullmatch(expected, notice.message)
        assert group.call(total) == [1]
        group.close()
        wait_until(lambda: actor not in live_actors(), actor_pool.IDLE_LIMIT / 2)

        with coordinator.start_blocking(ONE, launcher=launcher) as again:
            assert {again.status().ranks[0].host, doomed} == {"ant", "bee"}
        both = GroupSpec(3, device="cpu", timeouts=Timeouts(phases={"launch": 2}))
        assert f"Ray is draining {doomed}" in failure(both, launcher=launcher).summary

        errors = [failure(ONE, launcher=Ray(placement_group=there))]
        # As when the notice comes between our look at the nodes and our actor's start.
        checks = [BundleLease._check_nodes, lambda *_: None]
        monkeypatch.setattr(BundleLease, "_check_nodes", lambda *args: checks.pop()(*args))
        errors.append(failure(ONE, launcher=Ray(placement_group=there)))
    for error in errors:
        assert (error.kind, error.ranks) == ("placement", (0,))
        assert f"Ray is draining {doomed}, the node for rank 0" in error.summary
        assert "rank-coordinator" not in str(error)
    assert len(events.of("notice")) == 1


def test_a_held_launcher_without_a_group_lets_its_nodes_scale_down(monkeypatch):
    monkeypatch.setattr(actor_pool, "IDLE_LIMIT", 0.5)
    with Ray(resources_per_rank={"spare": 1}) as launcher:
        with coordinator.start_blocking(ONE, launcher=launcher):
            assert not drain("cat", "IDLE_TERMINATION")
        wait_until(lambda: drain("cat", "IDLE_TERMINATION"))
