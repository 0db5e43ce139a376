"""`owner=`: the group also ends with another process."""

import os
import subprocess

import pytest

import coordinator
from coordinator import GroupError, GroupSpec, Phase, SpecError
from tests.contract.launchers import on
from tests.support import Events, existing, hang, pids_of, start_daemon, world_sum


@pytest.fixture
def owner():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


@on("local", "ray")
def test_a_group_ends_with_its_owner_and_leaves_nothing(launcher, owner):
    group = coordinator.start_blocking(GroupSpec(2), launcher=launcher(2), owner=owner.pid)
    assert group.call(world_sum) == [2, 2]
    owner.kill()
    with pytest.raises(GroupError, match=f"its owner, process {owner.pid}, has ended") as caught:
        group.wait()
    assert (caught.value.kind, caught.value.ranks) == ("aborted", ())


def test_the_owners_end_cuts_a_call_short_and_takes_grandchildren_too(local, owner):
    group = coordinator.start_blocking(GroupSpec(2), launcher=local, owner=owner.pid)
    pids = [*pids_of(group), *group.call(start_daemon)]
    answer = group.submit(lambda ctx: hang())
    owner.kill()
    assert answer.exception().kind == "aborted"
    assert existing(pids) == []


async def test_the_owners_end_cuts_a_start_short(local, owner):
    def kill_owner(event):
        if event.phase == "load":
            owner.kill()

    phases = [Phase("load", lambda ctx: hang())]
    options = {"launcher": local, "on_event": kill_owner, "owner": owner.pid}
    with pytest.raises(GroupError, match="aborted in phase 'load': its owner"):
        await coordinator.start(GroupSpec(2), phases=phases, **options)


async def test_an_owner_that_ends_before_the_start_is_awaited_aborts_it(local, owner):
    starting = coordinator.start(GroupSpec(2), launcher=local, owner=owner.pid)
    owner.kill()
    owner.wait()
    with pytest.raises(GroupError, match="its owner"):
        await starting


def test_a_group_closes_cleanly_under_a_living_owner_and_keeps_no_descriptor(local, owner):
    events = Events()
    with coordinator.start_blocking(GroupSpec(1), launcher=local, on_event=events, owner=owner.pid):
        pass
    assert events[-1].kind == "closed"
    assert owner.poll() is None
    found = subprocess.run(["grep", "-rlP", rf"^Pid:\t{owner.pid}$", f"/proc/{os.getpid()}/fdinfo"])
    assert found.returncode != 0


@pytest.mark.parametrize("pid", [0, -1, True, "1", 2**40, 2**31 - 1])
def test_an_owner_that_is_no_process_is_refused(pid):
    with pytest.raises(SpecError, match="owner"):
        coordinator.start(GroupSpec(1), owner=pid)
