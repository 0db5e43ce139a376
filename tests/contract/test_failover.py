"""A standby, kept tensors and a replacement, on every launcher that can run two groups."""

import asyncio
from functools import partial

import pytest

from coordinator import GroupSpec, SpecError, Supervisor
from tests.contract.launchers import PROCESSES, on
from tests.control.supervision.support import Model, kill, noted, pids
from tests.support import existing


@on("local", among=PROCESSES)
async def test_weights_are_built_once_through_takeovers_and_a_replacement(launcher, tmp_path):
    worker, seen = partial(Model, log=(log := tmp_path / "log")), []
    async with Supervisor(GroupSpec(2), worker=worker, launcher=launcher(2), standby=1) as it:
        for rank in (1, 0):
            await it.ready(standby=True)
            (standby,), seen = it.standbys, [*seen, *pids(it.status())]
            await it.call("scribble")
            kill(it.status(), rank)
            assert await it.options(retries=1).call("total") == [3, 3]
            assert (it.status().group, it.last_error.ranks) == (standby.group, (rank,))
        assert sorted(noted(log)) == ["0 v1", "1 v1"]
        await it.replace(worker=partial(worker, version=2))
        assert await it.call("total") == [5, 5]
        await it.ready(standby=True)
        seen += pids(it.status()) + pids(it.standbys[0])
    assert sorted(noted(log)) == ["0 v1", "0 v2", "1 v1", "1 v2"]
    assert (it.restarts, existing(seen)) == (2, [])


async def test_weights_outlive_a_restart_without_a_standby(launcher, launcher_kind, tmp_path):
    worker = partial(Model, log=(log := tmp_path / "log"))
    async with Supervisor(GroupSpec(2), worker=worker, launcher=launcher(2)) as it:
        await it.call("scribble")
        await it.group.abort()
        assert await asyncio.gather(it.call("total"), it.call("total")) == [[3, 3]] * 2
    assert sorted(noted(log)) == ["0 v1", "1 v1"]


@pytest.mark.parametrize("launcher_kind", ["actors"])
async def test_actors_have_no_room_for_a_second_group(launcher):
    with pytest.raises(SpecError, match="standby runs two groups at once, but an actor"):
        Supervisor(GroupSpec(2), launcher=launcher(2), standby=1)
