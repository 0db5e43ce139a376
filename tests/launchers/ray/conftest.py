import contextlib

import pytest

from tests.launchers.ray.cluster import Cluster
from tests.machines import why_not


@pytest.fixture(scope="module")
def make_cluster(ray_namespace, ray_shared):
    """Starts a cluster of several nodes, which lasts for the module."""
    if reason := why_not(ray_namespace):
        pytest.skip(reason)
    with ray_namespace.entered(), contextlib.ExitStack() as stack:
        ray_shared.disconnect()
        yield lambda *args, **kwargs: stack.enter_context(
            contextlib.closing(Cluster(*args, **kwargs))
        )
