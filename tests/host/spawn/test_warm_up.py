"""`Local.warm_up`: the template imports while the caller is still busy."""

import os

import psutil
import pytest

import coordinator
from coordinator import GroupSpec, Local, SpecError
from tests.support import existing, wait_until, world_sum

NOTING = """
import os
SETTING = os.environ.get("SETTING")
with open(os.environ["IMPORTS"], "a") as file:
    print(os.getpid(), file=file)
"""


@pytest.fixture
def importers(tmp_path, monkeypatch):
    """Gives the pids that have imported the module `noting`."""
    (tmp_path / "noting.py").write_text(NOTING)
    (imports := tmp_path / "imports").touch()
    monkeypatch.setenv("IMPORTS", str(imports))
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: list(map(int, imports.read_text().split()))


def setting(ctx):
    import noting

    return noting.SETTING


@pytest.mark.parametrize(
    "wait", [pytest.param(True, marks=pytest.mark.long), False], ids=["imported", "still importing"]
)
def test_the_group_is_forked_from_the_template_that_was_started_early(importers, wait):
    spec = GroupSpec(2, env=lambda rank: {"SETTING": "early", "OWN": str(rank)})
    with Local(preload=["noting"]) as launcher:
        launcher.warm_up(spec)
        launcher.warm_up(spec)
        wait_until(lambda: importers() or not wait)
        with coordinator.start_blocking(spec, launcher=launcher) as group:
            assert group.call(setting) == ["early", "early"]
            assert group.call(world_sum) == [2, 2]
    assert len(importers()) == 1


def test_a_template_that_no_longer_fits_is_replaced(importers, monkeypatch):
    with Local(preload=["noting"]) as launcher:
        launcher.warm_up(GroupSpec(1))
        monkeypatch.setenv("SETTING", "late")
        with coordinator.start_blocking(GroupSpec(1), launcher=launcher) as group:
            assert group.call(setting) == ["late"]
            early, _ = importers()
            wait_until(lambda: not existing([early]))


def test_an_import_that_failed_early_is_tried_again(importers, tmp_path, monkeypatch):
    (folder := tmp_path / "later").mkdir()
    (folder / "added.py").touch()
    with Local(preload=["added"]) as launcher:
        launcher.warm_up(GroupSpec(1))
        monkeypatch.syspath_prepend(folder)
        with coordinator.start_blocking(GroupSpec(1), launcher=launcher) as group:
            assert group.call(world_sum) == [1]


def test_a_launcher_that_is_left_unused_leaves_nothing():
    me = psutil.Process(os.getpid())
    before = set(me.children(recursive=True))
    with Local() as launcher:
        launcher.warm_up(GroupSpec(1))
        (keeper,) = set(me.children()) - before
        wait_until(lambda: len(keeper.children(recursive=True)) >= 2)
        pids = [each.pid for each in (keeper, *keeper.children(recursive=True))]
    assert existing(pids) == []


def test_it_needs_a_spec_and_an_open_launcher():
    with pytest.raises(SpecError, match="held open"):
        Local().warm_up(GroupSpec(1))
    with Local() as launcher, pytest.raises(SpecError, match="GroupSpec"):
        launcher.warm_up(2)
