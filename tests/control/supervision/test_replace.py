import asyncio
from functools import partial

import pytest

from coordinator import CallError, GroupError, Supervisor
from tests.control.supervision.support import SPEC, Model, kill, pid, pids, wait_for_file
from tests.support import Events, existing


def version(ctx):
    return ctx.worker.version


def gated(ctx, gate, **options):
    ctx.progress("loading")
    wait_for_file(gate)
    return Model(ctx, **options)


@pytest.fixture
def events():
    return Events()


@pytest.fixture
def model(tmp_path):
    return lambda version, kind=Model, **more: partial(
        kind, log=tmp_path / "log", version=version, **more
    )


@pytest.fixture
async def supervisor(local, model, events):
    async with Supervisor(SPEC, worker=model(1), launcher=local, on_event=events) as supervisor:
        await supervisor.ready()
        yield supervisor


async def test_calls_and_streams_end_on_the_old_group_while_the_new_one_serves(
    supervisor, model, events, tmp_path
):
    old, calls = supervisor.status(), supervisor.options(reply_from=0)
    assert await anext(stream := calls.stream("count", 3)) == (1, 0)
    running = asyncio.ensure_future(calls.call("held", tmp_path / "gate"))
    replacing = asyncio.ensure_future(supervisor.replace(worker=model(2)))
    await asyncio.to_thread(events.wait_for, "replaced")
    assert (await calls.call(version), replacing.done()) == (2, False)
    (tmp_path / "gate").touch()
    assert await asyncio.gather(running, replacing) == [1, None]
    assert [item async for item in stream] == [(1, 1), (1, 2)]
    (closed,) = await asyncio.to_thread(events.wait_for, "closed")
    assert (closed.group, existing(pids(old)), supervisor.restarts) == (old.group, [], 0)


async def test_no_call_is_dropped_or_goes_back_to_an_older_worker(supervisor, model):
    async def client():
        seen = [0]
        while seen[-1] < 4:
            seen.append(await supervisor.options(reply_from=0).call(version))
        return seen

    clients = asyncio.gather(*(client() for _ in range(8)))
    await asyncio.gather(*(supervisor.replace(worker=model(n)) for n in (2, 3, 4)))
    assert all(seen == sorted(seen) for seen in await clients)


async def test_the_old_group_serves_on_if_the_new_one_fails_to_start(supervisor):
    group = supervisor.group
    with pytest.raises(GroupError, match="ZeroDivisionError"):
        await supervisor.replace(worker=lambda ctx: 1 / 0)
    assert (supervisor.group, supervisor.last_error) == (group, None)
    await group.abort()
    assert await supervisor.call(version) == [1, 1]


async def test_cancelling_it_leaves_the_old_group(supervisor, model, events, tmp_path):
    before = await supervisor.call(pid)
    replacing = asyncio.ensure_future(
        supervisor.replace(worker=model(2, gated, gate=tmp_path / "no"))
    )
    await asyncio.to_thread(events.wait_for, "progress")
    replacing.cancel()
    (closed,) = await asyncio.to_thread(events.wait_for, "closed")
    assert (closed.standby, await supervisor.call(pid)) == (True, before)


async def test_the_old_group_may_die_meanwhile(supervisor, model, events, tmp_path):
    gate = tmp_path / "gate"
    replacing = asyncio.ensure_future(supervisor.replace(worker=model(2, gated, gate=gate)))
    await asyncio.to_thread(events.wait_for, "progress")
    kill(supervisor.status())
    assert await supervisor.options(retries=1).call(version) == [1, 1]
    gate.touch()
    await replacing
    assert await supervisor.call(version) == [2, 2]


async def test_a_close_ends_it(supervisor, model, events, tmp_path):
    replacing = asyncio.ensure_future(
        supervisor.replace(worker=model(2, gated, gate=tmp_path / "no"))
    )
    await asyncio.to_thread(events.wait_for, "progress")
    await supervisor.close()
    with pytest.raises(CallError, match="closed"):
        await replacing


async def test_the_standby_gets_the_new_worker_too(local, model):
    async with Supervisor(SPEC, worker=model(1), launcher=local, standby=1) as supervisor:
        await supervisor.ready(standby=True)
        await supervisor.replace(worker=model(2))
        await supervisor.group.abort()
        assert await supervisor.call(version) == [2, 2]
