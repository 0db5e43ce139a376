"""A cluster that has only IPv6, and that loses first a node and then its head."""

import json

import pytest

import coordinator
from coordinator import GroupError, GroupSpec, Ray
from tests.launchers.ray.support import is_gone, program, total, variable, wait_until_gone


@pytest.fixture(scope="module")
def cluster(make_cluster):
    node = (["--num-cpus=1", "--num-gpus=0"], {})
    return make_cluster({"ant": node, "bee": node}, ipv6=True)


def test_a_group_runs_over_ipv6_and_a_node_that_dies_is_unreachable(cluster):
    group = coordinator.start_blocking(GroupSpec(2), launcher=Ray(cluster.address))
    assert group.call(total) == [3, 3]
    assert group.call(variable, "MASTER_ADDR")[0].startswith("fd77:")
    ranks = {rank.host: rank for rank in group.status().ranks}
    cluster.nodes[1].kill()
    with pytest.raises(GroupError) as caught:
        group.call(total)
    error = caught.value
    assert (error.kind, error.host, error.ranks) == ("unreachable", "bee", (ranks["bee"].rank,))
    assert is_gone(ranks["ant"].pid)
    assert any("OOMKilled" in hint for hint in error.hints)


def test_the_loss_of_rays_head_is_an_error_before_ray_ends_the_caller(cluster):
    source = """
        import json, sys, ray, coordinator
        out, sys.stdout = sys.stdout, sys.stderr  # Ray prints the death of a node to every driver.
        ray.init(sys.argv[1], log_to_driver=False)
        ant = {"node:" + sys.argv[2]: 0.01}
        spec = coordinator.GroupSpec(1, timeouts=coordinator.Timeouts(heartbeat=2))
        group = coordinator.start_blocking(spec, launcher=coordinator.Ray(resources_per_rank=ant))
        print(group.status().ranks[0].pid, file=out, flush=True)
        try:
            group.wait()
        except coordinator.GroupError as error:
            print(json.dumps(error.to_dict()), file=out, flush=True)
    """
    with program(cluster.address, cluster.nodes[0].address, source=source) as caller:
        line = caller.stdout.readline()
        assert line, caller.stderr.read()
        pid = int(line)
        (server,) = (p for p in cluster.head.processes() if p.name() == "gcs_server")
        server.kill()
        report = json.loads(caller.stdout.readline())
        wait_until_gone([pid], limit=0)
    assert (report["kind"], report["ranks"]) == ("unreachable", [])
    assert f"Ray's head at {cluster.address} is gone" in report["summary"]
