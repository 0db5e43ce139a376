import asyncio
import functools
import math
import os
import signal
import time

import psutil
import pytest

from coordinator import CoordinatorError, GroupError, GroupSpec, SpecError, Supervisor, Timeouts
from coordinator.protocol.restarts import RestartPolicy

SPEC = GroupSpec(2, process_group="none")


def rank_of(ctx):
    return ctx.rank


def refuse(ctx):
    raise RuntimeError("no weights")


def stall(ctx):
    ctx.progress("stalling")
    time.sleep(600)


def fail_once(ctx, marker):
    if ctx.rank == 0 and not marker.exists():
        marker.touch()
        raise RuntimeError("a flaky disk")


def pids(supervisor):
    return [rank.pid for rank in supervisor.status().ranks]


async def kill_a_rank(group):
    os.kill(group.status().ranks[1].pid, signal.SIGKILL)
    with pytest.raises(GroupError):
        await group.wait()


def watch_for(kind):
    loop, seen = asyncio.get_running_loop(), asyncio.Event()
    return seen, lambda event: event.kind == kind and loop.call_soon_threadsafe(seen.set)


async def test_entering_returns_before_the_group_is_ready(local):
    async with Supervisor(SPEC, launcher=local) as supervisor:
        assert supervisor.status().state == "starting"
        with pytest.raises(CoordinatorError, match="it is starting"):
            _ = supervisor.group
        assert await supervisor.ready() is supervisor.group
        assert await supervisor.group.call(rank_of) == [0, 1]
    assert supervisor.status().state == "closed"
    assert not any(map(psutil.pid_exists, pids(supervisor)))
    with pytest.raises(CoordinatorError, match="it is closed"):
        await supervisor.ready()


async def test_a_killed_rank_brings_a_new_group_and_the_report_stays(local):
    async with Supervisor(SPEC, launcher=local) as supervisor:
        await kill_a_rank(await supervisor.ready())
        assert await (await supervisor.ready()).call(rank_of) == [0, 1]
        assert supervisor.restarts == 1
        assert (supervisor.last_error.kind, supervisor.last_error.ranks) == ("exit", (1,))


async def test_a_failed_start_is_tried_again(local, tmp_path):
    worker = functools.partial(fail_once, marker=tmp_path / "failed")
    async with Supervisor(SPEC, worker=worker, launcher=local) as supervisor:
        await supervisor.ready()
        assert (supervisor.restarts, supervisor.last_error.phase) == (1, "worker")


async def test_waiters_get_the_last_error_when_restarts_run_out(local):
    async with Supervisor(SPEC, worker=refuse, launcher=local, max_restarts=2, backoff=0) as it:
        errors = await asyncio.gather(it.wait(), it.ready(), return_exceptions=True)
        assert errors == [it.last_error, it.last_error]
        assert it.restarts == 2
        with pytest.raises(CoordinatorError, match=r"no restarts are left.*no weights"):
            _ = it.group


async def test_leaving_raises_a_final_failure_that_nobody_saw(local):
    with pytest.raises(GroupError, match="SIGKILL"):
        async with Supervisor(SPEC, launcher=local, max_restarts=0) as supervisor:
            await kill_a_rank(await supervisor.ready())


async def test_a_group_that_stayed_ready_earns_its_restarts_back(local):
    async with Supervisor(SPEC, launcher=local, max_restarts=1, reset_after=1e-9) as supervisor:
        for _ in range(3):
            await kill_a_rank(await supervisor.ready())
        await supervisor.ready()
        assert supervisor.restarts == 3


async def test_leaving_during_a_start_reaps_the_ranks(local):
    stalled, on_event = watch_for("progress")
    async with Supervisor(SPEC, worker=stall, launcher=local, on_event=on_event) as supervisor:
        await stalled.wait()
        started = pids(supervisor)
    assert not any(map(psutil.pid_exists, started))


async def test_leaving_does_not_sit_out_a_back_off(local):
    async with Supervisor(SPEC, launcher=local, backoff=3600, max_backoff=3600) as supervisor:
        for _ in range(2):
            await kill_a_rank(await supervisor.ready())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(supervisor.ready(), 0.2)
    assert supervisor.restarts == 1


async def test_leaving_finishes_the_calls_in_flight(local):
    async with Supervisor(SPEC, launcher=local) as supervisor:
        pending = (await supervisor.ready()).submit(lambda ctx: time.sleep(0.2) or ctx.rank)
    assert pending.result(0) == [0, 1]


async def test_a_close_that_fails_is_raised_and_not_restarted(local):
    spec = GroupSpec(2, process_group="none", timeouts=Timeouts(drain=0.2))
    with pytest.raises(GroupError) as caught:
        async with Supervisor(spec, launcher=local) as supervisor:
            (await supervisor.ready()).submit(lambda ctx: time.sleep(600))
    assert (caught.value.kind, supervisor.restarts) == ("timeout", 0)


async def test_an_exception_in_the_block_aborts_the_group_and_passes_through(local):
    with pytest.raises(KeyError):
        async with Supervisor(SPEC, launcher=local) as supervisor:
            (await supervisor.ready()).submit(stall)
            raise KeyError
    assert supervisor.restarts == 0
    assert not any(map(psutil.pid_exists, pids(supervisor)))


def test_the_back_off_doubles_up_to_its_limit():
    policy = RestartPolicy(6, backoff=1, max_backoff=5, reset_after=60)
    *restarts, last = map(policy.decide, range(1, 8))
    assert [(each.restarts, each.delay) for each in restarts] == [
        (True, n) for n in (0, 1, 2, 4, 5, 5)
    ]
    assert restarts[2].reason == "restart 3 of 6"
    assert (last.restarts, last.reason) == (False, "no restarts are left")
    assert RestartPolicy(math.inf, 1, 5, 60).decide(10**6).delay == 5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_restarts", -1),
        ("max_restarts", 1.5),
        ("backoff", math.inf),
        ("max_backoff", "1"),
        ("reset_after", 0),
        ("worker", 3),
    ],
)
def test_a_bad_argument_is_named_before_anything_starts(name, value):
    with pytest.raises(SpecError, match=name):
        Supervisor(SPEC, **{name: value})
