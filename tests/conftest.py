import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator import Hosts, Local
from tests.support import ROOT, free_address

# The tests use CPU tensors under device="auto", so GPUs are hidden from all but those that ask.
os.environ.setdefault("TESTS_VISIBLE_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

pytest_plugins = ["pytester", "tests.ray_fixtures"]

#: What `--fast` runs: all that is pure, and real groups on `Local` for the main paths.
FAST = (
    *("model", "diagnosis", "protocol", "wire", "system", "testing/simulator", "service/config"),
    *("contract/test_group.py", "contract/test_faults.py", "contract/test_messages.py"),
    *("control/api/test_calls.py", "test_layout.py"),
)
#: Long tests whose main paths shorter ones cover. They run only with FULL_MATRIX.
LONG = (
    "test_the_pods_commands_and_configuration_bring_up_a_service_",
    "test_the_same_fault_under_the_coordinator_",
    "test_three_ranks_say_what_one_plain_process_says",
    "test_forty_groups_leave_descriptors_threads_and_memory_flat",
    "test_80_ms_among_50_is_named_within_60_steps[hosts",
    "test_after_a_node_is_lost_its_weights_are_built_on_another",
    "test_random_faults_against_",
    "test_one_option_runs_the_same_tests_on_ray",
    "test_plain_ray_is_still_blocked_",
    "test_an_even_job_under_load_names_nobody_in_10_runs",
    "test_the_trainer_learns_just_the_same_when_the_rollout_dies",
    "test_it_covers_every_host_and_works_from_a_node_that_joined[ray",
    "test_it_covers_every_host_and_works_from_a_node_that_joined[actors",
    "test_weights_are_built_once_through_takeovers_and_a_replacement[ray",
)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="a quick share, without Ray or models")
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("fast") and collection_path.is_file():
        paths = (Path(__file__).parent / each for each in FAST)
        return not any(map(collection_path.is_relative_to, paths)) or None
    return None


def _further_launchers(items):
    """A case that is written for several remote launchers runs on one. They take turns."""
    cases = {}
    for item in items:
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        if params.pop("launcher_kind", "local") != "local" and not item.name.startswith(LONG):
            cases.setdefault((item.path, item.originalname, repr(params)), []).append(item)
    return [
        item
        for turn, variants in enumerate(cases.values())
        for item in variants
        if item is not variants[turn % len(variants)]
    ]


def pytest_collection_modifyitems(config, items):
    def needs_ray(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("launcher_kind", "local") != "local"

    spare = [] if os.getenv("FULL_MATRIX") else _further_launchers(items)
    for item in items:
        if item in spare or (item.name.startswith(LONG) and not os.getenv("FULL_MATRIX")):
            item.add_marker(pytest.mark.skip("long, or run on other launchers; set FULL_MATRIX=1"))
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=list(filter(needs_ray, items)))
        items[:] = [item for item in items if not needs_ray(item)]


@pytest.fixture(scope="session")
def local():
    """A warm launcher. Ranks import test modules, so it has pytest loaded."""
    with Local(preload=("pytest",)) as launcher:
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


@pytest.fixture(params=["local", "hosts", "ray", "actors"])
def launcher_kind(request):
    return request.param


@pytest.fixture
def launcher(request, launcher_kind):
    """`launcher(world_size)` gives a launcher of each kind in turn."""
    if launcher_kind == "actors":
        return request.getfixturevalue("ray_actors")
    warm = request.getfixturevalue("ray_launcher" if launcher_kind == "ray" else launcher_kind)
    return lambda world_size: warm
