import textwrap

import pytest


@pytest.fixture(autouse=True)
def pythons_own_debugger(monkeypatch):
    """An earlier test's `ray.init` sets this for good, and the commands would inherit it."""
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))

    return write
