import pytest

from tests.cli.job.conftest import pythons_own_debugger, write

__all__ = ["pythons_own_debugger", "write"]


@pytest.fixture
def gate(tmp_path):
    """Ranks go on once this file exists."""
    return tmp_path / "gate"
