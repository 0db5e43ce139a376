"""The `start_group` fixture, and the plugin beside other plugins."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.testing.suites import not_passed, run_suite

SUITE = """
import os
import psutil, pytest
from coordinator import GroupError, GroupSpec, SpecError
from coordinator.testing import Fault

seen = {}

class Worker:
    def __init__(self, ctx, note=None):
        self.ctx, self.note = ctx, note
    def parent(self):
        return os.getppid()
    def close(self):
        if self.note:
            self.note.with_suffix(f".{self.ctx.rank}").touch()

def gone(pids):
    return bool(pids) and not any(map(psutil.pid_exists, pids))

async def test_left_open(start_group, tmp_path):
    note = seen["note"] = tmp_path / "closed"
    group = await start_group(GroupSpec(2), worker=lambda ctx: Worker(ctx, note))
    seen["pids"] = [rank.pid for rank in group.status().ranks]
    seen["agent"] = await group.call("parent")

def test_it_was_closed(start_group):
    assert gone(seen["pids"])
    assert len(list(seen["note"].parent.glob("closed.*"))) == 2

def test_launcher_is_warm(start_group):
    with start_group.blocking(GroupSpec(2), worker=Worker) as group:
        assert group.call("parent") == seen["agent"]

async def test_fails_with_a_busy_group(start_group):
    group = await start_group(GroupSpec(2), faults=[Fault("hang", call="never")])
    seen["pids"] = [rank.pid for rank in group.status().ranks]
    group.submit(lambda ctx: __import__("time").sleep(1000))
    raise KeyError("the test's own")

def test_it_was_aborted():
    assert gone(seen["pids"])

async def test_fault(start_group):
    with pytest.raises(GroupError) as caught:
        await start_group(GroupSpec(2), faults=[Fault("segfault", rank=1, phase="warmup")])
    assert (caught.value.ranks, caught.value.phase) == ((1,), "warmup")

async def test_fault_in_close(start_group):
    await start_group(GroupSpec(1), faults=[Fault("slow", phase="close", seconds=0)])

async def test_unfired(start_group):
    async with start_group(GroupSpec(1), worker=Worker, faults=[Fault("kill", call="typo")]) as g:
        await g.call("parent")

def test_never_started(start_group):
    start_group(GroupSpec(1), faults=[Fault("kill", phase="device")])

async def test_unseen_failure(start_group):
    group = await start_group(GroupSpec(1))
    group.submit(lambda ctx: 1 / 0)

@pytest.fixture
async def shared(start_group):
    async with start_group(GroupSpec(1), worker=Worker) as group:
        yield group
        await group.call("parent")

async def test_group_from_a_fixture(shared):
    assert await shared.call("parent")

@pytest.fixture
def armed(start_group):
    return start_group.blocking(GroupSpec(1), faults=[Fault("raise", call="typo")])

def test_unfired_in_a_fixture(armed): ...

def test_report(pytestconfig):
    print("agent", seen["agent"][0])
"""

#: What must work under every runner.
PORTABLE = """
import os
import pytest
from coordinator import GroupError, GroupSpec
from coordinator.testing import Fault

pytestmark = pytest.mark.{mark}

@pytest.fixture
def anyio_backend():
    return "asyncio"

class Worker:
    def __init__(self, ctx):
        self.rank = ctx.rank
    def who(self):
        return self.rank

async def test_fault(start_group):
    faults = [Fault("kill", rank=1, call="who", nth=2)]
    group = await start_group(GroupSpec(2), worker=Worker, faults=faults)
    assert await group.call("who") == [0, 1]
    with pytest.raises(GroupError) as caught:
        await group.call("who")
    assert caught.value.ranks == (1,)

@pytest.mark.ranks(2)
async def test_ranks(ctx):
    assert os.environ["RANK"] == str(ctx.rank)

@pytest.mark.ranks(2)
async def test_wrong(ctx):
    assert ctx.rank + 1 == 1

async def test_launcher(coordinator_launcher):
    print(type(coordinator_launcher).__name__)
"""
_reports = {}
#: These tests look at one run of `SUITE`, which a second worker would repeat.
one_run = pytest.mark.xdist_group("start_group")


@pytest.fixture
def reports(pytester):
    if not _reports:
        _reports.update(run_suite(pytester, SUITE, "--asyncio-mode=auto"))
    return _reports


@pytest.mark.parametrize(
    "name",
    [
        "test_left_open",
        "test_it_was_closed",
        "test_launcher_is_warm",
        "test_it_was_aborted",
        "test_fault",
        "test_fault_in_close",
        "test_group_from_a_fixture",
    ],
)
@one_run
def test_start_group_keeps_its_promises(reports, name):
    assert reports[name].outcome == "passed", reports[name].text


@pytest.mark.parametrize(
    ("name", "when"),
    [
        ("test_unfired", "call"),
        ("test_never_started", "call"),
        ("test_unfired_in_a_fixture", "teardown"),
    ],
)
@one_run
def test_a_fault_that_never_fired_fails_the_test(reports, name, when):
    assert reports[name][:2] == (when, "failed")
    assert re.search(r"a fault never fired: \w+ on rank 0 in (call typo|phase)", reports[name].text)


@one_run
def test_a_failure_that_the_test_never_saw_fails_it(reports):
    assert reports["test_unseen_failure"][:2] == ("call", "failed")
    assert "ZeroDivisionError" in reports["test_unseen_failure"].text


@one_run
def test_the_clean_up_does_not_hide_the_tests_own_failure(reports):
    report = reports["test_fails_with_a_busy_group"]
    assert report[:2] == ("call", "failed")
    assert "the test's own" in report.text
    assert "never fired" not in report.text


@one_run
def test_the_launcher_ends_with_the_session(reports):
    assert not psutil.pid_exists(int(reports["test_report"].stdout.split()[1]))


def check_portable(reports, launcher):
    failures = not_passed(reports)
    assert list(failures) == ["test_wrong"], failures
    assert len(reports) == 4
    assert re.search(r"rank 1 .* assert \(1 \+ 1\) == 1", failures["test_wrong"])
    assert reports["test_launcher"].stdout.strip() == launcher


@pytest.mark.long
def test_it_works_with_anyio_under_xdist_when_ranks_cannot_import_the_tests(pytester):
    options = ("-pno:asyncio", "-n1", "--import-mode=importlib", "-Wignore:Unknown conf")
    check_portable(run_suite(pytester, PORTABLE.format(mark="anyio"), *options), "Local")


@pytest.mark.parametrize("cluster", ["running", pytest.param("local", marks=pytest.mark.long)])
@pytest.mark.long
def test_one_option_runs_the_same_tests_on_ray(pytester, ray_network, ray_shared, cluster):
    option = f"--coordinator-ray={ray_shared.address if cluster == 'running' else cluster}"
    check_portable(run_suite(pytester, PORTABLE.format(mark="asyncio"), option), "Ray")


def test_a_suite_that_does_not_use_it_pays_nothing(pytester):
    suite = """
    import sys, threading, psutil

    def test_nothing_is_loaded(pytestconfig):
        assert pytestconfig.pluginmanager.has_plugin("coordinator")
        assert not {"torch", "ray", "cloudpickle", "coordinator.control"} & sys.modules.keys()
        assert not psutil.Process().children()
        assert threading.active_count() == 1
    """
    assert run_suite(pytester, suite)["test_nothing_is_loaded"].outcome == "passed"


def test_the_manuals_examples_pass(pytester):
    manual = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    reports = run_suite(pytester, "\n".join(examples))
    assert not not_passed(reports)
    assert len(reports) >= len(re.findall(r"def test_", manual)) >= 2


def test_a_project_without_any_configuration_gets_no_warning(tmp_path):
    (tmp_path / "test_plain.py").write_text("def test_plain(): pass")
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, "arning" in done.stdout) == (0, "", False), done.stdout
