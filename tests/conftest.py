import os
import secrets
import subprocess
import sys

import pytest

from coordinator import Hosts, Local
from tests.contract import launchers
from tests.support import ROOT, free_address

# The tests use CPU tensors under device="auto", so GPUs are hidden from all but those that ask.
os.environ.setdefault("TESTS_VISIBLE_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

pytest_plugins = ["pytester", "tests.ray_fixtures", "tests.selection"]


@pytest.fixture(scope="session")
def local():
    """A warm launcher. Ranks import test modules, so it has pytest loaded."""
    with Local(preload=("pytest",)) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def compiling():
    """A warm launcher for DDP, DTensor and functional collectives, which import torch's compiler.

    On `local`, every rank would spend as long on that import as on torch itself.
    """
    with Local(preload=("pytest", "torch._dynamo")) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    """A warm launcher, and a second node that has run `coordinator join`."""
    (token := tmp_path_factory.mktemp("hosts") / "token").write_text(secrets.token_hex())
    address = free_address()
    join = [sys.executable, "-m", "coordinator", "join", address, "--token-file", token]
    with subprocess.Popen(join, cwd=ROOT, stdin=subprocess.DEVNULL) as node:
        try:
            with Hosts(address, 2, token_file=token, preload=("pytest",)) as launcher:
                yield launcher
        finally:
            node.kill()


@pytest.fixture(scope="session")
def coordinator_launcher(local):
    """`start_group` and the `ranks` mark share the suite's one warm launcher."""
    return local


@pytest.fixture(params=launchers.ALL)
def launcher_kind(request):
    return request.param


@pytest.fixture
def launcher(request, launcher_kind):
    """`launcher(world_size)` gives a launcher of each kind in turn."""
    if launcher_kind == "actors":
        return request.getfixturevalue("ray_actors")
    warm = request.getfixturevalue("ray_launcher" if launcher_kind == "ray" else launcher_kind)
    return lambda world_size: warm
