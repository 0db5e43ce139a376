import asyncio
import os
import signal
from functools import partial

import pytest

from coordinator import GroupError, GroupSpec, Phase, SpecError, Supervisor, Timeouts
from tests.control.supervision.support import SPEC, kill, note, noted, pid, pids, wait_for_file
from tests.service.harness import coordinator
from tests.support import Events, existing, wait_until


def refuse_if(ctx, marker):
    if marker.exists():
        raise RuntimeError("no room for a second copy")


def note_who_lives(ctx, log):
    earlier = [int(line.split()[0]) for line in noted(log)]
    note(log, f"{os.getpid()} {len(existing(earlier))}")


def outlast_sigterm(ctx):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


async def test_a_ready_standby_takes_over_and_another_starts_behind_it(local):
    events = Events()
    async with Supervisor(SPEC, launcher=local, standby=1, on_event=events) as supervisor:
        await supervisor.ready(standby=True)
        first, (second,) = supervisor.status(), supervisor.standbys
        assert second.state == "ready"
        kill(first)
        assert await supervisor.options(retries=1).call(pid) == pids(second)
        await supervisor.ready(standby=True)
        (third,) = supervisor.standbys
    told = [(each.kind, each.group, each.standby) for each in events]
    assert {each for each in told if each[0] in ("standby", "takeover", "failed")} == {
        ("standby", second.group, True),
        ("failed", first.group, False),
        ("takeover", second.group, False),
        ("standby", third.group, True),
    }
    assert (supervisor.restarts, supervisor.last_error.ranks) == (1, (1,))
    assert existing(pids(first) + pids(second) + pids(third)) == []


async def test_a_takeover_does_not_wait_for_the_old_ranks_to_go(local):
    spec = GroupSpec(2, process_group="none", timeouts=Timeouts(grace=600))
    async with Supervisor(spec, worker=outlast_sigterm, launcher=local, standby=1) as supervisor:
        await supervisor.ready(standby=True)
        old, (new,) = supervisor.status(), supervisor.standbys
        kill(old)
        assert await supervisor.options(retries=1).call(pid) == pids(new)
        assert existing(pids(old)[:1])
        kill(old, 0)


async def test_the_status_is_ready_throughout_a_takeover_even_with_the_loop_blocked(local):
    async with Supervisor(SPEC, launcher=local, standby=1) as supervisor:
        await supervisor.ready(standby=True)
        (standby,), states = supervisor.standbys, set()
        kill(supervisor.status())

        def has_switched():
            states.add((status := supervisor.status()).state)
            return status.group == standby.group

        wait_until(has_switched, pause=0)
        assert states == {"ready"}
        await supervisor.call(pid)


async def test_standbys_that_fail_use_up_no_restarts_and_disturb_nothing(local, tmp_path):
    worker, events = partial(refuse_if, marker=tmp_path / "full"), Events()
    options = {"max_restarts": 1, "backoff": 0.01, "on_event": events}
    async with Supervisor(SPEC, worker=worker, launcher=local, standby=1, **options) as supervisor:
        group = await supervisor.ready(standby=True)
        (tmp_path / "full").touch()
        kill(supervisor.standbys[0])
        failures = await asyncio.to_thread(events.wait_for, "failed", 4)
        (tmp_path / "full").unlink()
        assert await supervisor.ready(standby=True) is group
        assert all(each.standby for each in failures)
        assert (supervisor.restarts, supervisor.last_error) == (0, None)


async def test_the_wait_for_a_standby_that_can_never_start_ends_with_its_error(local, tmp_path):
    def worker(ctx):
        (tmp_path / f"only one {ctx.rank}").touch(exist_ok=False)

    options = {"standby": 1, "max_restarts": 1, "backoff": 0.01}
    async with Supervisor(SPEC, worker=worker, launcher=local, **options) as supervisor:
        with pytest.raises(GroupError, match="FileExistsError"):
            await supervisor.ready(standby=True)
        assert await supervisor.call(pid) == pids(supervisor.status())
        assert (supervisor.restarts, supervisor.last_error) == (0, None)


async def test_a_parked_standby_builds_its_worker_only_once_the_old_one_has_gone(local, tmp_path):
    worker = partial(note_who_lives, log=(log := tmp_path / "log"))
    options = {"standby": 1, "standby_before": "worker"}
    async with Supervisor(GroupSpec(1), worker=worker, launcher=local, **options) as supervisor:
        await supervisor.ready(standby=True)
        (parked,) = supervisor.standbys
        assert (parked.state, parked.phase, parked.parked) == ("starting", "worker", True)
        assert len(noted(log)) == 1
        await supervisor.group.abort()
        assert await supervisor.call(pid) == pids(parked)
        assert noted(log)[1] == f"{pids(parked)[0]} 0"
        await supervisor.ready(standby=True)


async def test_the_death_of_a_parked_standby_is_noticed(local):
    options = {"phases": [Phase("mine", pid)], "standby_before": "mine", "on_event": Events()}
    async with Supervisor(SPEC, launcher=local, standby=1, **options) as supervisor:
        await supervisor.ready(standby=True)
        kill(supervisor.standbys[0])
        (failed,) = await asyncio.to_thread(options["on_event"].wait_for, "failed")
        assert "while parked before phase 'mine'" in failed.error.summary


async def test_a_standby_that_is_still_starting_takes_over_too(local, tmp_path):
    def worker(ctx):
        if (tmp_path / "slow").exists():
            ctx.progress("loading")
            wait_for_file(tmp_path / "gate")

    events = Events()
    async with Supervisor(SPEC, worker=worker, launcher=local, standby=1, on_event=events) as it:
        await it.ready(standby=True)
        (tmp_path / "slow").touch()
        kill(it.standbys[0])
        await asyncio.to_thread(events.wait_for, "progress")
        (starting,) = it.standbys
        await it.group.abort()
        (tmp_path / "gate").touch()
        assert await it.call(pid) == pids(starting)


async def test_when_restarts_run_out_the_standby_goes_too(local):
    with pytest.raises(GroupError, match="SIGKILL"):
        async with Supervisor(SPEC, launcher=local, standby=1, max_restarts=1) as supervisor:
            for _ in range(2):
                group = await supervisor.ready(standby=True)
                standby = supervisor.standbys[0]
                kill(group.status())
                await asyncio.wait([asyncio.ensure_future(group.wait())])
            await supervisor.wait()
    assert existing(pids(standby)) == []


async def test_a_standby_that_was_already_failing_costs_no_second_restart(local):
    async with Supervisor(SPEC, launcher=local, standby=1, max_restarts=1) as supervisor:
        await supervisor.ready(standby=True)
        current, (standby,) = supervisor.status(), supervisor.standbys
        kill(current)
        kill(standby)
        wait_until(lambda: supervisor.status().error and supervisor.standbys[0].error)
        assert set(await supervisor.call(pid)).isdisjoint(pids(current) + pids(standby))


async def test_only_a_group_that_has_served_closes_its_worker(local, tmp_path):
    class Saves:
        def __init__(self, ctx):
            pass

        def close(self):
            note(tmp_path / "log", os.getpid())

    async with Supervisor(SPEC, worker=Saves, launcher=local, standby=1) as supervisor:
        await supervisor.ready(standby=True)
        served = await supervisor.call(pid)
    assert sorted(map(int, noted(tmp_path / "log"))) == sorted(served)


async def test_ps_and_inspect_show_the_standby(local):
    async with Supervisor(SPEC, launcher=local, standby=1) as supervisor:
        await supervisor.ready(standby=True)
        (standby,) = supervisor.standbys
        listed = await asyncio.to_thread(coordinator, "ps")
        (row,) = (line for line in listed.stdout.splitlines() if standby.group in line)
        assert "standby" in row
        shown = (await asyncio.to_thread(coordinator, "inspect", os.getpid())).stdout
        assert "on standby, idle" in shown
        assert shown.index(supervisor.status().group) < shown.index(standby.group)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"standby": -1}, "standby must"),
        ({"standby": True}, "standby must"),
        ({"standby_before": "worker"}, "needs a standby"),
        ({"standby": 1, "standby_before": "wroker"}, "'worker'"),
        ({"standby": 1, "standby_before": "launch"}, "a phase after launch"),
    ],
)
def test_a_bad_standby_is_named_before_anything_starts(options, words):
    with pytest.raises(SpecError, match=words):
        Supervisor(SPEC, **options)


def test_the_caller_can_be_a_rank_of_only_one_group():
    with pytest.raises(SpecError, match="driver_rank"):
        Supervisor(GroupSpec(2, driver_rank=0), standby=1)
