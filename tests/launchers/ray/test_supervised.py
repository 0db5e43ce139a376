"""A supervisor whose groups fill all but one of a cluster's nodes."""

from functools import partial

import pytest
import ray

from coordinator import GroupSpec, Ray, Supervisor
from tests.control.supervision.support import Model, noted
from tests.launchers.ray.support import live_placement_groups
from tests.ray_fixtures import connect


@pytest.fixture(scope="module")
def cluster(make_cluster):
    node = (["--num-cpus=1", "--num-gpus=0"], {})
    cluster = make_cluster({"ant": node, "bee": node, "cat": node})
    connect(cluster.address)
    yield cluster
    ray.shutdown()


async def test_after_a_node_is_lost_its_weights_are_built_on_another(cluster, tmp_path):
    worker = partial(Model, log=(log := tmp_path / "log"))
    async with Supervisor(GroupSpec(2), worker=worker, launcher=Ray(), standby=1) as supervisor:
        await supervisor.ready(standby=True)
        hosts = [rank.host for rank in supervisor.status().ranks]
        assert [rank.host for rank in supervisor.standbys[0].ranks] == hosts
        (lost,) = (node for node in cluster.nodes if node.name == hosts[1])
        lost.kill()
        assert await supervisor.options(retries=3).call("total") == [3, 3]
        await supervisor.ready(standby=True)
        assert lost.name not in [rank.host for rank in supervisor.status().ranks]
        assert noted(log).count("1 v1") == 2
    assert not live_placement_groups()
