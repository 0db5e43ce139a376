import os

import pytest

from coordinator import Local

# The tests use CPU tensors under device="auto", so GPUs are hidden from all but those that ask.
os.environ.setdefault("TESTS_VISIBLE_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

pytest_plugins = ["pytester", "tests.ray_fixtures"]


@pytest.fixture(scope="session")
def local():
    """A warm launcher. Ranks import test modules, so it has pytest loaded."""
    with Local(preload=("pytest",)) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def coordinator_launcher(local):
    """`start_group` and the `ranks` mark share the suite's one warm launcher."""
    return local


@pytest.fixture(params=["local", "ray", "actors"])
def launcher_kind(request):
    return request.param


@pytest.fixture
def launcher(request, launcher_kind):
    """`launcher(world_size)` gives a launcher of each kind in turn."""
    if launcher_kind == "actors":
        return request.getfixturevalue("ray_actors")
    warm = request.getfixturevalue("local" if launcher_kind == "local" else "ray_launcher")
    return lambda world_size: warm
