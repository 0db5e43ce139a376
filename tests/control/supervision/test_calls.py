"""Calls on the supervisor itself."""

import asyncio
import gc
import math
from functools import partial

import pytest

from coordinator import CallError, GroupError, SpecError, Supervisor
from coordinator.control.supervision.supervisor import ServedSupervisor
from coordinator.wire.large_payloads import LargePayload, SharedPayload
from tests.control.supervision.support import (
    SPEC,
    Model,
    die,
    kill,
    note,
    noted,
    pid,
    wait_for_file,
)
from tests.support import Events, rank_of, wait_until


def logged(ctx, log, name, gate=None):
    if ctx.rank == 0:
        note(log, name)
        ctx.progress(name)
    if gate:
        wait_for_file(gate)
    return name


def die_once(ctx, marker):
    if ctx.rank == 1 and not marker.exists():
        marker.touch()
        die()
    yield from range(3)


async def test_calls_wait_for_the_first_group_and_have_a_groups_options(local):
    async with Supervisor(SPEC, launcher=local) as supervisor:
        assert await supervisor.call(rank_of) == [0, 1]
        assert await supervisor.options(reply_from=1).call(rank_of) == 1
        assert await supervisor.options(ranks=[1]).call(rank_of) == [1]
        assert await supervisor.call_each(lambda ctx, x: x, [("a",), ("b",)]) == ["a", "b"]
        assert await supervisor.call(lambda ctx, x: len(x), bytes(8 << 20)) == [8 << 20] * 2
        with pytest.raises(CallError, match="ZeroDivisionError"):
            await supervisor.options(recover=ZeroDivisionError, retries=3).call(lambda ctx: 1 / 0)
        assert supervisor.restarts == 0
    with pytest.raises(CallError, match="no group was ready for 'rank_of': it is closed"):
        await supervisor.call(rank_of)


@pytest.mark.parametrize(("standby", "retries"), [(0, 1), (1, 0)])
async def test_only_a_call_that_began_needs_leave_and_all_keep_their_order(
    local, tmp_path, standby, retries
):
    log, gate, events = tmp_path / "log", tmp_path / "gate", Events()
    async with Supervisor(SPEC, launcher=local, standby=standby, on_event=events) as supervisor:
        await supervisor.ready(standby=True)
        call = supervisor.options(retries=retries, reply_from=0).call
        calls = [call(logged, log, "first", gate), *(call(logged, log, n) for n in "abc")]
        answers = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.to_thread(events.wait_for, "progress")
        kill(supervisor.status())
        await asyncio.to_thread(events.wait_for, "failed")
        gate.touch()
        first, *others = await answers
    assert (first, others) == ("first" if retries else supervisor.last_error, ["a", "b", "c"])
    assert noted(log) == ["first"] * (1 + retries) + ["a", "b", "c"]


async def test_a_call_that_kills_every_group_uses_up_nobody_elses_restarts(local):
    async with Supervisor(SPEC, launcher=local, max_restarts=1, backoff=3600) as supervisor:
        poison = asyncio.ensure_future(supervisor.options(retries=4).call(die))
        others = [asyncio.ensure_future(supervisor.call(rank_of)) for _ in range(3)]
        assert await asyncio.gather(*others) == [[0, 1]] * 3
        with pytest.raises(GroupError, match="in call 'die'"):
            await poison
        await (await supervisor.ready()).abort()  # The one restart is still there.
        assert await supervisor.call(rank_of) == [0, 1]
        assert supervisor.restarts == 6


async def test_a_worker_that_fails_every_retried_call_is_given_up_on(local):
    async with ServedSupervisor(SPEC, launcher=local, max_restarts=1) as supervisor:
        for _ in range(2):
            assert await supervisor.ask(supervisor, rank_of) == [0, 1]
            with pytest.raises(GroupError, match="in call 'die'"):
                await supervisor.options(retries=1).call(die)
        with pytest.raises(GroupError, match="in call 'die'"):
            await supervisor.ready()
    assert supervisor.restarts == 3


async def test_nothing_holds_the_arguments_or_results_of_a_call_that_has_ended(local):
    def payloads():
        return sum(type(each) in (LargePayload, SharedPayload) for each in gc.get_objects())

    def items(ctx, data):
        yield data

    data = bytes(2 << 20)
    async with ServedSupervisor(SPEC, launcher=local) as supervisor:
        group = await supervisor.ready()
        gc.collect()
        before = payloads()
        for calls in (supervisor, supervisor.pipelined(), group):
            await calls.call(lambda ctx, data: data, data)
            await asyncio.to_thread(wait_until, lambda: payloads() == before)
            assert [len(each) async for each in calls.stream(items, data)] == [2]
            await asyncio.to_thread(wait_until, lambda: payloads() == before)


async def test_a_call_waits_for_a_group_only_so_long(local, tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    async with Supervisor(SPEC, worker=lambda ctx: wait_for_file(gate), launcher=local) as it:
        for options in ({"wait": 0}, {"wait": 0.05}, {"timeout": 0.05}):
            with pytest.raises(CallError, match=r"'logged' within 0(\.05)? s: it is starting"):
                await it.options(**options).call(logged, log, "late")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(it.call(logged, log, "cancelled"), 0.05)
        gate.touch()
        await it.call(logged, log, "in time")
    assert noted(log) == ["in time"]


async def test_waiting_calls_get_the_last_error_when_restarts_run_out(local):
    async with Supervisor(SPEC, worker=lambda ctx: 1 / 0, launcher=local, max_restarts=0) as it:
        for _ in range(2):
            with pytest.raises(GroupError, match="ZeroDivisionError"):
                await it.options(retries=math.inf).call(rank_of)


async def test_a_stream_is_repeated_only_before_its_first_item(local, tmp_path):
    async with Supervisor(SPEC, launcher=local, max_restarts=math.inf, backoff=0) as supervisor:
        stream = supervisor.options(retries=1, reply_from=0).stream
        assert [item async for item in stream(die_once, tmp_path / "a")] == [0, 1, 2]
        with pytest.raises(GroupError, match="SIGKILL"):
            await anext(supervisor.stream(die_once, tmp_path / "b"))
        items = stream(die_once, tmp_path / "a")
        assert await anext(items) == 0
        await supervisor.group.abort()
        with pytest.raises(GroupError, match="aborted"):
            await anext(items)


async def test_a_stream_is_not_lost_to_the_call_behind_it(local):
    async with Supervisor(SPEC, launcher=local) as supervisor:
        stream = supervisor.stream(lambda ctx: (yield ctx.rank))
        answers = await asyncio.gather(anext(stream), supervisor.call(die), return_exceptions=True)
        assert answers == [[0, 1], supervisor.last_error]


async def test_a_call_that_has_run_is_never_said_to_have_found_no_group(local):
    async with Supervisor(SPEC, launcher=local) as supervisor:
        await supervisor.ready()
        with pytest.raises(GroupError, match="in call 'die'"):
            await supervisor.options(retries=1, wait=0).call(die)


async def test_a_stream_that_is_empty_refused_or_left_ends_cleanly(local, tmp_path):
    def watched(ctx, gate):
        try:
            ctx.progress("begun")
            yield wait_for_file(gate)
            yield 2
        finally:
            ctx.state["closed"] = ctx.state.get("closed", 0) + 1

    worker, events = partial(Model, log=tmp_path / "log"), Events()
    async with Supervisor(SPEC, worker=worker, launcher=local, on_event=events) as supervisor:
        assert [item async for item in supervisor.stream("count", 0)] == []
        with pytest.raises(CallError, match="TypeError"):
            await anext(supervisor.options(recover=TypeError).stream("count", "many"))
        with pytest.raises(CallError, match="missing 1 required"):
            await anext(supervisor.options(recover=TypeError).stream("count"))
        first = asyncio.ensure_future(anext(supervisor.stream(watched, tmp_path / "gate")))
        await asyncio.to_thread(events.wait_for, "progress")
        first.cancel()
        await asyncio.wait([first])
        (tmp_path / "gate").touch()
        await anext(supervisor.stream(watched, tmp_path / "gate"))
        gc.collect()
        assert await supervisor.call(lambda ctx: ctx.state["closed"]) == [2, 2]
        await supervisor.replace()  # It would wait for a stream that was taken to be open.
        assert supervisor._runner.router.calls == {}


async def test_a_worker_that_can_no_longer_be_pickled_ends_the_supervision(local):
    held = []
    async with Supervisor(SPEC, worker=lambda ctx: held, launcher=local) as supervisor:
        group = await supervisor.ready()
        held.append(asyncio.get_running_loop())
        await group.abort()
        with pytest.raises(SpecError, match="worker can't be pickled"):
            await supervisor.wait()


async def test_a_mistake_in_its_use_is_named(local):
    supervisor = Supervisor(SPEC, launcher=local)
    with pytest.raises(SpecError, match="enter the Supervisor first"):
        await supervisor.call(pid)
    for name, value in (("retries", -1), ("retries", 0.5), ("wait", -1), ("ranks", [2])):
        with pytest.raises(SpecError, match=name):
            supervisor.options(**{name: value})
    async with supervisor:
        with pytest.raises(SpecError, match="the event loop that entered it"):
            await asyncio.to_thread(asyncio.run, supervisor.call(pid))
