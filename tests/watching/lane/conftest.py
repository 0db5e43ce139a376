"""The watch around real launchers and servers, which can reach nothing but loopback."""

import pytest

from tests.vllm.lane.programs import Sandbox


def pytest_collection_modifyitems(items):
    for item in items:
        if "/watching/lane/" in str(item.path):
            item.add_marker(pytest.mark.timeout(1200))


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as made:
        yield made
