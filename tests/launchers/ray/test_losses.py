"""A cluster that has only IPv6. Each test takes a node from it, and the last one its head."""

import contextlib
import json
import re
import time
from functools import partial

import pytest
import ray
from ray.core.generated import autoscaler_pb2

import coordinator
from coordinator import GroupSpec, Ray, Supervisor, Timeouts
from coordinator.launchers.ray import actor_pool
from coordinator.launchers.ray.bundles.lease import BundleLease
from tests.control.supervision.support import Model, noted
from tests.launchers.ray.support import (
    failure,
    is_gone,
    live_actors,
    live_placement_groups,
    program,
    total,
    variable,
    wait_until_gone,
)
from tests.ray_fixtures import connect
from tests.support import Events, wait_until

pytestmark = pytest.mark.xdist_group("ray-losses")

ONE = GroupSpec(1, device="cpu")


@pytest.fixture(scope="module")
def cluster(make_cluster):
    node = (["--num-cpus=1", "--num-gpus=0"], {})
    cluster = make_cluster({"ant": node, "bee": node, "cat": node}, ipv6=True)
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


@pytest.mark.long
async def test_a_node_that_dies_is_unreachable_and_its_weights_are_built_on_another(
    cluster, tmp_path
):
    worker = partial(Model, log=(log := tmp_path / "log"))
    async with Supervisor(GroupSpec(2), worker=worker, launcher=Ray(), standby=1) as supervisor:
        group = await supervisor.ready(standby=True)
        assert (await group.call(variable, "MASTER_ADDR"))[0].startswith("fd77:")
        near, far = supervisor.status().ranks
        assert [rank.host for rank in supervisor.standbys[0].ranks] == [near.host, far.host]
        (lost,) = (node for node in cluster.nodes if node.name == far.host)
        lost.kill()
        with pytest.raises(coordinator.GroupError) as caught:
            await group.wait()
        error = caught.value
        assert (error.kind, error.host, error.ranks) == ("unreachable", far.host, (1,))
        assert any("OOMKilled" in hint for hint in error.hints)
        assert is_gone(near.pid)

        assert await supervisor.options(retries=3).call("total") == [3, 3]
        await supervisor.ready(standby=True)
        assert lost.name not in [rank.host for rank in supervisor.status().ranks]
        assert noted(log).count("1 v1") == 2
    assert not live_placement_groups()


@pytest.mark.long
def test_a_preemption_is_a_notice_later_starts_avoid_the_node_and_an_idle_node_can_go(
    cluster, monkeypatch
):
    events = Events()
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(Ray())
        actors = live_actors()
        group = stack.enter_context(
            coordinator.start_blocking(ONE, launcher=launcher, on_event=events)
        )
        doomed, (actor,) = group.status().ranks[0].host, live_actors() - actors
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

        everywhere = GroupSpec(3, device="cpu", timeouts=Timeouts(phases={"launch": 2}))
        assert f"Ray is draining {doomed}" in failure(everywhere, launcher=launcher).summary

        monkeypatch.setattr(actor_pool, "IDLE_LIMIT", 0.5)
        with coordinator.start_blocking(ONE, launcher=launcher) as again:
            other = again.status().ranks[0].host
            assert other != doomed
            assert not drain(other, "IDLE_TERMINATION")

        errors = [failure(ONE, launcher=Ray(placement_group=there))]
        # As when the notice comes between our look at the nodes and our actor's start.
        checks = [BundleLease._check_nodes, lambda *_: None]
        monkeypatch.setattr(BundleLease, "_check_nodes", lambda *args: checks.pop()(*args))
        errors.append(failure(ONE, launcher=Ray(placement_group=there)))
        wait_until(lambda: drain(other, "IDLE_TERMINATION"))  # The launcher is still held.
    for error in errors:
        assert (error.kind, error.ranks) == ("placement", (0,))
        assert f"Ray is draining {doomed}, the node for rank 0" in error.summary
        assert "rank-coordinator" not in str(error)
    assert len(events.of("notice")) == 1


@pytest.mark.long
def test_the_loss_of_rays_head_is_an_error_before_ray_ends_the_caller(cluster):
    ray.shutdown()
    source = """
        import json, sys, ray, coordinator
        out, sys.stdout = sys.stdout, sys.stderr  # Ray prints the death of a node to every driver.
        ray.init(sys.argv[1], log_to_driver=False)
        launcher = coordinator.Ray(resources_per_rank={"CPU": 0, "node:__internal_head__": 0.01})
        spec = coordinator.GroupSpec(1, timeouts=coordinator.Timeouts(heartbeat=2))
        group = coordinator.start_blocking(spec, launcher=launcher)
        print(group.status().ranks[0].pid, file=out, flush=True)
        try:
            group.wait()
        except coordinator.GroupError as error:
            print(json.dumps(error.to_dict()), file=out, flush=True)
    """
    with program(cluster.address, source=source) as caller:
        line = caller.stdout.readline()
        assert line, caller.stderr.read()
        pid = int(line)
        (server,) = (p for p in cluster.head.processes() if p.name() == "gcs_server")
        server.parent().suspend()  # Or `ray start` would end the rest of that node, and the rank.
        server.kill()
        report = json.loads(caller.stdout.readline())
        wait_until_gone([pid], limit=0)
    assert (report["kind"], report["ranks"]) == ("unreachable", [])
    assert f"Ray's head at {cluster.address} is gone" in report["summary"]
