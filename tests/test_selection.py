"""The suite's own plugin: what a run says that it left out, and how it deals out the rest."""

import pytest

from tests.support import ROOT

SUITE = """
import os, pytest

@pytest.fixture(scope="module")
def server():
    with open("starts", "a") as file:
        print("server", file=file)

@pytest.fixture(scope="session")
def ray_shared():
    with open("starts", "a") as file:
        print("cluster", file=file)

@pytest.mark.parametrize("number", range(6))
def test_served(server, number): ...

@pytest.mark.parametrize("launcher_kind", ["ray", "actors"] * 3)
def test_on_ray(request, launcher_kind):
    request.getfixturevalue("ray_shared")

@pytest.mark.parametrize("reason", ["needs a GPU", "needs root", "needs a GPU"])
def test_skipped(reason):
    pytest.skip(reason)

@pytest.mark.long
@pytest.mark.parametrize("size", [100, 1000])
def test_larger(size): ...
"""
SKIPS = ["*= tests that did not run =*", "2 skipped: needs a GPU", "1 skipped: needs root"]


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\nmarkers = long")
    # The plugin groups tests only by the fixtures of modules whose names begin with "tests.".
    pytester.makepyfile(test_suite="__name__ = 'tests.suite'" + SUITE)
    return lambda *options: pytester.runpytest_subprocess("-p", "tests.selection", *options)


def test_workers_start_a_shared_fixture_once_and_the_run_counts_what_it_left_out(run, pytester):
    result = run("-p", "xdist.plugin", "-n", "2", "--dist", "loadgroup")
    result.assert_outcomes(passed=12, skipped=3)
    result.stdout.fnmatch_lines([*SKIPS, "2 left out: *add --long"], consecutive=True)
    assert sorted((pytester.path / "starts").read_text().split()) == ["cluster", "server"]


def test_the_option_long_leaves_nothing_out(run):
    result = run("--long")
    result.assert_outcomes(passed=14, skipped=3)
    result.stdout.fnmatch_lines(SKIPS, consecutive=True)
    result.stdout.no_fnmatch_line("*left out*")
