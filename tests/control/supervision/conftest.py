import pytest


@pytest.fixture(autouse=True)
def one_template(monkeypatch):
    """A lone rank would get more threads than a pair, and so need a template of its own."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
