"""Tests against real vLLM, in the environment that `setup.sh` makes."""

import importlib.util

import pytest

from tests.vllm.lane.programs import Sandbox


def pytest_collection_modifyitems(items):
    for item in items:
        if "/vllm/lane/" in str(item.path):
            item.add_marker(pytest.mark.timeout(900))
            if importlib.util.find_spec("vllm") is None:
                item.add_marker(pytest.mark.skip(reason="needs vLLM; run .ci/lane vllm"))


@pytest.fixture(scope="session")
def vllm_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("vllm-cache")


@pytest.fixture
def sandbox(vllm_cache):
    """Every test also checks that it leaves no process, and nothing in /dev/shm."""
    with Sandbox(vllm_cache) as made:
        yield made
        made.check_nothing_is_left()


@pytest.fixture(scope="session")
def expected(vllm_cache):
    """The greedy tokens under vLLM's own executor."""
    with Sandbox(vllm_cache) as made, made.llm(distributed_executor_backend="mp") as llm:
        return llm.ask("generate()")
